// What all matrix products share: their settings, the steps fused after them, and the kernel for many rows.
#include "activation.h"
#include "tiles.h"

struct Product {
  long out_stride, x_stride, residual_stride, weight_strides[2];
  int rows, depth;
  int columns;  // of the output; when gated, the weight has twice as many rows
  int activation;
  float eps;
  bool gated, has_bias, has_residual, has_norm, x_aligned, weight_aligned;
};

// `up` counts only when gated.
template <typename T>
inline void finish(constant Product& s, device T* out, const device T* bias, const device T* residual, int row,
                   int column, float value, float up) {
  if (row >= s.rows || column >= s.columns) return;
  if (s.has_bias) value += float(bias[column]);
  value = activate(s.activation, value);
  if (s.gated) value *= s.has_bias ? up + float(bias[s.columns + column]) : up;
  if (s.has_residual) value += float(residual[row * s.residual_stride + column]);
  out[row * s.out_stride + column] = T(value);
}

// Four elements of x times the norm's weight. The norm's scale is applied to the finished sums.
template <typename T>
inline float4 load_activations(constant Product& s, const device T* x, const device T* norm_weight, int row, int k,
                               thread float& squares) {
  const float4 values = float4(load_aligned(x + min(row, s.rows - 1) * s.x_stride + k));
  if (!s.has_norm) return values;
  squares += dot(values, values);
  return values * float4(load_aligned(norm_weight + k));
}

inline float norm_scale(constant Product& s, float squares) {
  return s.has_norm ? rsqrt(squares / float(s.depth) + s.eps) : 1.0f;
}

// The weight's row for a line of a tile. When gated, 8 gate rows and their 8 up rows take turns, so that one lane gets
// both factors. Past the edge the last row repeats.
inline int weight_row(constant Product& s, int first_column, int line) {
  if (!s.gated) return min(first_column + line, s.columns - 1);
  return line / 8 % 2 * s.columns + min(first_column + line / 16 * 8 + line % 8, s.columns - 1);
}

// `Weights::stage` fills the lines of a tile from a weight stored as `Weights::Element`.
template <typename T, typename Weights, int kRows, int kColumns>
kernel void multiply_tiles(constant Product& s, device T* out, const device T* x,
                           const device typename Weights::Element* weight, const device T* bias,
                           const device T* residual, uint3 group [[threadgroup_position_in_grid]],
                           uint index [[thread_index_in_threadgroup]]) {
  threadgroup vec<T, 4> left[kRows * kLineQuads];
  threadgroup vec<T, 4> right[kColumns * kLineQuads];
  const int first_row = group.y * kRows, first_column = group.x * (s.gated ? kColumns / 2 : kColumns);
  TileSums<kRows, kColumns> sums;
  clear_sums(sums);
  for (int k = 0; k < s.depth; k += kTileDepth) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    stage_rows<kRows>(left, x + k, first_row, s.rows, s.x_stride, s.depth - k, s.x_aligned, index);
    Weights::template stage<T, kColumns>(s, right, weight, first_column, k, index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    add_products(sums, left, right, index);
  }

  const int2 corner = tile_corner<kRows, kColumns>(index);
  const int row = first_row + corner.y + fragment_row(index % kLanes);
  const int column = first_column + (s.gated ? corner.x / 2 : corner.x) + fragment_column(index % kLanes);
  UNROLLED for (int m = 0; m < kRows / 16; ++m) {
    UNROLLED for (int n = 0; n < kColumns / 16; ++n) {
      if (s.gated && n % 2 == 1) continue;
      UNROLLED for (int i = 0; i < 2; ++i) {
        const float value = sums.parts[m][n].thread_elements()[i], up = sums.parts[m][n | 1].thread_elements()[i];
        finish(s, out, bias, residual, row + 8 * m, column + (s.gated ? 4 : 8) * n + i, value, up);
      }
    }
  }
}
