// Vectors of float32, as wide as the instruction set allows. Arithmetic comes from the compiler's vector extensions;
// intrinsics serve only conversions, partial accesses, dot products and reductions.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/runtime.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FERRUM_NOINLINE __attribute__((noinline))
#define FERRUM_INLINE inline FERRUM_LAMBDA
#if defined(__SANITIZE_ADDRESS__)  // instrumenting every inlined and unrolled copy takes minutes
#define FERRUM_LAMBDA
#define unrolled_for for
#else
#define FERRUM_LAMBDA __attribute__((always_inline))
#define unrolled_for _Pragma("GCC unroll 16") for
#endif

// AddressSanitizer does not see masked accesses, so under it they become plain copies of the same bytes.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define FERRUM_MASKS
#endif

namespace ferrum::FERRUM_ISA {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;
constexpr float INF = __builtin_inff();

using F32 = float __attribute__((vector_size(4 * LANES)));
using I32 = std::int32_t __attribute__((vector_size(4 * LANES)));
using U32 = std::uint32_t __attribute__((vector_size(4 * LANES)));
using U16 = std::uint16_t __attribute__((vector_size(2 * LANES)));
using U8 = std::uint8_t __attribute__((vector_size(LANES)));
using F32x4 = float __attribute__((vector_size(16)));

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

template <int N>
using Constant = std::integral_constant<int, N>;

// Reads the first `bytes` of a value at any alignment. The rest is zero.
template <class Value>
FERRUM_INLINE Value read(const void* from, Int bytes = sizeof(Value)) {
  Value value{};
  if (bytes >= Int(sizeof value)) return std::memcpy(&value, from, sizeof value), value;
#if defined(FERRUM_MASKS)
  if constexpr (sizeof value == 64) return Value(_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from));
  if constexpr (sizeof value == 32) return Value(_mm256_maskz_loadu_epi8((1u << bytes) - 1, from));
#endif
  Value partial{};  // apart from `value`, which can then stay in a register
  return std::memcpy(&partial, from, bytes), partial;
}

template <class Value>
FERRUM_INLINE void write(void* to, Value value, Int bytes = sizeof(Value)) {
  if (bytes >= Int(sizeof value)) return void(std::memcpy(to, &value, sizeof value));
#if defined(FERRUM_MASKS)
  if constexpr (sizeof value == 64) return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, __m512i(value));
  if constexpr (sizeof value == 32) return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, __m256i(value));
#endif
  const Value partial = value;
  std::memcpy(to, &partial, bytes);
}

FERRUM_INLINE F32 splat(float value) { return value - F32{}; }

// Lane i holds `index(i)`.
template <class Index>
FERRUM_INLINE constexpr I32 lanes(Index index) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return I32{index(lane)...};
  }(std::make_integer_sequence<int, LANES>{});
}

FERRUM_INLINE I32 iota() {
  return lanes([](int lane) { return lane; });
}

// Lane i holds element `Index{}(i)` of `a` followed by `b`.
template <class Index>
FERRUM_INLINE F32 shuffle(F32 a, F32 b, Index) {
#if defined(__clang__)
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return __builtin_shufflevector(a, b, Index{}(lane)...);
  }(std::make_integer_sequence<int, LANES>{});
#else
  return __builtin_shuffle(a, b, lanes(Index{}));
#endif
}

// Keeps the first `count` lanes.
FERRUM_INLINE F32 first(F32 x, Int count, float others = 0) {
  return count >= LANES ? x : iota() < int(count) ? x : splat(others);
}

// Both give `b` where either is NaN.
FERRUM_INLINE F32 max(F32 a, F32 b) {
  return a > b ? a : b;
}
FERRUM_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
FERRUM_INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7FFFFFFF); }

FERRUM_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// a * b + c. The compiler may fuse the plain expression in one loop and not in another; this rounds alike in all.
FERRUM_INLINE F32 fused(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

FERRUM_INLINE U32 widen(U16 bits) {
#if defined(__AVX512F__)
  return U32(_mm512_cvtepu16_epi32(__m256i(bits)));
#elif defined(__AVX2__)
  return U32(_mm256_cvtepu16_epi32(__m128i(bits)));
#elif defined(__aarch64__)
  return U32(vmovl_u16(uint16x4_t(bits)));
#else
  return __builtin_convertvector(bits, U32);
#endif
}

FERRUM_INLINE F32 from_float16(U16 bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(__aarch64__)
  return F32(vcvt_f32_f16(float16x4_t(bits)));
#else
  const U32 wide = widen(bits), magnitude = (wide & 0x7FFF) << 13;
  const F32 subnormal = __builtin_convertvector(I32(wide & 0x3FF), F32) * 0x1p-24f;
  const U32 normal = I32(magnitude) >= 0x0F800000 ? magnitude | 0x7F800000 : magnitude + 0x38000000;
  return F32((I32(magnitude) < 0x00800000 ? U32(subnormal) : normal) | (wide & 0x8000) << 16);
#endif
}

FERRUM_INLINE U16 to_float16(F32 x) {
#if defined(__AVX512F__)
  return U16(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return U16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return U16(vcvt_f16_f32(float32x4_t(x)));
#else
  const F32 size = abs(x);
  const U32 subnormal = U32(size + 0.5f) - 0x3F000000;  // at 0.5, float32 has the spacing of float16's subnormals
  const U32 normal = (U32(size) - 0x38000000 + 0xFFF + (U32(size) >> 13 & 1)) >> 13;
  const U32 special = x != x ? U32{} + 0x7E00 : U32{} + 0x7C00;
  const U32 bits = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : special;
  return __builtin_convertvector(bits | (U32(x) >> 16 & 0x8000), U16);
#endif
}

FERRUM_INLINE U16 to_bfloat16(F32 x) {
#if defined(__AVX512BF16__)
  constexpr int SUBNORMAL = 0x20;  // which the instruction would take for zero
  if (__builtin_expect(!_mm512_fpclass_ps_mask(x, SUBNORMAL), 1)) return U16(_mm512_cvtneps_pbh(x));
#endif
  const U32 rounded = x == x ? U32(x) + 0x7FFF + (U32(x) >> 16 & 1) : U32{} + 0x7FC00000;
  return __builtin_convertvector(rounded >> 16, U16);
}

// Loads give zeros past `count` elements, and neither loads nor stores touch memory there.
FERRUM_INLINE F32 load(const float* from, Int count = LANES) {
  return read<F32>(from, 4 * count);
}
FERRUM_INLINE F32 load(const Float16* from, Int count = LANES) { return from_float16(read<U16>(from, 2 * count)); }
FERRUM_INLINE F32 load(const BFloat16* from, Int count = LANES) { return F32(widen(read<U16>(from, 2 * count)) << 16); }
FERRUM_INLINE F32 load(const std::int8_t* from, Int count = LANES) {
  using Signed = std::int8_t __attribute__((vector_size(LANES)));
  const Signed bytes = read<Signed>(from, count);
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(__m128i(bytes)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Int(bytes))));
#else
  return __builtin_convertvector(__builtin_convertvector(bytes, I32), F32);
#endif
}
FERRUM_INLINE I32 load(const bool* from, Int count = LANES) {
  return __builtin_convertvector(read<U8>(from, count) != 0, I32);
}

FERRUM_INLINE void store(float* to, F32 x, Int count = LANES) { write(to, x, 4 * count); }
FERRUM_INLINE void store(Float16* to, F32 x, Int count = LANES) { write(to, to_float16(x), 2 * count); }
FERRUM_INLINE void store(BFloat16* to, F32 x, Int count = LANES) { write(to, to_bfloat16(x), 2 * count); }

// Calls `body(start, count)` for each run of STEP out of `size`. For whole runs, the count is known when compiling.
template <int STEP = LANES, class Body>
FERRUM_INLINE void each_vector(Int size, const Body& body) {
  Int start = 0;
  for (; start + STEP <= size; start += STEP) body(start, STEP);
  if (start < size) body(start, size - start);
}

// Calls `body(Constant<value>)` for a value from 1 to MAX.
template <int MAX, class Body>
FERRUM_INLINE void with_constant(int value, const Body& body) {
  if constexpr (MAX > 1) {
    if (value < MAX) return with_constant<MAX - 1>(value, body);
  }
  body(Constant<MAX>{});
}

// Combines lanes that are a multiple of LAST apart, and leaves the result in each of them.
template <int LAST = 1, int DISTANCE = LANES / 2, class Combine>
FERRUM_INLINE F32 reduce_lanes(F32 x, Combine combine) {
  if constexpr (DISTANCE < LAST) {
    return x;
  } else {
    return reduce_lanes<LAST, DISTANCE / 2>(combine(x, shuffle(x, x, [](int lane) { return lane ^ DISTANCE; })),
                                            combine);
  }
}

constexpr auto plus = [](F32 a, F32 b) FERRUM_LAMBDA { return a + b; };
constexpr auto smaller = [](F32 a, F32 b) FERRUM_LAMBDA { return min(a, b); };
constexpr auto larger = [](F32 a, F32 b) FERRUM_LAMBDA { return max(a, b); };

FERRUM_INLINE float sum(F32 x) { return reduce_lanes(x, plus)[0]; }
FERRUM_INLINE float max(F32 x) { return reduce_lanes(x, larger)[0]; }

// The sums of four vectors, at little more than the cost of one.
FERRUM_INLINE F32x4 sums(F32 a, F32 b, F32 c, F32 d) {
  const auto halve = [](F32 x, F32 y) FERRUM_LAMBDA {
    return shuffle(x, y, [](int lane) { return (lane & ~3) + lane % 2 * 2 + (lane & 2 ? LANES : 0); }) +
           shuffle(x, y, [](int lane) { return (lane & ~3) + lane % 2 * 2 + (lane & 2 ? LANES : 0) + 1; });
  };
  const F32 total = reduce_lanes<4>(halve(halve(a, b), halve(c, d)), plus);
  return F32x4{total[0], total[1], total[2], total[3]};
}

// Whether a comparison holds in any lane.
FERRUM_INLINE bool any(I32 holds) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(holds), __m512i(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(holds));
#elif defined(__aarch64__)
  return vmaxvq_u32(uint32x4_t(holds));
#else
  return holds[0] | holds[1] | holds[2] | holds[3];
#endif
}

// Combines `term(start, count)` over `size` elements, in four chains that hide each other's latency.
template <class Combine, class Term>
FERRUM_INLINE float reduce(Int size, float neutral, Combine combine, const Term& term) {
  F32 chains[4] = {splat(neutral), splat(neutral), splat(neutral), splat(neutral)};
  Int start = 0;
  for (; start + 4 * LANES <= size; start += 4 * LANES) {
    unrolled_for (int at = 0; at < 4; ++at) chains[at] = combine(chains[at], term(start + at * LANES, LANES));
  }
  F32 total = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  for (; start < size; start += LANES) total = combine(total, first(term(start, size - start), size - start, neutral));
  return reduce_lanes(total, combine)[0];
}

// The first or the second HALF of `a`, alternating with that of `b` in runs of SPAN lanes.
template <int HALF, int SPAN = 1>
FERRUM_INLINE F32 zip(F32 a, F32 b) {
  return shuffle(
      a, b, [](int lane) { return HALF * LANES / 2 + lane / SPAN / 2 * SPAN + lane % SPAN + lane / SPAN % 2 * LANES; });
}

// Transposes SIZE x SIZE runs of lanes.
template <int SIZE>
FERRUM_INLINE void transpose(F32 (&rows)[SIZE]) {
  if constexpr (SIZE > 1) {
    unrolled_for (int round = 0; round < __builtin_ctz(SIZE); ++round) {
      F32 mixed[SIZE];
      unrolled_for (int at = 0; at < SIZE / 2; ++at) {
        mixed[2 * at] = zip<0, LANES / SIZE>(rows[at], rows[at + SIZE / 2]);
        mixed[2 * at + 1] = zip<1, LANES / SIZE>(rows[at], rows[at + SIZE / 2]);
      }
      unrolled_for (int at = 0; at < SIZE; ++at) rows[at] = mixed[at];
    }
  }
}

#if defined(__AVX512BF16__)
constexpr bool HAS_PAIR_PRODUCTS = true;

// Adds to each lane of `total` the two products of the bfloat16 pairs that the lanes of `a` and `b` hold.
FERRUM_INLINE F32 add_pair_products(F32 total, F32 a, F32 b) {
  return _mm512_dpbf16_ps(total, __m512bh(a), __m512bh(b));
}

// The lanes of `a` and then of `b` as bfloat16. Like the products, this takes subnormal values for zero.
FERRUM_INLINE F32 round_to_pairs(F32 a, F32 b) {
  return F32(_mm512_cvtne2ps_pbh(b, a));
}

// The same, with lane i holding the pair a[i], b[i].
FERRUM_INLINE F32 round_and_interleave(F32 a, F32 b) {
  const I32 order = lanes([](int lane) { return lane | (lane + LANES) << 16; });
  return F32(_mm512_permutexvar_epi16(__m512i(order), __m512i(round_to_pairs(a, b))));
}
#else
constexpr bool HAS_PAIR_PRODUCTS = false;
F32 add_pair_products(F32 total, F32 a, F32 b);
F32 round_to_pairs(F32 a, F32 b);
F32 round_and_interleave(F32 a, F32 b);
#endif

// Stops the compiler from loading a value again for each use, and from regrouping the sum that it is part of.
template <class Vector>
FERRUM_INLINE Vector in_register(Vector x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Starts to read into the first-level cache. The address need not be valid, so it is formed as an integer.
template <int LOCALITY = 3>
FERRUM_INLINE void prefetch(const void* base, Int bytes_on = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_on), 0, LOCALITY);
}

// The same for the second-level cache.
FERRUM_INLINE void prefetch_later(const void* base, Int bytes_on = 0) {
  prefetch<2>(base, bytes_on);
}

}  // namespace ferrum::FERRUM_ISA
