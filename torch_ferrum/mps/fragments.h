// 8 x 8 matrices spread over a simdgroup. A lane holds two neighbours in one row.
//
// Apple does not document which. This is the layout that MLX and torch's own attention shaders rely on.
#include "common.h"

template <typename T>
using Fragment = simdgroup_matrix<T, 8, 8>;

inline int fragment_row(int lane) { return lane / 16 * 4 + lane / 2 % 4; }
inline int fragment_column(int lane) { return lane / 8 % 2 * 4 + lane % 2 * 2; }

// Four lanes share a row.
inline float max_over_row(float value) {
  value = max(value, simd_shuffle_xor(value, ushort(1)));
  return max(value, simd_shuffle_xor(value, ushort(8)));
}

inline float sum_over_row(float value) {
  value += simd_shuffle_xor(value, ushort(1));
  return value + simd_shuffle_xor(value, ushort(8));
}

inline Fragment<float> zero_fragment() { return make_filled_simdgroup_matrix<float, 8, 8>(0.0f); }
