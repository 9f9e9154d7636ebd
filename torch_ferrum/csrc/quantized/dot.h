// Integer dot products of weights' levels with x's steps, in the best instructions that there are. They are exact, so
// every instruction set and every shape of tile gives the same.
//
// Steps are signed bytes. Levels run from 0 to TOP, but are signed on Arm where a byte needs all of its bits.
#pragma once

#include <bit>

#include "quantized/layout.h"

namespace ferrum::FERRUM_ISA {

using Shorts = std::int16_t __attribute__((vector_size(4 * LANES)));
using UnsignedShorts = std::uint16_t __attribute__((vector_size(4 * LANES)));

// The sum of each lane's two products. Each must fit 16 bits.
FERRUM_INLINE I32 short_products(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return I32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return I32(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const I32 products = I32(a * b);
  return (I32(U32(products) << 16) >> 16) + (products >> 16);
#endif
}

// Adds to `totals` the products of `count` words from `first` on, where `steps(row)` and `levels(strip)` give a block's
// words. A word is one lane's operand.
template <int ROWS, int STRIPS, class Total, class Steps, class Levels, class Add>
FERRUM_INLINE void add_words(Total (&totals)[ROWS][STRIPS], const Steps& steps, const Levels& levels, int first, int count,
                      const Add& add) {
  unrolled_for (int word = first; word < first + count; ++word) {
    U32 weights[STRIPS];
    unrolled_for (int at = 0; at < STRIPS; ++at) weights[at] = in_register(levels(at)[word]);
    unrolled_for (int row = 0; row < ROWS; ++row) {
      const U32 x = U32{} + steps(row)[word];
      // Left to itself, GCC does all the products before any sum, and runs out of registers.
      unrolled_for (int at = 0; at < STRIPS; ++at) totals[row][at] = in_register(add(totals[row][at], weights[at], x));
    }
  }
}

// Each way to multiply has the WORDS of a block, the HIGHEST level that it takes, `add_sum` to add up the levels of a
// word, and `add_tile`, which is like `add_words`.

// Words of two 16-bit values: a quad's even bytes, then its odd ones.
struct WideDot {
  static constexpr int WORDS = 2 * QUADS, HIGHEST = 0x7FFF;

  static FERRUM_INLINE I32 add_sum(I32 total, U32 levels) { return add(total, levels, U32{} + 0x00010001); }

  static FERRUM_INLINE I32 add(I32 total, U32 levels, U32 steps) {
    return total + short_products(Shorts(levels), Shorts(steps));
  }

  static FERRUM_INLINE void add_tile(auto& dots, const auto& steps, const auto& levels, int first, int count) {
    add_words(dots, steps, levels, first, count, add);
  }
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
// One instruction adds the four products of a quad.
struct QuadDot {
  static constexpr int WORDS = QUADS, HIGHEST = LANES == 4 ? 127 : 255;

  static FERRUM_INLINE I32 add_sum(I32 total, U32 levels) { return add(total, levels, U32{} + 0x01010101); }

  static FERRUM_INLINE I32 add(I32 total, U32 levels, U32 steps) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(levels), "v"(steps));  // GCC copies the intrinsic's total each time
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(levels), "x"(steps));
#else
    total = I32(vdotq_s32(int32x4_t(total), int8x16_t(levels), int8x16_t(steps)));
#endif
    return total;
  }

  template <int ROWS, int STRIPS>
  static FERRUM_INLINE void add_tile(I32 (&dots)[ROWS][STRIPS], const auto& steps, const auto& levels, int first, int count) {
#if defined(__x86_64__)
    add_words(dots, steps, levels, first, count, add);
#else  // Arm takes a word of x from any lane, which saves spreading it
    unrolled_for (int quad = first; quad < first + count; quad += 4) {
      unrolled_for (int at = 0; at < ROWS * STRIPS; ++at) {
        const int8x16_t x = read<int8x16_t>(steps(at / STRIPS) + quad);
        const U32* weights = levels(at % STRIPS) + quad;
        int32x4_t total = int32x4_t(dots[at / STRIPS][at % STRIPS]);
        total = vdotq_laneq_s32(total, int8x16_t(weights[0]), x, 0);
        total = vdotq_laneq_s32(total, int8x16_t(weights[1]), x, 1);
        total = vdotq_laneq_s32(total, int8x16_t(weights[2]), x, 2);
        dots[at / STRIPS][at % STRIPS] = I32(vdotq_laneq_s32(total, int8x16_t(weights[3]), x, 3));
      }
    }
#endif
  }
};

template <int TOP>
using DotFor = QuadDot;

#elif defined(__AVX2__)
// Products of bytes come in pairs, as 16 bits. Those of RUN quads add up there, which saves widening each.
template <int RUN>
struct NarrowDot {
  static constexpr int WORDS = QUADS, HIGHEST = 255;

  static FERRUM_INLINE I32 add_sum(I32 total, U32 levels) {
    return total + short_products(add(Shorts{}, levels, U32{} + 0x01010101), Shorts{} + 1);
  }

  static FERRUM_INLINE Shorts add(Shorts total, U32 levels, U32 steps) {
    return total + Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(steps)));
  }

  template <int ROWS, int STRIPS>
  static FERRUM_INLINE void add_tile(I32 (&dots)[ROWS][STRIPS], const auto& steps, const auto& levels, int first, int count) {
    unrolled_for (int start = first; start < first + count; start += RUN) {
      Shorts pairs[ROWS][STRIPS] = {};
      add_words(pairs, steps, levels, start, std::min(RUN, count), add);
      unrolled_for (int row = 0; row < ROWS; ++row) {
        unrolled_for (int at = 0; at < STRIPS; ++at) dots[row][at] += short_products(pairs[row][at], Shorts{} + 1);
      }
    }
  }
};

// A pair of products is at most 2 * 128 * top in size.
constexpr int longest_run(unsigned top) { return std::min<int>(std::bit_floor(128 / top), QUADS); }

template <int TOP>
using DotFor = std::conditional_t<longest_run(TOP) == 0, WideDot, NarrowDot<longest_run(TOP)> >;

#else
template <int TOP>
using DotFor = WideDot;
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
// One instruction multiplies two quads of two rows of x by those of two rows of the weight.
struct MatrixDot : QuadDot {
  // Two quads of a strip become both for its first two rows, and both for its last two.
  static FERRUM_INLINE void arrange(U32 (&levels)[WORDS]) {
    unrolled_for (int quad = 0; quad < QUADS; quad += 2) {
      const F32 a = F32(levels[quad]), b = F32(levels[quad + 1]);
      levels[quad] = U32(zip<0>(a, b)), levels[quad + 1] = U32(zip<1>(a, b));
    }
  }

  template <int ROWS, int STRIPS>
  static FERRUM_INLINE void add_tile(I32 (&dots)[ROWS][STRIPS], const auto& steps, const auto& levels, int first, int count) {
    unrolled_for (int upper = 0; upper < ROWS; upper += 2) {
      const int lower = std::min(upper + 1, ROWS - 1);
      F32 squares[STRIPS][2];
      unrolled_for (int at = 0; at < STRIPS; ++at) {
        const F32 a = F32(dots[upper][at]), b = F32(dots[lower][at]);
        squares[at][0] = squares[at][1] = zip<0, 2>(a, b);  // all of a row's lanes start alike
      }
      unrolled_for (int quad = first; quad < first + count; quad += 2) {
        const F32 a = read<F32>(steps(upper) + quad / 4 * 4), b = read<F32>(steps(lower) + quad / 4 * 4);
        const F32 x = quad % 4 ? zip<1, 2>(a, b) : zip<0, 2>(a, b);
        unrolled_for (int at = 0; at < 2 * STRIPS; ++at) {
          F32& square = squares[at / 2][at % 2];
          square = F32(vmmlaq_s32(int32x4_t(square), int8x16_t(x), int8x16_t(levels(at / 2)[quad + at % 2])));
        }
      }
      unrolled_for (int at = 0; at < STRIPS; ++at) {
        dots[lower][at] = I32(zip<1, 2>(squares[at][0], squares[at][1]));
        dots[upper][at] = I32(zip<0, 2>(squares[at][0], squares[at][1]));
      }
    }
  }
};

// For several rows of x.
template <int TOP>
using TileDotFor = MatrixDot;
#else
template <int TOP>
using TileDotFor = DotFor<TOP>;
#endif

}  // namespace ferrum::FERRUM_ISA
