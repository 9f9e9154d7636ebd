// Mixtures of experts: the weighted sum of each token's experts.
#include "experts_product.h"

namespace ferrum::FERRUM_ISA {
namespace {

// Tokens go through in rounds of about this many rows for each expert, which bounds the workspace.
constexpr Int ROUND_ROWS = 192, MIN_ROUND_TOKENS = 1024;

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
void combine(Tensor<T> out, Tensor<const T> residual, Untyped weights, const float* parts, Tensor<const T> biases,
             const Routes& routes, Int first_token, Int tokens) {
  constexpr Int PIECE = 512;
  const Int width = out.shape[1], top_k = weights.shape[1], pieces = ceil_div(width, PIECE);
  parallel(tokens * pieces, 2 * top_k * std::min(width, PIECE), [&](Int task) {
    const Int token = first_token + task / pieces, start = task % pieces * PIECE, size = std::min(PIECE, width - start);
    alignas(F32) float sums[PIECE] = {};
    for (Int slot = 0; slot < top_k; ++slot) {
      const Int row = routes.slot_rows[task / pieces * top_k + slot];
      if (row < 0) continue;
      const float weight = weights.itemsize == sizeof(float) ? *weights.as<float>().at(token, slot)
                                                             : load(weights.as<T>().at(token, slot), 1)[0];
      const float* part = parts + row * width + start;
      const T* bias = biases ? biases.at(routes.ids(token, slot), start) : nullptr;
      each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
        const F32 value = load(part + at, count);
        store(sums + at, load(sums + at) + weight * (bias ? value + load(bias + at, count) : value));
      });
    }
    Epilogue<T>{out, {}, residual, Activation::none, false}.finish(token, 1, start, size, sums, 0, 0);
  });
}

using Orders = Tensor<const std::int32_t>;

// Copies each row of `from` to `to`, with its columns in the order of its expert. Returns the copies.
template <class T>
Prologue<T> reorder(Tensor<T> to, const Prologue<T>& from, Orders orders, std::span<Group> groups) {
  const Int width = to.shape[1];
  for (const Group& group : groups) {
    const auto [least, most] = std::minmax_element(orders.at(group.expert), orders.at(group.expert, width));
    for (const Int column : {*least, *most}) check_index("mixture_of_experts", "order", column, 0, width - 1);
  }
  parallel(groups.back().first_row + groups.back().rows, 4 * width, [&](Int row) {
    const auto has_begun = [&](const Group& group) { return group.first_row <= row; };
    const std::int32_t* order = orders.at(std::partition_point(groups.begin(), groups.end(), has_begun)[-1].expert);
    const NormedRow<T> source = from.row(row);
    each_vector(width, [&](Int at, Int count) FERRUM_LAMBDA {
      F32 values{};
      for (Int lane = 0; lane < count; ++lane) values[lane] = source(order[at + lane], 1)[0];
      store(to.at(row, at), values, count);
    });
  });
  return {{to.data, 2, to.shape, to.strides}, {}, 0};
}

template <class T>
void gate_in_place(T* gates, const T* ups, Int size, Activation activation, Clamp clamp) {
  parallel_pieces(1, size, [&](Int, Int start, Int length) {
    each_vector(length, [&](Int at, Int count) FERRUM_LAMBDA {
      T* gate = gates + start + at;
      store(gate, apply_gate(activation, clamp, load(gate, count), load(ups + start + at, count)), count);
    });
  });
}

template <class T>
void mixture_of_experts(Tensor<T> out, Tensor<const T> x, Indices ids, Untyped weights, Untyped gate_up_matrices,
                        Untyped down_matrices, Tensor<const T> residual, Untyped norm_weight,
                        Tensor<const T> gate_up_bias, Tensor<const T> down_bias, Orders gate_up_order,
                        Untyped up_matrices, Tensor<const T> up_bias, Orders up_order, Format gate_up_format,
                        Format down_format, Format up_format, Activation activation, float alpha, float limit,
                        float eps, Method method, Int block_rows, Int few_rows, Workspace& workspace) {
  const Stack gate_up{gate_up_matrices, gate_up_format}, down{down_matrices, down_format}, up{up_matrices, up_format};
  const bool is_gated = !up_matrices;
  const Int tokens = x.shape[0], width = x.shape[1], top_k = ids.shape[1];
  const Int experts = gate_up_matrices.shape[0], inner = gate_up.matrix_rows() / (is_gated ? 2 : 1);
  const Int rounds = ceil_div(tokens, std::max(MIN_ROUND_TOKENS, ROUND_ROWS * experts / top_k));
  const Int round_tokens = ceil_div(tokens, rounds), rows = round_tokens * top_k, most_groups = std::min(rows, experts);

  const Routes routes{ids,
                      experts,
                      workspace.take<Int>(experts),
                      workspace.take<Int>(rows),
                      workspace.take<Int>(rows),
                      workspace.take<Group>(most_groups)};
  T* hidden = workspace.take<T>(rows * inner);
  T* ups = workspace.take<T>(is_gated ? 0 : rows * inner);
  T* reordered = workspace.take<T>(gate_up_order || up_order ? rows * width : 0);
  char* packed_hidden = workspace.take<char>(most_packed_bytes(rows, most_groups, inner));
  char* packed_x = workspace.take<char>(most_packed_bytes(rows, most_groups, width));
  float* parts = reinterpret_cast<float*>(packed_x);  // x has been used by then
  if (workspace.measuring) return;

  const Int hidden_shape[] = {rows, inner}, hidden_strides[] = {inner, 1};
  const Int parts_shape[] = {rows, width}, parts_strides[] = {width, 1};
  const Prologue<T> from_x{x, norm_weight, eps, routes.row_tokens};
  const Tiling tiling{method, block_rows, few_rows};
  const Clamp clamp{alpha, limit};
  const auto widen = [&](T* to, const Stack& stack, Tensor<const T> bias, Orders orders, std::span<Group> groups) {
    const Prologue<T> before =
        orders ? reorder({reordered, 2, parts_shape, parts_strides}, from_x, orders, groups) : from_x;
    const Activation own = is_gated ? activation : Activation::none;
    const Epilogue<T> after{{to, 2, hidden_shape, hidden_strides}, bias, {}, own, is_gated, clamp};
    GroupedProduct<T, T>{before, stack, after, tiling, groups}.run(packed_x);
  };
  const Prologue<T> from_hidden{{hidden, 2, hidden_shape, hidden_strides}, {}, 0};
  const Epilogue<float> to_parts{{parts, 2, parts_shape, parts_strides}, {}, {}, Activation::none, false};
  for (Int first = 0; first < tokens; first += round_tokens) {
    const Int count = std::min(round_tokens, tokens - first);
    if (const std::span<Group> groups = routes.sort(first, count); !groups.empty()) {
      widen(hidden, gate_up, gate_up_bias, gate_up_order, groups);
      if (!is_gated) {
        widen(ups, up, up_bias, up_order, groups);
        gate_in_place(hidden, ups, (groups.back().first_row + groups.back().rows) * inner, activation, clamp);
      }
      GroupedProduct<T, float>{from_hidden, down, to_parts, tiling, groups}.run(packed_hidden);
    }
    combine(out, residual, weights, parts, down_bias, routes, first, count);
  }
}

}  // namespace

FERRUM_KERNEL(mixture_of_experts)

}  // namespace ferrum::FERRUM_ISA
