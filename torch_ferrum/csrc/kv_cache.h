// Writes to a paged KV cache.
#pragma once

#include "runtime/kernel.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {

template <class T>
void write_head(const Tensor<T>& cache, Int block, Int offset, Int head, const T* values) {
  copy(cache.at(block, offset, head), cache.strides[3], values, 1, cache.shape[3]);
}

// A head in an int8 cache is its codes and then their scale, as quant/heads.py describes them.
using Code = std::int8_t;
constexpr Int SCALE_BYTES = sizeof(float);

template <class T>
void write_head(const Tensor<Code>& cache, Int block, Int offset, Int head, const T* values) {
  constexpr float LARGEST = 127, ROUNDER = 0x1.8p23f;  // adding it rounds, and leaves the integer in the low bits
  Code* to = cache.at(block, offset, head);
  const Int size = cache.shape[3] - SCALE_BYTES;
  F32 amax{}, poison{};
  each_vector(size, [&](Int at, Int count) {
    const F32 value = load(values + at, count);
    amax = max(abs(value), amax), poison += value * 0.f;
  });
  const float scale = max(amax) / LARGEST + sum(poison);
  each_vector(size, [&](Int at, Int count) {
    const F32 steps = scale > 0 ? load(values + at, count) / scale : F32{};
    write(to + at, __builtin_convertvector(I32(max(min(steps, splat(LARGEST)), splat(-LARGEST)) + ROUNDER), U8), count);
  });
  write(to + size, scale);
}

template <class T>
FERRUM_INLINE void widen_head(T* to, const Code* from, Int size) {
  const float scale = read<float>(from + size);
  each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA { store(to + at, load(from + at, count) * scale, count); });
}

}  // namespace ferrum::FERRUM_ISA
