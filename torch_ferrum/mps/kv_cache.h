// Reads and writes the heads in a cache of floats or of int8.
#include "common.h"

struct Cache {
  long block, token, head, element;  // strides
};

struct Slot {
  long block;
  int token;
  bool exists;
};

inline long entry(constant Cache& cache, Slot slot, int head) {
  return slot.block * cache.block + slot.token * cache.token + head * cache.head;
}

// A head in an int8 cache is its codes, then their float32 scale.
constant constexpr int kLargestCode = 127;

// Four elements of a head, from `d`. Those past the first `present` are zeros, and are not read.
template <typename T>
inline float4 load_cached(constant Cache& cache, const device T* head, int d, int present, bool aligned) {
  return load_floats(head + d * cache.element, present - d, aligned, cache.element);
}

inline float4 load_cached(constant Cache&, const device char* head, int d, int present, bool) {
  if (d >= present) return float4(0.0f);
  return float4(load_aligned(head + d)) * *reinterpret_cast<const device float*>(head + present);
}

// A simdgroup writes a head. A lane's values are those at `lane`, `lane + 32`, and so on.
template <typename T, int kCount>
inline void store_head(constant Cache& cache, device T* head, thread const T (&values)[kCount], int size, int lane) {
  UNROLLED for (int i = 0; i < kCount; ++i)
    if (lane + i * kLanes < size) head[(lane + i * kLanes) * cache.element] = values[i];
}

// A tiny x in units of the least subnormal, 2^-149. The GPU's own arithmetic would flush subnormals to zero.
inline float lifted(float x) {
  const uint bits = as_type<uint>(x), magnitude = bits & 0x7fffffff;
  const float units = magnitude < 1u << 23 ? float(magnitude) : as_type<float>(magnitude + (149u << 23));
  return bits == magnitude ? units : -units;
}

template <typename T, int kCount>
inline void store_head(constant Cache&, device char* head, thread const T (&values)[kCount], int size, int lane) {
  uint amax_bits = 0;  // as bits, so that a NaN wins
  UNROLLED for (int i = 0; i < kCount; ++i)
    amax_bits = max(amax_bits, as_type<uint>(float(values[i])) & 0x7fffffff);
  const float amax = as_type<float>(simd_max(amax_bits));
  constexpr float kTiny = 1e-30f;  // below this, the scale or a value that matters may be subnormal
  const bool tiny = amax < kTiny;
  float scale = amax < INFINITY ? amax / kLargestCode : NAN;
  if (tiny && lifted(amax) < float(kLargestCode << 23))
    scale = as_type<float>((uint(lifted(amax)) + kLargestCode / 2) / kLargestCode);
  UNROLLED for (int i = 0; i < kCount; ++i) {
    const float steps = tiny ? lifted(float(values[i])) / lifted(scale) : float(values[i]) / scale;
    const int code = abs(steps) < INFINITY ? clamp(int(rint(steps)), -kLargestCode, kLargestCode) : 0;
    if (lane + i * kLanes < size) head[lane + i * kLanes] = char(code);
  }
  if (lane == 0) *reinterpret_cast<device float*>(head + size) = scale;
}
