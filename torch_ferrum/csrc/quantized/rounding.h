// Rounds blocks of x to bytes, laid out as the words that dot.h multiplies.
#pragma once

#include "quantized/gemm.h"

namespace ferrum::FERRUM_ISA {

// 256 steps from a block's least value to its greatest. Around an outlier, they are up to twice as fine as steps that
// are symmetric about zero.
struct Steps {
  float low, size, inverse;

  static FERRUM_INLINE Steps spanning(const float* block) {
    F32 low = load(block), high = low;
    unrolled_for (int at = LANES; at < BLOCK; at += LANES) {
      low = min(low, load(block + at)), high = max(high, load(block + at));
    }
    const float least = reduce_lanes(low, smaller)[0], size = max(high) * (1.f / 255) - least * (1.f / 255);
    return {least, size, size > 0x1p-126f ? 1 / size : 0};
  }
};

// A block of x as `origin + scale * step`, with steps from -128 to 127. An infinity or NaN makes the scale NaN.
template <int WORDS, bool HALVES>
struct RoundedBlock {
  std::uint32_t steps[WORDS];
  float scale, origin;
  float sums[1 + HALVES];           // of the rounded values
  std::int32_t starts[1 + HALVES];  // of the dot products, to cancel the bias of the levels

  // Each pass is a long chain of dependent instructions. Apart, several blocks' chains overlap.
  template <int BIAS>
  static void take(void* blocks, const float* values, Int count) {
    Steps spans[PIECE_BLOCKS];
    for (Int at = 0; at < count; ++at) spans[at] = Steps::spanning(values + at * BLOCK);
    for (Int at = 0; at < count; ++at)
      static_cast<RoundedBlock*>(blocks)[at].round(values + at * BLOCK, spans[at], BIAS);
  }

 private:
  FERRUM_INLINE void round(const float* values, const Steps& span, int bias) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it rounds, and leaves the integer in the low bits
    F32 poison{}, totals[2] = {};
    std::uint16_t shorts[BLOCK];
    unrolled_for (int at = 0; at < BLOCK; at += LANES) {
      const F32 value = load(values + at);
      const F32 shifted = min((value - span.low) * span.inverse, in_register(splat(255))) + (ROUNDER - 128);
      write(shorts + at, __builtin_convertvector(U32(shifted), U16));
      totals[HALVES && at >= BLOCK / 2] += shifted - ROUNDER, poison += value * 0.f;
    }
    unrolled_for (int half = 0; half < 2; ++half) arrange(steps + half * WORDS / 2, shorts + half * BLOCK / 2);
    const F32x4 reduced = FERRUM_ISA::sums(totals[0], totals[1], poison, poison);
    scale = span.size + reduced[2], origin = span.low + 128 * span.size;
    unrolled_for (int half = 0; half <= HALVES; ++half) {
      sums[half] = BLOCK / (1 + HALVES) * origin + span.size * reduced[half];
      starts[half] = -bias * int(std::max(reduced[half], -128.f * BLOCK));  // a NaN may have hidden the least value
    }
  }

  // Puts half a block in the order of `quad_column`.
  static FERRUM_INLINE void arrange(std::uint32_t* words, const std::uint16_t* shorts) {
    using Eight = std::uint16_t __attribute__((vector_size(16)));
    const Eight left = read<Eight>(shorts), right = read<Eight>(shorts + 8);
    const Eight a = __builtin_shufflevector(left, right, 0, 8, 1, 9, 2, 10, 3, 11);
    const Eight b = __builtin_shufflevector(left, right, 4, 12, 5, 13, 6, 14, 7, 15);
    if constexpr (WORDS == QUADS) {
      const Eight even = __builtin_shufflevector(a, b, 0, 1, 4, 5, 8, 9, 12, 13);
      const Eight odd = __builtin_shufflevector(a, b, 2, 3, 6, 7, 10, 11, 14, 15);
      write(words, (even & 0xFF) | odd << 8);
    } else {
      write(words, a), write(words + 4, b);
    }
  }
};

}  // namespace ferrum::FERRUM_ISA
