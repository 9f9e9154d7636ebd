// The order of gemm's sums under batch invariance, which is the one that comes naturally to a single row.
//
// K is cut into panels, whose sums are added in turn. In a panel, each lane is a chain that takes one word of every
// vector, and the chains join as in `reduce_lanes`.
#pragma once

#include "gemm/product.h"

namespace ferrum::FERRUM_ISA {

constexpr Int VECTOR_PANEL_WORDS = 512, PANEL_STEPS = VECTOR_PANEL_WORDS / LANES;

// A kernel that holds several rows in a vector has only SPAN lanes for each, so it passes over a panel several times.
template <int SPAN>
struct Passes {
  static constexpr int COUNT = LANES / SPAN, LEVELS = __builtin_ctz(COUNT);

  // The span of a pass, and also the pass of a span. With the bits reversed, chains that join follow each other.
  static constexpr int reversed(int index) { return (0xF7B3D591E6A2C480 >> 4 * index & 15) >> (4 - LEVELS); }

  // Where a span of one of x's `steps` vectors goes, for the passes to read them in order.
  static FERRUM_INLINE Int place(Int steps, Int step, int span) {
    const Int first = step / PANEL_STEPS * PANEL_STEPS;
    return first * COUNT + reversed(span) * std::min(PANEL_STEPS, steps - first) + step - first;
  }

  // `run(pass, first word)` adds a pass's products to `totals`, which end as the sums of all passes.
  template <int M, int N, class Run>
  static FERRUM_INLINE void sum(F32 (&totals)[M][N], const Run& run) {
    F32 pending[LEVELS][M * N];
    const auto each = [&](const auto& body) FERRUM_LAMBDA {
      unrolled_for (int m = 0; m < M; ++m) {
        unrolled_for (int n = 0; n < N; ++n) body(totals[m][n], m * N + n);
      }
    };
    for (int pass = 0;; ++pass) {
      each([](F32& total, int) FERRUM_LAMBDA { total = F32{}; });
      run(pass, reversed(pass) * SPAN);
      int level = 0;
      for (; pass >> level & 1; ++level) each([&](F32& total, int at) FERRUM_LAMBDA { total += pending[level][at]; });
      if (level == LEVELS) return;
      each([&](F32& total, int at) FERRUM_LAMBDA { pending[level][at] = total; });
    }
  }
};

}  // namespace ferrum::FERRUM_ISA
