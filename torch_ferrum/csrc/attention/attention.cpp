// Shares the work of attention among threads, splitting long key ranges when there are few tiles.
#include <functional>

#include "attention/int8.h"
#include "attention/narrow.h"
#include "attention/wide.h"

namespace ferrum::FERRUM_ISA {
namespace {

// Splits depend on these and on the problem, never on the number of threads, which would change the sums.
constexpr Int ENOUGH_TASKS = 64, MIN_SPLIT_KEYS = 256;

// A split's result for one row: the softmax's state, then the weighted values.
constexpr Int STATE_WORDS = sizeof(Softmax) / sizeof(float);

template <class T>
Int max_tile_rows(const Attention<T>& attention) {
  return std::min<Int>(OUTER_ROWS, attention.q.shape[1] * attention.group());
}

// Takes a row's result. With one type for all takers, the passes are compiled once.
using Finish = std::function<void(Int row, Softmax, const float* weighted)>;

template <class T>
void run_int8_tile(const TileTask<T>& task, const Finish& finish);

template <class T>
void run_tile(const TileTask<T>& task, const TileTask<T>& following, const Finish& finish) {
  const Attention<T>& attention = task.attention;
  if (attention.has_int8_caches) return run_int8_tile(task, finish);
  const bool contiguous = attention.k.strides[3] == 1 && attention.v.strides[3] == 1;
  if (task.tile.rows <= NARROW_ROWS && contiguous) return NarrowAttention<T>{task, following}.run(finish);
  with_constant<OUTER_VECTORS>(ceil_div(task.tile.rows, LANES),
                               [&](auto vectors) { WideAttention<T, vectors>{task}.run(finish); });
}

template <class T>
FERRUM_NOINLINE void run_int8_tile(const TileTask<T>& task, const Finish& finish) {
  const Int size = task.attention.q.shape[3], stride = round_up(size, LANES);
  alignas(F32) float sums[OUTER_ROWS * MAX_HEAD_SIZE];
  Softmax states[OUTER_ROWS];
  std::fill_n(sums, task.tile.rows * stride, 0.f);
  const auto add = [&](Int row, Softmax more, const float* weighted) {
    const float top = std::max(states[row].top, more.top);
    const F32 kept = exp_of_negative(splat(states[row].top - top)), share = exp_of_negative(splat(more.top - top));
    states[row] = {top, kept[0] * states[row].total + share[0] * more.total};
    float* to = sums + row * stride;
    for (Int at = 0; at < size; at += LANES)
      store(to + at, kept * load(to + at) + share * load(weighted + at, size - at));
  };
  each_widened_run(task, [&](const TileTask<T>& run) {
    run_tile(run, TileTask<T>{run.attention, run.tile, 0, 0, 0}, std::ref(add));
  });
  for (Int row = 0; row < task.tile.rows; ++row) finish(row, states[row], sums + row * stride);
}

template <class T>
void write_row(T* out, Int size, float total, const float* weighted) {
  const float scale = total == 0 ? 0 : 1 / total;
  each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
    store(out + at, total == 0 ? F32{} : load(weighted + at, count) * scale, count);
  });
}

template <class T>
void merge_splits(T* out, Int size, const float* partials, Int splits) {
  float top = -INF, total = 0;
  alignas(F32) float weighted[MAX_HEAD_SIZE];
  std::fill_n(weighted, round_up(size, LANES), 0.f);
  for (Int split = 0; split < splits; ++split) top = std::max(top, partials[split * (STATE_WORDS + size)]);
  for (Int split = 0; split < splits; ++split, partials += STATE_WORDS + size) {
    const Softmax state{partials[0], partials[1]};
    const F32 share = exp_of_negative(splat(state.top - top));
    total += share[0] * state.total;
    for (Int at = 0; at < size; at += LANES) {
      store(weighted + at, load(weighted + at) + share * load(partials + STATE_WORDS + at, size - at));
    }
  }
  write_row(out, size, total, weighted);
}

}  // namespace

template <class T>
void Attention<T>::reserve(Workspace& workspace, Int sequences) {
  const Int rows = q.shape[0] * q.shape[1] * group(), kv_heads = k.shape[2];
  const Int max_tiles = rows / OUTER_ROWS + sequences, least_tiles = std::max(ceil_div(rows, OUTER_ROWS), sequences);
  const Int max_keys = k.shape[1] * (block_table ? block_table.shape[1] : 1);
  max_splits = std::max<Int>(std::min(ENOUGH_TASKS / (least_tiles * kv_heads), max_keys / MIN_SPLIT_KEYS), 1);
  tiles = workspace.take<Tile>(max_tiles);
  if (max_splits > 1) {
    partials =
        workspace.take<float>(max_tiles * kv_heads * max_tile_rows(*this) * max_splits * (STATE_WORDS + q.shape[3]));
  }
}

template <class T>
void Attention<T>::add(Int sequence, Int first_token, Int queries, Int keys) {
  for (Int row = 0, rows = queries * group(); row < rows; row += OUTER_ROWS) {
    tiles[tile_count++] = {sequence, first_token, queries, keys, row, std::min<Int>(OUTER_ROWS, rows - row)};
  }
}

template <class T>
void Attention<T>::run() const {
  const Int kv_heads = k.shape[2], size = q.shape[3], partial_size = STATE_WORDS + size;
  const auto whole = [&](Int index, Int kv_head) { return TileTask<T>{*this, tiles[index], kv_head}; };
  Int longest = 0;
  for (Int index = 0; index < tile_count; ++index) {
    const auto task = whole(index, 0);
    longest = std::max(longest, task.end - task.begin);
  }
  const Int splits = std::clamp<Int>(longest / MIN_SPLIT_KEYS, 1, max_splits), rows = max_tile_rows(*this);
  const auto partial = [&](Int pair, Int row) { return partials + (pair * rows + row) * splits * partial_size; };

  // Neighbouring tasks read the same keys, or keys that lie side by side.
  const bool decoding = rows <= NARROW_ROWS || tile_count == 0 || tiles[0].queries == 1;
  const auto task_of = [&](Int pair) {
    return decoding ? whole(pair / kv_heads, pair % kv_heads)
                    : whole(tile_count - 1 - pair % tile_count, pair / tile_count);
  };
  const Int pairs = tile_count * kv_heads;
  const auto split_of = [&](Int index) {
    TileTask<T> task = task_of(index % pairs);
    const Int share = round_up(ceil_div(task.end - task.begin, splits), 16);
    task.begin += index / pairs * share;
    task.end = std::min(task.end, task.begin + share);
    return task;
  };
  parallel(pairs * splits, longest / splits * size * (rows + 1), [&](Int index) {
    const Int pair = index % pairs, split = index / pairs;
    const TileTask<T> task = split_of(index);
    const auto finish = [&](Int row, Softmax state, const float* weighted) {
      if (splits == 1) return write_row(task.row_of(out, row), size, state.total, weighted);
      float* to = partial(pair, row) + split * partial_size;
      to[0] = state.top, to[1] = state.total;
      std::copy_n(weighted, size, to + STATE_WORDS);
    };
    run_tile(task, split_of(index + 1), std::ref(finish));
  });
  if (splits == 1) return;
  parallel(pairs, rows * splits * size, [&](Int pair) {
    const TileTask<T> task = task_of(pair);
    for (Int row = 0; row < task.tile.rows; ++row) {
      merge_splits(task.row_of(out, row), size, partial(pair, row), splits);
    }
  });
}

template struct Attention<float>;
template struct Attention<Float16>;
template struct Attention<BFloat16>;

// Every tensor is [batch, tokens, heads, ...].
template <class T>
static void flash_attention(Tensor<T> out, Tensor<const T> q, Tensor<const T> k, Tensor<const T> v,
                            Tensor<const bool> visible, Tensor<const T> offsets, float scale, bool causal, Int window,
                            Workspace& workspace) {
  Attention<T> attention{out, q, k, v, {}, scale, causal, window, visible, offsets};
  attention.reserve(workspace, q.shape[0]);
  if (workspace.measuring) return;
  for (Int sequence = 0; sequence < q.shape[0]; ++sequence) attention.add(sequence, 0, q.shape[1], k.shape[1]);
  attention.run();
}

FERRUM_KERNEL(flash_attention)

}  // namespace ferrum::FERRUM_ISA
