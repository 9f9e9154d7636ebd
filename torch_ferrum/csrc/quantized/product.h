// A block of x times a block of packed weights: in bytes for integer weights, and in floats for FP8.
#pragma once

#include "norm.h"
#include "quantized/layout.h"

namespace ferrum::FERRUM_ISA {

// x86 multiplies unsigned by signed bytes, and Arm signed by signed.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int LOWEST_STEP = -128;
#else
constexpr int LOWEST_STEP = 0;
#endif

// Adds the four products in each lane. NARROW levels have at most 7 bits, so two products fit 16.
template <bool NARROW>
FERRUM_INLINE I32 add_quad_products(I32 total, U32 steps, U32 levels) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(steps), "v"(levels));  // GCC copies the intrinsic's total each time
  return total;
#elif defined(__ARM_FEATURE_DOTPROD)
  return I32(vdotq_s32(int32x4_t(total), int8x16_t(steps), int8x16_t(levels)));
#else
  using Shorts = std::int16_t __attribute__((vector_size(4 * LANES)));
  const auto pair_sums = [](auto a, auto b) FERRUM_LAMBDA {
#if defined(__AVX2__)
    return I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
    return I32(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
    const I32 products = I32(Shorts(a) * Shorts(b));
    return (I32(U32(products) << 16) >> 16) + (products >> 16);
#endif
  };
#if defined(__AVX2__)
  if constexpr (NARROW) return total + pair_sums(_mm256_maddubs_epi16(__m256i(steps), __m256i(levels)), Shorts{} + 1);
#endif
  return total + pair_sums(steps & 0x00FF00FF, Shorts(levels << 8) >> 8) +
         pair_sums(steps >> 8 & 0x00FF00FF, Shorts(levels) >> 8);
#endif
}

// A block of x as `origin + scale * step`. The 256 steps run from its least value to its greatest: around an outlier,
// that is up to twice as fine as steps that are symmetric about zero.
struct RoundedBlock {
  std::uint32_t quads[QUADS];
  float scale, origin, sums[2];  // of the rounded values: in the whole block, and in its second half

  template <class T>
  FERRUM_INLINE void take(const NormedRow<T>& row, Int start) {
    constexpr int VECTORS = BLOCK / LANES;
    F32 values[VECTORS], low = splat(INF), high = -low, poison{}, totals[2] = {};
    unrolled_for (int at = 0; at < VECTORS; ++at) {
      values[at] = row(start + at * LANES, LANES);
      low = min(low, values[at]), high = max(high, values[at]), poison += values[at] * 0.f;
    }
    low = -reduce_lanes(-low, larger), high = reduce_lanes(high, larger);
    const F32 size = high * (1.f / 255) - low * (1.f / 255), inverse = size > 0x1p-126f ? 1 / size : F32{};
    U8 steps[VECTORS];
    unrolled_for (int at = 0; at < VECTORS; ++at) {
      // Adding 2^23 rounds, and leaves the integer in the low bits.
      const F32 shifted = min((values[at] - low) * inverse, splat(255)) + 0x1p23f;
      steps[at] = __builtin_convertvector(I32(shifted) + LOWEST_STEP, U8);
      totals[at * 2 / VECTORS] += low + size * (shifted - 0x1p23f);
    }
    unrolled_for (int half = 0; half < 2; ++half) {
      using Half = std::uint16_t __attribute__((vector_size(16)));
      const Half pairs = read<Half>(steps + half * VECTORS / 2);
      write(quads + 4 * half, __builtin_shufflevector(pairs, pairs, 0, 4, 1, 5, 2, 6, 3, 7));
    }
    const F32x4 reduced = FERRUM_ISA::sums(totals[0] + totals[1], totals[1], poison, poison);
    scale = size[0] + reduced[2], origin = low[0] - LOWEST_STEP * size[0], sums[0] = reduced[0], sums[1] = reduced[1];
  }
};

// A block of a strip, decoded for RoundedBlock.
template <bool NARROW, bool HALVES, bool OFFSETS>
struct IntegerBlock {
  using Input = RoundedBlock;
  U32 levels[QUADS];
  F32 scale[1 + HALVES], offset[1 + HALVES], total;  // the second offset is less the first, to go with `sums`

  template <class Codes>
  FERRUM_INLINE void take(const PackedWeight& weight, const Strip& strip, const Place<Codes>& place) {
    const char* codes = strip.at(place.codes, 4);
    const Terms terms = place.terms(weight, strip);
    I32 sums[2] = {};
    unrolled_for (int quad = 0; quad < QUADS; ++quad) {
      levels[quad] = Codes::quad(weight, codes, quad);
      sums[quad / 4] = add_quad_products<NARROW>(sums[quad / 4], U32{} + 0x01010101, levels[quad]);
    }
    total = terms.scale[0] * __builtin_convertvector(HALVES ? sums[0] : sums[0] + sums[1], F32);
    if constexpr (HALVES) total += terms.scale[1] * __builtin_convertvector(sums[1], F32);
    unrolled_for (int half = 0; half <= HALVES; ++half) {
      scale[half] = terms.scale[half];
      if constexpr (OFFSETS) offset[half] = terms.offset[half];
      if constexpr (Codes::SHIFT != 0) offset[half] += float(Codes::SHIFT) * terms.scale[half];
    }
    if constexpr (HALVES && OFFSETS) offset[1] -= offset[0];
  }

  // Adds the products of ROWS blocks of x, `stride` apart, with a block of each strip.
  template <int ROWS, int STRIPS>
  static FERRUM_INLINE void multiply(F32 (&sums)[ROWS][STRIPS], const Input* x, Int stride, const IntegerBlock* strips) {
    constexpr int RUN = HALVES ? QUADS / 2 : QUADS;
    unrolled_for (int half = 0; half <= HALVES; ++half) {
      I32 dots[ROWS][STRIPS] = {};
      unrolled_for (int quad = half * RUN; quad < (half + 1) * RUN; ++quad) {
        unrolled_for (int row = 0; row < ROWS; ++row) {
          const U32 steps = U32{} + x[row * stride].quads[quad];
          unrolled_for (int at = 0; at < STRIPS; ++at) {
            dots[row][at] = add_quad_products<NARROW>(dots[row][at], steps, strips[at].levels[quad]);
          }
        }
      }
      unrolled_for (int row = 0; row < ROWS; ++row) {
        const Input& input = x[row * stride];
        unrolled_for (int at = 0; at < STRIPS; ++at) {
          F32& sum = sums[row][at];
          if (half == 0) sum += input.origin * strips[at].total;
          if constexpr (OFFSETS) sum += input.sums[half] * strips[at].offset[half];
          sum += __builtin_convertvector(dots[row][at], F32) * (input.scale * strips[at].scale[half]);
        }
      }
    }
  }
};

// A block of a strip, as floats.
struct FloatBlock {
  struct Input {
    float values[BLOCK];

    template <class T>
    FERRUM_INLINE void take(const NormedRow<T>& row, Int start) {
      unrolled_for (int at = 0; at < BLOCK; at += LANES) store(values + at, row(start + at, LANES));
    }
  };
  F32 values[BLOCK];

  // Any codes give the bits of Unpacked.dequantize.
  template <class Codes>
  FERRUM_INLINE void take(const PackedWeight& weight, const Strip& strip, const Place<Codes>& place) {
    const char* codes = strip.at(place.codes, 4);
    const Terms terms = place.terms(weight, strip);
    unrolled_for (int quad = 0; quad < QUADS; ++quad) {
      const U32 bytes = Codes::quad(weight, codes, quad);
      const F32 scale = terms.scale[quad / 4], offset = terms.offset[quad / 4];
      unrolled_for (int byte = 0; byte < 4; ++byte) {
        const F32 level = Codes::level(bytes, byte);
        values[quad_column(quad, byte)] =
            Codes::HAS_OFFSETS ? (level + float(Codes::SHIFT)) * scale + offset : level * scale;
      }
    }
  }

  template <int ROWS, int STRIPS>
  static FERRUM_INLINE void multiply(F32 (&sums)[ROWS][STRIPS], const Input* x, Int stride, const FloatBlock* strips) {
    for (int column = 0; column < BLOCK; ++column) {
      unrolled_for (int row = 0; row < ROWS; ++row) {
        const float value = x[row * stride].values[column];
        unrolled_for (int at = 0; at < STRIPS; ++at) sums[row][at] += value * strips[at].values[column];
      }
    }
  }
};

template <class Codes>
using BlockFor = std::conditional_t<Codes::IS_FLOAT, FloatBlock,
                                    IntegerBlock<Codes::IS_NARROW, Codes::HAS_HALVES, Codes::HAS_OFFSETS>>;

}  // namespace ferrum::FERRUM_ISA
