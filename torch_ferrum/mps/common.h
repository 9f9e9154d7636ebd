// Loads and stores of four elements, and indices of either width.
#include <metal_stdlib>

using namespace metal;

#define UNROLLED _Pragma("clang loop unroll(full)")

constant constexpr int kLanes = 32;
constant constexpr int kMaxSimdgroups = 8;

// `from` must be aligned to four elements.
template <typename T>
inline vec<T, 4> load_aligned(const device T* from) {
  return *reinterpret_cast<const device vec<T, 4>*>(from);
}

// Up to `count` elements, then zeros. With `aligned`, the row is contiguous and made of whole, aligned vectors.
template <typename T>
inline vec<T, 4> load_quad(const device T* from, long count, bool aligned, long stride = 1) {
  if (aligned && count > 0) return load_aligned(from);
  vec<T, 4> quad;
  for (int i = 0; i < 4; ++i) quad[i] = i < count ? from[i * stride] : T(0);
  return quad;
}

template <typename T>
inline void store_quad(device T* to, vec<T, 4> quad, long count, bool aligned, long stride = 1) {
  if (aligned && count > 0) {
    *reinterpret_cast<device vec<T, 4>*>(to) = quad;
  } else {
    for (int i = 0; i < 4 && i < count; ++i) to[i * stride] = quad[i];
  }
}

template <typename T>
inline vec<T, 4> rounded(float4 values) {
  return vec<T, 4>(T(values.x), T(values.y), T(values.z), T(values.w));
}

template <typename T>
inline float4 load_floats(const device T* from, long count, bool aligned, long stride = 1) {
  return float4(load_quad(from, count, aligned, stride));
}

template <typename T>
inline void store_floats(device T* to, float4 values, long count, bool aligned, long stride = 1) {
  store_quad(to, rounded<T>(values), count, aligned, stride);
}

// Elements of an RMS norm's weight, which holds floats if `is_float`.
template <typename T>
inline float4 load_gains(const device T* weight, bool is_float, long at, long count, bool aligned) {
  if (is_float) return load_floats(reinterpret_cast<const device float*>(weight) + at, count, aligned);
  return load_floats(weight + at, count, aligned);
}

inline float sum_of(float4 values) { return (values.x + values.y) + (values.z + values.w); }

// `wide` indices are int64.
inline long load_index(const device int* indices, long at, bool wide) {
  return wide ? reinterpret_cast<const device long*>(indices)[at] : long(indices[at]);
}

// Metal's own tanh can overflow to NaN. Near 0, where 1 - exp(-2x) would cancel, this takes the Taylor series.
inline float safe_tanh(float x) {
  const float square = x * x, small = exp(-2 * abs(x)), size = (1 - small) / (1 + small);
  const float series = 1 + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * 62 / 2835)));
  return abs(x) < 0.25f ? x * series : x < 0 ? -size : size;
}
