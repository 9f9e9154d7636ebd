// Mixtures of experts: the choice of each token's experts, and their weighted sum.
#include "experts_product.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int MAX_EXPERTS = 4096;  // as in ops/experts.py

// Tokens go through in rounds of about this many rows for each expert, which bounds the workspace.
constexpr Int ROUND_ROWS = 192, MIN_ROUND_TOKENS = 1024;

// Finds the first of the largest values, and marks it as taken with NaN.
Int take_largest(float* values, Int size) {
  F32 best = splat(-INF);
  for (Int at = 0; at < size; at += LANES) best = max(load(values + at), best);
  const float largest = max(best);
  Int index = 0;
  while (!any(load(values + index) == largest)) index += LANES;
  while (values[index] != largest) ++index;
  values[index] = __builtin_nanf("");
  return index;
}

template <class T>
void top_k_softmax(Tensor<float> weights, Tensor<std::int32_t> ids, Tensor<const T> logits, bool renormalize) {
  const Int experts = logits.shape[1], top_k = ids.shape[1];
  parallel(logits.shape[0], experts * (top_k + 4), [&](Int token) {
    const T* from = logits.at(token);
    float* kept = weights.at(token);
    alignas(F32) float values[MAX_EXPERTS], exponentials[MAX_EXPERTS];
    const float top = reduce(experts, -INF, larger, [&](Int at, Int count) FERRUM_LAMBDA {
      const F32 value = first(load(from + at, count), count, -INF);
      return store(values + at, value), value;
    });
    const float total = reduce(experts, 0, plus, [&](Int at, Int) FERRUM_LAMBDA {
      const F32 value = exp_of_negative(load(values + at) - top);
      return store(exponentials + at, value), value;
    });
    if (total != total) {
      std::fill_n(kept, top_k, 0.f);
      std::fill_n(ids.at(token), top_k, -1);
      return;
    }
    double kept_total = 0;
    for (Int slot = 0; slot < top_k; ++slot) {
      *ids.at(token, slot) = take_largest(values, experts);
      kept_total += kept[slot] = exponentials[*ids.at(token, slot)];
    }
    for (Int slot = 0; slot < top_k; ++slot) kept[slot] /= renormalize ? float(kept_total) : total;
  });
}

// Sorts the slots of a run of tokens by expert. Each slot that names one becomes a row.
struct Routes {
  Indices ids;
  Int experts;
  Int *next_rows, *row_tokens, *slot_rows;  // a slot of no expert has row -1
  Group* groups;

  std::span<Group> sort(Int first_token, Int tokens) const {
    const Int top_k = ids.shape[1];
    std::fill_n(next_rows, experts, 0);
    for (Int token = 0, at = 0; token < tokens; ++token) {
      for (Int slot = 0; slot < top_k; ++slot, ++at) {
        const Int id = ids(first_token + token, slot);
        slot_rows[at] = id >= 0 && id < experts ? id : -1;
        if (slot_rows[at] >= 0) ++next_rows[id];
      }
    }
    Group* end = groups;
    for (Int expert = 0, row = 0; expert < experts; ++expert) {
      const Int rows = std::exchange(next_rows[expert], row);
      if (rows > 0) *end++ = {expert, row, rows, 0, 0, 0};
      row += rows;
    }
    for (Int at = 0; at < tokens * top_k; ++at) {
      if (slot_rows[at] < 0) continue;
      slot_rows[at] = next_rows[slot_rows[at]]++;
      row_tokens[slot_rows[at]] = first_token + at / top_k;
    }
    return {groups, end};
  }
};

// Adds up each token's rows of `parts`, in the order of its slots.
template <class T>
void combine(Tensor<T> out, Tensor<const T> residual, Untyped weights, const float* parts, const Int* slot_rows,
             Int first_token, Int tokens) {
  constexpr Int PIECE = 512;
  const Int width = out.shape[1], top_k = weights.shape[1], pieces = ceil_div(width, PIECE);
  parallel(tokens * pieces, 2 * top_k * std::min(width, PIECE), [&](Int task) {
    const Int token = first_token + task / pieces, start = task % pieces * PIECE, size = std::min(PIECE, width - start);
    alignas(F32) float sums[PIECE] = {};
    for (Int slot = 0; slot < top_k; ++slot) {
      const Int row = slot_rows[task / pieces * top_k + slot];
      if (row < 0) continue;
      const float weight = weights.itemsize == sizeof(float) ? *weights.as<float>().at(token, slot)
                                                             : load(weights.as<T>().at(token, slot), 1)[0];
      const float* part = parts + row * width + start;
      each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
        store(sums + at, load(sums + at) + weight * load(part + at, count));
      });
    }
    Epilogue<T>{out, {}, residual, Activation::none, false}.finish(token, 1, start, size, sums, 0, 0);
  });
}

template <class T>
void mixture_of_experts(Tensor<T> out, Tensor<const T> x, Indices ids, Untyped weights, Untyped gate_up_matrices,
                        Untyped down_matrices, Tensor<const T> residual, Untyped norm_weight, Format gate_up_format,
                        Format down_format, Activation activation, float eps, Method method, Int block_rows,
                        Int few_rows, Workspace& workspace) {
  const Stack gate_up{gate_up_matrices, gate_up_format}, down{down_matrices, down_format};
  const Int tokens = x.shape[0], width = x.shape[1], top_k = ids.shape[1];
  const Int experts = gate_up_matrices.shape[0], inner = gate_up.matrix_rows() / 2;
  const Int rounds = ceil_div(tokens, std::max(MIN_ROUND_TOKENS, ROUND_ROWS * experts / top_k));
  const Int round_tokens = ceil_div(tokens, rounds), rows = round_tokens * top_k, most_groups = std::min(rows, experts);

  const Routes routes{ids,
                      experts,
                      workspace.take<Int>(experts),
                      workspace.take<Int>(rows),
                      workspace.take<Int>(rows),
                      workspace.take<Group>(most_groups)};
  T* hidden = workspace.take<T>(rows * inner);
  char* packed_hidden = workspace.take<char>(most_packed_bytes(rows, most_groups, inner));
  char* packed_x = workspace.take<char>(most_packed_bytes(rows, most_groups, width));
  float* parts = reinterpret_cast<float*>(packed_x);  // x has been used by then
  if (workspace.measuring) return;

  const Int hidden_shape[] = {rows, inner}, hidden_strides[] = {inner, 1};
  const Int parts_shape[] = {rows, width}, parts_strides[] = {width, 1};
  const Prologue<T> from_x{x, norm_weight, eps, routes.row_tokens};
  const Epilogue<T> to_hidden{{hidden, 2, hidden_shape, hidden_strides}, {}, {}, activation, true};
  const Prologue<T> from_hidden{{hidden, 2, hidden_shape, hidden_strides}, {}, 0};
  const Epilogue<float> to_parts{{parts, 2, parts_shape, parts_strides}, {}, {}, Activation::none, false};
  for (Int first = 0; first < tokens; first += round_tokens) {
    const Int count = std::min(round_tokens, tokens - first);
    if (const std::span<Group> groups = routes.sort(first, count); !groups.empty()) {
      GroupedProduct<T, T>{from_x, gate_up, to_hidden, {method, block_rows, few_rows}, groups}.run(packed_x);
      GroupedProduct<T, float>{from_hidden, down, to_parts, {method, block_rows, few_rows}, groups}.run(packed_hidden);
    }
    combine(out, residual, weights, parts, routes.slot_rows, first, count);
  }
}

}  // namespace

FERRUM_KERNEL(top_k_softmax)
FERRUM_KERNEL(mixture_of_experts)

}  // namespace ferrum::FERRUM_ISA
