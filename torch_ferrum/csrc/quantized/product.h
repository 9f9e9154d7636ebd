// A block of x times a block of packed weights: in bytes for integer weights, and in floats for FP8.
#pragma once

#include "quantized/dot.h"
#include "quantized/rounding.h"

namespace ferrum::FERRUM_ISA {

template <class Codes>
constexpr int TOP = Codes::HIGHEST - Codes::LOWEST;

// Added to levels to make them run from 0 to TOP, where the instructions can take that.
template <class Codes>
constexpr int LEVEL_BIAS = TOP<Codes> <= DotFor<TOP<Codes>>::HIGHEST ? -Codes::LOWEST : 0;

// A block of a strip, decoded for RoundedBlock. BIASED says that a bias was added to make the levels unsigned.
template <class Dot, bool BIASED, bool HALVES, bool OFFSETS>
struct IntegerBlock {
  using Input = RoundedBlock<Dot::WORDS, HALVES>;
  static constexpr int WORDS = Dot::WORDS, RUN = WORDS / (1 + HALVES);
  U32 levels[WORDS];
  F32 scale[1 + HALVES], offset[1 + HALVES], total;

  template <class Codes>
  FERRUM_INLINE void take(const PackedWeight& weight, const Strip& strip, const Place<Codes>& place) {
    constexpr int BIAS = LEVEL_BIAS<Codes>;
    constexpr int SUMMED = std::bit_floor(std::clamp<unsigned>(Dot::HIGHEST / TOP<Codes>, 1, RUN));
    const char* codes = strip.at(place.codes, 4);
    const Terms terms = place.terms(weight, strip);
    unrolled_for (int quad = 0; quad < QUADS; ++quad) {
      const U32 bytes = Codes::template quad<BIAS>(weight, codes, quad);
      if constexpr (WORDS == QUADS) {
        levels[quad] = bytes;
      } else {
        levels[2 * quad] = bytes & 0x00FF00FF, levels[2 * quad + 1] = U32(UnsignedShorts(bytes) >> 8);
      }
    }
    unrolled_for (int half = 0; half <= HALVES; ++half) {
      I32 sum = I32{} - BIAS * BLOCK / (1 + HALVES);
      unrolled_for (int first = half * RUN; first < (half + 1) * RUN; first += SUMMED) {
        U32 fields = levels[first];  // SUMMED levels add up without a carry into the next
        unrolled_for (int word = first + 1; word < first + SUMMED; ++word) fields = in_register(fields + levels[word]);
        sum = Dot::add_sum(sum, fields);
      }
      scale[half] = terms.scale[half];
      total = half ? fused(to_float(sum), scale[half], total) : to_float(sum) * scale[half];
      if constexpr (OFFSETS) offset[half] = terms.offset[half];
      if constexpr (Codes::SHIFT != 0) offset[half] = fused(splat(Codes::SHIFT), scale[half], offset[half]);
    }
    if constexpr (requires { Dot::arrange(levels); }) Dot::arrange(levels);
  }

  // Adds the products of ROWS blocks of x, `stride` apart, with a block of each strip.
  template <int ROWS, int STRIPS>
  static FERRUM_INLINE void multiply(F32 (&sums)[ROWS][STRIPS], const Input* x, Int stride, const IntegerBlock* strips) {
    const auto steps = [&](int row) FERRUM_LAMBDA { return x[row * stride].steps; };
    const auto levels = [&](int at) FERRUM_LAMBDA { return strips[at].levels; };
    unrolled_for (int half = 0; half <= HALVES; ++half) {
      I32 dots[ROWS][STRIPS];
      unrolled_for (int at = 0; at < ROWS * STRIPS; ++at) {
        dots[at / STRIPS][at % STRIPS] = I32{} + (BIASED ? x[at / STRIPS * stride].starts[half] : 0);
      }
      Dot::add_tile(dots, steps, levels, half * RUN, RUN);
      unrolled_for (int row = 0; row < ROWS; ++row) {
        const Input& input = x[row * stride];
        unrolled_for (int at = 0; at < STRIPS; ++at) {
          F32& sum = sums[row][at];
          if (half == 0) sum = fused(splat(input.origin), strips[at].total, sum);
          if constexpr (OFFSETS) sum = fused(splat(input.sums[half]), strips[at].offset[half], sum);
          sum = fused(to_float(dots[row][at]), input.scale * strips[at].scale[half], sum);
        }
      }
    }
  }
};

// A block of a strip, as floats.
struct FloatBlock {
  struct Input {
    float values[BLOCK];

    template <int BIAS>
    static void take(void* blocks, const float* values, Int count) {
      std::memcpy(blocks, values, count * sizeof(Input));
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
        unrolled_for (int at = 0; at < STRIPS; ++at) {
          sums[row][at] = fused(splat(value), strips[at].values[column], sums[row][at]);
        }
      }
    }
  }
};

template <class Codes, class Dot = DotFor<TOP<Codes>>>
using BlockFor = std::conditional_t<Codes::IS_FLOAT, FloatBlock,
                                    IntegerBlock<Dot, LEVEL_BIAS<Codes> != 0, Codes::HAS_HALVES, Codes::HAS_OFFSETS>>;

}  // namespace ferrum::FERRUM_ISA
