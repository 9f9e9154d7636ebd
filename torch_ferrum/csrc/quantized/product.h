// A block of x times a block of packed weights: in bytes for integer weights, and in floats for FP8.
#pragma once

#include "quantized/dot.h"

namespace ferrum::FERRUM_ISA {

template <class Codes>
constexpr int TOP = Codes::HIGHEST - Codes::LOWEST;

// What makes the levels unsigned, where the instructions can take them so.
template <class Codes>
constexpr int LEVEL_BIAS = TOP<Codes> <= DotFor<TOP<Codes>>::HIGHEST ? -Codes::LOWEST : 0;

// A block of x as `origin + scale * step`. The 256 steps run from its least value to its greatest: around an outlier,
// that is up to twice as fine as steps that are symmetric about zero.
template <int WORDS, bool HALVES>
struct RoundedBlock {
  std::uint32_t steps[WORDS];
  float scale, origin;
  float sums[1 + HALVES];  // of the rounded values
  std::int32_t starts[1 + HALVES];  // of the dot products: they cancel the levels' bias

  FERRUM_INLINE void take(const float* from, int bias) {
    constexpr int VECTORS = BLOCK / LANES;
    F32 values[VECTORS], low, high, poison{}, totals[2] = {};
    unrolled_for (int at = 0; at < VECTORS; ++at) {
      values[at] = load(from + at * LANES);
      low = at ? min(low, values[at]) : values[at], high = at ? max(high, values[at]) : values[at];
      poison += values[at] * 0.f;
    }
    low = reduce_lanes(low, smaller), high = reduce_lanes(high, larger);
    const F32 size = fused(high, splat(1.f / 255), low * (-1.f / 255)), inverse = size > 0x1p-126f ? 1 / size : F32{};
    U16 shorts[VECTORS];
    unrolled_for (int at = 0; at < VECTORS; ++at) {
      constexpr float ROUNDER = 0x1.8p23f;  // adding it rounds, and leaves the integer in the low bits
      const F32 shifted = min((values[at] - low) * inverse, in_register(splat(255))) + (ROUNDER - 128);
      shorts[at] = __builtin_convertvector(U32(shifted), U16);
      totals[HALVES ? at * 2 / VECTORS : 0] += shifted - ROUNDER;
    }
    unrolled_for (int half = 0; half < 2; ++half) {
      using Eight = std::uint16_t __attribute__((vector_size(16)));
      const Eight left = read<Eight>(shorts + half * VECTORS / 2),
                  right = read<Eight>((char*)(shorts + half * VECTORS / 2) + 16);
      const Eight words[2] = {__builtin_shufflevector(left, right, 0, 8, 1, 9, 2, 10, 3, 11),
                              __builtin_shufflevector(left, right, 4, 12, 5, 13, 6, 14, 7, 15)};
      if constexpr (WORDS == QUADS) {
        using Four = std::uint32_t __attribute__((vector_size(16)));
        const Four even = __builtin_shufflevector(Four(words[0]), Four(words[1]), 0, 2, 4, 6);
        const Four odd = __builtin_shufflevector(Four(words[0]), Four(words[1]), 1, 3, 5, 7);
        write(steps + 4 * half, (Eight(even) & 0xFF) | Eight(odd) << 8);
      } else {
        std::memcpy(steps + 8 * half, words, sizeof words);
      }
    }
    const F32x4 reduced = FERRUM_ISA::sums(totals[0], totals[1], poison, poison);
    scale = size[0] + reduced[2], origin = low[0] + 128 * size[0];
    unrolled_for (int half = 0; half <= HALVES; ++half) {
      sums[half] = BLOCK / (1 + HALVES) * origin + size[0] * reduced[half];
      starts[half] = -bias * int(std::max(reduced[half], -128.f * BLOCK));  // it may be less beside a NaN
    }
  }
};

// A block of a strip, decoded for RoundedBlock. BIASED says that a bias was added to make the levels unsigned.
template <class Dot, bool BIASED, bool HALVES, bool OFFSETS>
struct IntegerBlock {
  using Input = RoundedBlock<Dot::WORDS, HALVES>;
  static constexpr int WORDS = Dot::WORDS, RUN = WORDS / (1 + HALVES);
  U32 levels[WORDS];
  F32 scale[1 + HALVES], offset[1 + HALVES], total;

  template <class Codes>
  FERRUM_INLINE void take(const PackedWeight& weight, const Strip& strip, const Place<Codes>& place) {
    constexpr int BIAS = LEVEL_BIAS<Codes>,
                  SUMMED = std::bit_floor(std::clamp<unsigned>(Dot::HIGHEST / TOP<Codes>, 1, RUN));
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

    FERRUM_INLINE void take(const float* from, int) { std::memcpy(values, from, sizeof values); }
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
        unrolled_for (int at = 0; at < STRIPS; ++at)
          sums[row][at] = fused(splat(value), strips[at].values[column], sums[row][at]);
      }
    }
  }
};

template <class Codes, class Dot = DotFor<TOP<Codes>>>
using BlockFor = std::conditional_t<Codes::IS_FLOAT, FloatBlock,
                                    IntegerBlock<Dot, LEVEL_BIAS<Codes> != 0, Codes::HAS_HALVES, Codes::HAS_OFFSETS>>;

}  // namespace ferrum::FERRUM_ISA
