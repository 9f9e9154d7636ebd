// The indexer of block-sparse attention.
#include "rope.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int SLAB_TOKENS = 64;  // whose scores are held at once
constexpr Int TASK_GROUPS = 256;

template <class T>
void indexer_append(Tensor<T> q, Tensor<const T> qk, Indices positions, Tensor<const float> cos_sin, Untyped q_norm,
                    Untyped k_norm, Tensor<T> keys, Tensor<T> pooled, Indices slots, float eps) {
  constexpr const char* OP = "indexer_append";
  const Int tokens = q.shape[0], heads = q.shape[1], size = q.shape[2];
  const Int block_size = keys.shape[1], ratio = block_size / pooled.shape[1];
  const auto completes = [&](Int token) { return slots(token) >= 0 && slots(token) % ratio == ratio - 1; };
  slots.check(OP, "slots", -1, keys.shape[0] * block_size - 1);
  for (Int token = 0; token < tokens; ++token) {
    check_index(OP, "positions", positions(token), completes(token) ? ratio - 1 : 0, cos_sin.shape[0] - 1);
  }
  const Rope rope{cos_sin, size, eps, false, false, 0, 1};
  parallel(tokens, heads * size, [&](Int token) {
    for (Int head = 0; head < heads; ++head)
      rope.apply(q.at(token, head), qk.at(token, head), q_norm, positions(token));
    const Int slot = slots(token);
    if (slot >= 0) std::copy_n(qk.at(token, heads), size, keys.at(slot / block_size, slot % block_size));
  });
  parallel(tokens, size, [&](Int token) {
    if (!completes(token)) return;
    const Int block = slots(token) / block_size, last = slots(token) % block_size;
    T mean[MAX_HEAD_SIZE];
    each_vector(size, [&](Int at, Int count) {
      F32 total{};
      for (Int back = 0; back < ratio; ++back) total += load(keys.at(block, last - back) + at, count);
      store(mean + at, total / float(ratio), count);
    });
    rope.apply(pooled.at(block, last / ratio), mean, k_norm, positions(token) - (ratio - 1));
  });
}

// A token's row of the block table, and how many tokens there are up to it.
struct Query {
  Int sequence, length;
};

template <class T>
float score(const T* q, Int heads, const T* key, Int size) {
  float total = 0;
  for (Int first = 0; first < heads; first += 4) {
    F32 products[4] = {};
    each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
      const F32 values = load(key + at, count);
      unrolled_for (int head = 0; head < 4; ++head) {
        if (first + head < heads) products[head] += load(q + (first + head) * size + at, count) * values;
      }
    });
    const F32x4 dots = sums(products[0], products[1], products[2], products[3]), kept = dots > 0 ? dots : F32x4{};
    total += (kept[0] + kept[1]) + (kept[2] + kept[3]);
  }
  return total;
}

Int count_at_least(const float* scores, Int count, float least) {
  return reduce(count, 0, plus,
                [&](Int at, Int lanes) FERRUM_LAMBDA { return load(scores + at, lanes) >= least ? splat(1) : F32{}; });
}

// Calls `take` with the places of the `top_k` best scores, in order. They are not negative, so their bits sort as they
// do.
template <class Take>
void each_best(const float* scores, Int count, Int top_k, const Take& take) {
  std::uint32_t bits = 0;
  for (Int bit = 30, reached = count; bit >= 0 && reached > top_k; --bit) {
    const std::uint32_t raised = bits | 1u << bit;
    if (const Int found = count_at_least(scores, count, read<float>(&raised)); found >= top_k)
      bits = raised, reached = found;
  }
  const float least = read<float>(&bits);
  Int ties = top_k - std::count_if(scores, scores + count, [&](float value) { return value > least; });
  for (Int at = 0; at < count; ++at) {
    if (scores[at] > least || (scores[at] == least && ties-- > 0)) take(at);
  }
}

template <class T>
void indexer_select(Tensor<std::int32_t> picked, Tensor<std::int32_t> lengths, Tensor<const T> q,
                    Tensor<const T> pooled, Indices block_table, Indices cu_seqlens_q, Indices seq_lens, Int ratio,
                    Int top_k, Workspace& workspace) {
  constexpr const char* OP = "indexer_select";
  const Int tokens = q.shape[0], heads = q.shape[1], size = q.shape[2];
  const Int per_block = pooled.shape[1], groups = block_table.shape[1] * per_block;
  Query* queries = workspace.take<Query>(tokens);
  float* scores = workspace.take<float>(std::min(tokens, SLAB_TOKENS) * groups);
  if (workspace.measuring) return;

  std::fill_n(queries, tokens, Query{});
  check_index(OP, "cu_seqlens_q", cu_seqlens_q(0), 0, 0);
  seq_lens.check(OP, "seq_lens", 0, groups * ratio);
  for (Int sequence = 0; sequence < seq_lens.shape[0]; ++sequence) {
    const Int start = cu_seqlens_q(sequence), end = cu_seqlens_q(sequence + 1), length = seq_lens(sequence);
    check_index(OP, "cu_seqlens_q", end, start, tokens);
    for (Int index = 0; end > start && index * per_block * ratio < length; ++index) {
      check_index(OP, "block_table", block_table(sequence, index), 0, pooled.shape[0] - 1);
    }
    for (Int token = start; token < end; ++token)
      queries[token] = {sequence, std::max<Int>(length - (end - 1 - token), 0)};
  }

  for (Int first = 0; first < tokens; first += SLAB_TOKENS) {
    const Int rows = std::min(SLAB_TOKENS, tokens - first);
    Int longest = 0;
    for (Int row = 0; row < rows; ++row) longest = std::max(longest, queries[first + row].length / ratio);
    const Int runs = longest > top_k ? ceil_div(longest, TASK_GROUPS) : 0;
    parallel(runs * rows, TASK_GROUPS * heads * size, [&](Int task) {
      const Int row = task % rows, start = task / rows * TASK_GROUPS;
      const auto [sequence, length] = queries[first + row];
      for (Int group = start; length / ratio > top_k && group < std::min(start + TASK_GROUPS, length / ratio);
           ++group) {
        const T* key = pooled.at(block_table(sequence, group / per_block), group % per_block);
        scores[row * groups + group] = score(q.at(first + row), heads, key, size);
      }
    });
    parallel(rows, 16 * longest, [&](Int row) {
      const Query query = queries[first + row];
      const Int whole = query.length / ratio, rest = query.length % ratio;
      std::int32_t* to = picked.at(first + row);
      std::fill_n(to, top_k + 1, 0);
      const auto take = [&](Int group) {
        *to++ = block_table(query.sequence, group / per_block) * per_block + group % per_block;
      };
      if (whole > top_k) each_best(scores + row * groups, whole, top_k, take);
      for (Int group = whole > top_k ? whole : 0; group < whole + (rest > 0); ++group) take(group);
      *lengths.at(first + row) = std::min(whole, top_k) * ratio + rest;
    });
  }
}

}  // namespace

FERRUM_KERNEL(indexer_append)
FERRUM_KERNEL(indexer_select)

}  // namespace ferrum::FERRUM_ISA
