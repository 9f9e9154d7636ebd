// Barriers, and the functions that trade values between lanes.
#pragma once

#include "math.h"
#include "runtime.h"

// Tells one call from another, so that the scheduler can see threads diverge.
#define CALLER int line = __builtin_LINE()

namespace emulator {

template <typename T, typename Scalar = typename Components<T>::Type>
using Tradable = metal::enable_if_t<sizeof(Scalar) <= 4 && !__is_same(Scalar, bool) && !__is_same(Scalar, bfloat), T>;

template <typename T>
T& slot(Exchange::Values& values, uint index) {
  return *reinterpret_cast<T*>(values.by_lane[index]);
}

template <typename T, typename Combine>
void reduce_lanes() {
  uint lanes = exchange.active;
  T result = slot<T>(exchange.given, __builtin_ctz(lanes));
  while (lanes &= lanes - 1) result = Combine::apply(result, slot<T>(exchange.given, __builtin_ctz(lanes)));
  slot<T>(exchange.results, 0) = result;
}

template <typename T>
T shuffle(T value, uint source, int line) {
  slot<T>(exchange.given, lane) = value;
  meet_simdgroup(publish, line);
  if (source >= kLanes || !(exchange.active >> source & 1)) fail("line %d reads from an inactive lane", line);
  return slot<T>(exchange.results, source);
}

// A lane holds two neighbours in a row of an 8 x 8 matrix. Apple does not document which, but torch relies on these.
inline uint matrix_row() { return lane / 16 * 4 + lane / 2 % 4; }
inline uint matrix_column() { return lane / 8 % 2 * 4 + lane % 2 * 2; }

inline float2& lane_elements(float (&matrix)[8][8]) {
  return reinterpret_cast<float2&>(matrix[matrix_row()][matrix_column()]);
}

inline ulong matrix_offset(int element, ulong row_stride, ulong2 origin, bool transposed) {
  const ulong row = matrix_row(), column = matrix_column() + element;
  return (origin.y + (transposed ? column : row)) * row_stride + origin.x + (transposed ? row : column);
}

}  // namespace emulator

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags, CALLER) { emulator::meet_threadgroup(line); }
inline void simdgroup_barrier(mem_flags, CALLER) { emulator::meet_simdgroup(emulator::publish, line); }

#define REDUCTION(name, result)                                          \
  template <typename T>                                                  \
  emulator::Tradable<T> name(T value, CALLER) {                          \
    struct Combine {                                                     \
      static T apply(T a, T b) { return result; }                        \
    };                                                                   \
    emulator::slot<T>(emulator::exchange.given, emulator::lane) = value; \
    emulator::meet_simdgroup(emulator::reduce_lanes<T, Combine>, line);  \
    return emulator::slot<T>(emulator::exchange.results, 0);             \
  }
REDUCTION(simd_sum, a + b)
REDUCTION(simd_max, max(a, b))
REDUCTION(simd_min, min(a, b))

template <typename T>
emulator::Tradable<T> simd_shuffle(T value, ushort source, CALLER) {
  return emulator::shuffle(value, source, line);
}

template <typename T>
emulator::Tradable<T> simd_shuffle_xor(T value, ushort mask, CALLER) {
  return emulator::shuffle(value, emulator::lane ^ mask, line);
}

template <typename T, int kColumns, int kRows = kColumns>
class simdgroup_matrix {
  static_assert(kColumns == 8 && kRows == 8 && is_floating_point_v<T>, "a simdgroup_matrix is 8 x 8 floats");
  vec<T, 2> elements = T(NAN);  // shows a read before the first write

 public:
  vec<T, 2>& thread_elements() { return elements; }
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8>;

template <typename T, int kColumns, int kRows = kColumns>
simdgroup_matrix<T, kColumns, kRows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, kColumns, kRows> matrix;
  matrix.thread_elements() = value;
  return matrix;
}

template <typename T>
void simdgroup_load(simdgroup_matrix<T, 8>& matrix, const threadgroup T* source, ulong row_stride = 8,
                    ulong2 origin = 0, bool transposed = false) {
  matrix.thread_elements() = {source[emulator::matrix_offset(0, row_stride, origin, transposed)],
                              source[emulator::matrix_offset(1, row_stride, origin, transposed)]};
}

template <typename Sum, typename Factor>
void simdgroup_multiply_accumulate(simdgroup_matrix<Sum, 8>& result, simdgroup_matrix<Factor, 8> a,
                                   simdgroup_matrix<Factor, 8> b, simdgroup_matrix<Sum, 8> c, CALLER) {
  using namespace emulator;
  lane_elements(exchange.given.matrices[0]) = construct<float2>(a.thread_elements());
  lane_elements(exchange.given.matrices[1]) = construct<float2>(b.thread_elements());
  lane_elements(exchange.given.matrices[2]) = construct<float2>(c.thread_elements());
  meet_simdgroup(multiply_matrices, line);
  result.thread_elements() = construct<vec<Sum, 2>>(lane_elements(exchange.results.matrices[0]));
}

}  // namespace metal
