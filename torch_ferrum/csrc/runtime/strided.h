// Access to elements that need not be neighbours.
#pragma once

#include "runtime/simd.h"

namespace ferrum::FERRUM_ISA {

template <class T>
FERRUM_INLINE void copy(T* to, Int to_stride, const T* from, Int from_stride, Int count) {
  if (to_stride == 1 && from_stride == 1) return void(std::memcpy(to, from, count * sizeof(T)));
  for (Int at = 0; at < count; ++at) to[at * to_stride] = from[at * from_stride];
}

template <class T>
FERRUM_INLINE F32 gather(const T* from, Int stride, Int count) {
  if (stride == 1) return load(from, count);
  T dense[LANES] = {};
  for (int at = 0; at < LANES && at < count; ++at) dense[at] = from[at * stride];
  return load(dense);
}

template <class T>
FERRUM_INLINE void scatter(T* to, Int stride, F32 x, Int count) {
  if (stride == 1) return store(to, x, count);
  T dense[LANES];
  store(dense, x);
  for (int at = 0; at < LANES && at < count; ++at) to[at * stride] = dense[at];
}

}  // namespace ferrum::FERRUM_ISA
