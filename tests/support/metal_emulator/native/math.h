// The math functions that the shaders use. Each is in Apple's specification, which has none for bfloat.
#pragma once

#include "types.h"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define INT_MAX __INT_MAX__
#define M_LOG2E_F 1.44269504089f
#define M_SQRT2_F 1.41421356237f
#define M_SQRT1_2_F 0.70710678119f
#define M_2_SQRTPI_F 1.12837916710f

#define UNARY(name, result)                                 \
  inline float name(float x) { return result; }             \
  inline half name(half x) { return half(name(float(x))); } \
  template <typename T, int N>                              \
  vec<T, N> name(vec<T, N> x) {                             \
    for (int at = 0; at < N; ++at) x[at] = name(T(x[at]));  \
    return x;                                               \
  }

#define FLOAT_FUNCTIONS                                                           \
  UNARY(abs, __builtin_fabsf(x))                                                  \
  UNARY(fabs, __builtin_fabsf(x))                                                 \
  UNARY(floor, __builtin_floorf(x))                                               \
  UNARY(rint, __builtin_rintf(x))                                                 \
  UNARY(trunc, __builtin_truncf(x))                                               \
  UNARY(exp, __builtin_expf(x))                                                   \
  UNARY(exp2, __builtin_exp2f(x))                                                 \
  UNARY(log, __builtin_logf(x))                                                   \
  UNARY(log2, __builtin_log2f(x))                                                 \
  UNARY(sqrt, __builtin_sqrtf(x))                                                 \
  UNARY(rsqrt, 1 / __builtin_sqrtf(x))                                            \
  UNARY(sin, __builtin_sinf(x))                                                   \
  UNARY(cos, __builtin_cosf(x))                                                   \
  UNARY(tanh, __builtin_tanhf(x))                                                 \
  inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); } \
  inline float pow(float a, float b) { return __builtin_powf(a, b); }             \
  inline float fmod(float a, float b) { return __builtin_fmodf(a, b); }           \
  inline float atan2(float a, float b) { return __builtin_atan2f(a, b); }

// An overload for each type, so that `max(int, uint)` is ambiguous, as it is in Metal. A NaN loses.
#define EXTREMES_OF(T)                                       \
  inline T max(T a, T b) { return a != a || a < b ? b : a; } \
  inline T min(T a, T b) { return a != a || b < a ? b : a; } \
  inline T clamp(T x, T low, T high) { return min(max(x, low), high); }

namespace metal {

FLOAT_FUNCTIONS
namespace fast {
FLOAT_FUNCTIONS
}
namespace precise {
FLOAT_FUNCTIONS
}

EXTREMES_OF(short)
EXTREMES_OF(ushort)
EXTREMES_OF(int)
EXTREMES_OF(uint)
EXTREMES_OF(long)
EXTREMES_OF(ulong)
EXTREMES_OF(half)
EXTREMES_OF(float)

inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isunordered(float a, float b) { return a != a || b != b; }

template <typename T>
T select(T a, T b, bool second) {
  return second ? b : a;
}

template <typename T, int N>
vec<T, N> max(vec<T, N> a, vec<T, N> b) {
  return __builtin_elementwise_max(a, b);
}

template <typename T, int N>
enable_if_t<is_same_v<T, float> || is_same_v<T, half>, T> dot(vec<T, N> a, vec<T, N> b) {
  const vec<T, N> products = a * b;
  T sum = products[0];
  for (int at = 1; at < N; ++at) sum += products[at];
  return sum;
}

}  // namespace metal
