// The part of an RMS norm that other kernels fuse in.
#pragma once

#include "runtime/simd.h"

namespace ferrum::FERRUM_ISA {

// 1 / sqrt(mean(x ** 2) + eps), where `x(start, count)` gives the elements.
template <class Elements>
FERRUM_INLINE float inverse_rms(Int size, float eps, const Elements& x) {
  const float squares = reduce(size, 0, plus, [&](Int at, Int count) FERRUM_LAMBDA {
    const F32 value = x(at, count);
    return value * value;
  });
  return 1 / __builtin_sqrt(double(squares) / size + eps);
}

// A row, read through an RMS norm if there is a weight.
template <class T>
struct NormedRow {
  const T* x;
  const T* weight;
  float scale;

  NormedRow() = default;
  NormedRow(const T* x, const T* weight, Int size, float eps) : x(x), weight(weight), scale(1) {
    if (weight) scale = inverse_rms(size, eps, [&](Int at, Int count) FERRUM_LAMBDA { return load(x + at, count); });
  }

  FERRUM_INLINE F32 operator()(Int at, Int count) const {
    const F32 value = load(x + at, count);
    return weight ? first(value * scale * load(weight + at, count), count) : value;
  }
};

}  // namespace ferrum::FERRUM_ISA
