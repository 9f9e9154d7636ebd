// The part of an RMS norm that other kernels fuse in.
#pragma once

#include "runtime/kernel.h"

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

// An RMS norm's weight, which holds T or float32. It may be absent.
template <class T>
struct NormWeight {
  const void* data;
  bool is_float32;

  NormWeight() = default;
  NormWeight(const Untyped& weight) : data(weight.data), is_float32(weight.itemsize == sizeof(float)) {}

  explicit operator bool() const { return data; }

  // Calls `body` with a pointer of the weight's own type.
  template <class Body>
  FERRUM_INLINE auto visit(const Body& body) const {
    if (!std::is_same_v<T, float> && is_float32) return body(static_cast<const float*>(data));
    return body(static_cast<const T*>(data));
  }
};

// A row, read through an RMS norm if there is a weight, or `always`.
template <class T>
struct NormedRow {
  const T* x;
  NormWeight<T> weight;
  float scale;

  NormedRow() = default;
  NormedRow(const T* x, NormWeight<T> weight, Int size, float eps, bool always = false)
      : x(x), weight(weight), scale(1) {
    if (weight || always)
      scale = inverse_rms(size, eps, [&](Int at, Int count) FERRUM_LAMBDA { return load(x + at, count); });
  }

  FERRUM_INLINE F32 operator()(Int at, Int count) const {
    const F32 value = load(x + at, count);
    if (!weight) return scale == 1 ? value : first(value * scale, count);
    const F32 gain = weight.visit([&](const auto* from) FERRUM_LAMBDA { return load(from + at, count); });
    return first(value * scale * gain, count);
  }
};

}  // namespace ferrum::FERRUM_ISA
