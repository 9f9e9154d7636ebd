// Products with a float weight.
#include "gemm.h"

template <typename Stored>
struct DenseWeights {
  using Element = Stored;

  template <typename T, int kColumns>
  static void stage(constant Product& s, threadgroup vec<T, 4>* tile, const device T* weight, int first_column, int k,
                    int index) {
    const bool transposed = s.weight_strides[0] == 1;  // neighbouring threads should read neighbouring elements
    UNROLLED for (int step = 0; step < kColumns * kQuadsInK; step += kTileThreads) {
      const int item = step + index, line = transposed ? item % kColumns : item / kQuadsInK;
      const int quad = transposed ? item / kColumns : item % kQuadsInK, at = k + 4 * quad;
      const device T* from =
          weight + weight_row(s, first_column, line) * s.weight_strides[0] + at * s.weight_strides[1];
      tile[line * kLineQuads + quad] = load_quad(from, s.K - at, s.weight_aligned, s.weight_strides[1]);
    }
  }
};

// For a few aligned rows of x. A simdgroup streams four rows of the weight: when gated, two gate and two up rows.
template <typename Out, typename T, int kRows>
kernel void multiply_vectors(constant Product& s, device Out* out, const device T* x, const device T* weight,
                             const device T* bias, const device T* residual, const device T* norm_weight,
                             const device int* routes, uint3 at [[thread_position_in_grid]],
                             uint lane [[thread_index_in_simdgroup]]) {
  const int outputs = s.gated ? 2 : 4, first_column = at.x / kLanes * outputs, first_row = at.y * kRows;
  const long expert = expert_of(s, routes, first_row), start = expert * s.expert_stride;
  if (expert < 0) return;
  if (s.has_bias) bias += bias_start(s, expert);
  const int x_row = first_row / s.slots_per_row;
  const device T* streams[4];
  UNROLLED for (int i = 0; i < 4; ++i) {
    const int row = i / outputs * s.columns + min(first_column + i % outputs, s.columns - 1);
    streams[i] = weight + start + row * s.weight_strides[0];
  }

  float4 sums[kRows] = {};
  float squares[kRows] = {};
  for (int k = 4 * lane; k < s.K; k += 4 * kLanes) {
    float4 weights[4];
    UNROLLED for (int i = 0; i < 4; ++i)
      weights[i] = float4(load_aligned(streams[i] + k));
    UNROLLED for (int row = 0; row < kRows; ++row) {
      const float4 values = load_activations(s, x, norm_weight, x_row + row, k, squares[row]);
      UNROLLED for (int i = 0; i < 4; ++i)
        sums[row][i] += dot(values, weights[i]);
    }
  }

  UNROLLED for (int row = 0; row < kRows; ++row) {
    const float4 totals = simd_sum(sums[row]) * norm_scale(s, simd_sum(squares[row]));
    if (int(lane) < outputs)
      finish(s, out, bias, residual, first_row + row, first_column + lane, totals[lane], totals[lane | 2]);
  }
}
