// The gated delta rule for one head of one sequence, token by token.
//
// Columns of the state do not meet, so a slice of them stays in the first-level cache over a run of tokens. One sweep
// down the slice applies a token, reads its output, and looks up the next token's key.
#pragma once

#include <cmath>

#include "norm.h"
#include "recurrent/recurrent.h"

namespace ferrum::FERRUM_ISA {

constexpr Int MAX_KEY_SIZE = 256;  // as in ops/recurrent.py
constexpr int SLICE = std::min(32, 4 * LANES), SLICE_VECTORS = SLICE / LANES;

// What every column needs of a token.
struct DeltaToken {
  alignas(CACHE_LINE) float query[MAX_KEY_SIZE], key[MAX_KEY_SIZE];
  float decay, beta;

  template <class T>
  void take(const T* q, const T* k, Int size, float rate, float time, float strength) {
    scale_to_length(query, q, size, 1 / std::sqrt(float(size)));
    scale_to_length(key, k, size, 1);
    decay = std::exp(-rate * (std::max(time, 0.f) + std::log1p(std::exp(-std::abs(time)))));
    beta = 1 / (1 + std::exp(-strength));
  }

  template <class T>
  static void scale_to_length(float* to, const T* from, Int size, float length) {
    const auto value = [&](Int at, Int count) FERRUM_LAMBDA { return load(from + at, count); };
    constexpr float L2_NORM_EPS = 1e-6f;
    const float scale = inverse_rms(size, L2_NORM_EPS / size, value) * length / std::sqrt(float(size));
    each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA { store(to + at, value(at, count) * scale); });
  }
};

// Up to SLICE neighbouring columns of a matrix.
template <class T>
struct Columns {
  T* data;
  Int stride, width;

  FERRUM_INLINE F32 get(Int row, int vector) const {
    return vector * LANES < width ? load(data + row * stride + vector * LANES, width - vector * LANES) : F32{};
  }

  FERRUM_INLINE void set(Int row, int vector, F32 value) const {
    if (vector * LANES < width) store(data + row * stride + vector * LANES, value, width - vector * LANES);
  }
};

// Takes a slice of the state through `count` tokens, into `after`. `upcoming` is as much contiguous memory as a slice,
// to prefetch.
template <class T>
FERRUM_INLINE void advance_slice(Columns<T> out, Columns<const T> values, Columns<float> state, Columns<float> after,
                          bool is_fresh, const DeltaToken* tokens, Int count, Int size, const float* upcoming) {
  alignas(CACHE_LINE) float memory[MAX_KEY_SIZE * SLICE];  // the state's own rows would share a few sets of the cache
  const Columns<float> held{memory, SLICE, SLICE};
  F32 recalled[SLICE_VECTORS] = {};  // key @ state, before the decay
  for (Int row = 0; row < size; ++row) {
    unrolled_for (int at = 0; at < SLICE_VECTORS; ++at) {
      const F32 entry = is_fresh ? F32{} : state.get(row, at);
      held.set(row, at, entry);
      recalled[at] = fused(splat(tokens->key[row]), entry, recalled[at]);
    }
    prefetch_later(upcoming, row * SLICE * sizeof(float) / 2);
  }

  const auto sweep = [&]<bool IS_LAST>(Int index, std::bool_constant<IS_LAST>) FERRUM_LAMBDA {
    const DeltaToken& token = tokens[index];
    const float decay = token.decay;
    F32 change[SLICE_VECTORS], results[SLICE_VECTORS] = {};
    unrolled_for (int at = 0; at < SLICE_VECTORS; ++at) {
      change[at] = token.beta * (fused(splat(-decay), std::exchange(recalled[at], F32{}), values.get(index, at)));
    }
    for (Int row = 0; row < size; ++row) {
      const float key = token.key[row], query = token.query[row], next_key = tokens[index + !IS_LAST].key[row];
      unrolled_for (int at = 0; at < SLICE_VECTORS; ++at) {
        // Only the decay's product is fused, so a strong decay makes no slow subnormal value.
        const F32 entry = fused(splat(decay), held.get(row, at), key * change[at]);
        (IS_LAST ? after : held).set(row, at, entry);
        results[at] = fused(splat(query), entry, results[at]);
        if (!IS_LAST) recalled[at] = fused(splat(next_key), entry, recalled[at]);
      }
      if (IS_LAST) prefetch_later(upcoming, (size + row) * SLICE * sizeof(float) / 2);
    }
    unrolled_for (int at = 0; at < SLICE_VECTORS; ++at) out.set(index, at, results[at]);
  };
  for (Int index = 0; index + 1 < count; ++index) {
    prefetch(values.data, (index + 1) * values.stride * sizeof(T));
    prefetch(out.data, index * out.stride * sizeof(T));
    sweep(index, std::false_type{});
  }
  sweep(count - 1, std::true_type{});
}

}  // namespace ferrum::FERRUM_ISA
