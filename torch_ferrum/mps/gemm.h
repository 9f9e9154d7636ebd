// What all matrix products share: their settings, the steps fused after them, and the kernel for many rows.
#include "activation.h"
#include "tiles.h"

// With experts, the weight is a stack of matrices. A row of the output is then a slot of a token, and a buffer of
// `routes` tells which matrix it meets.
struct Product {
  long out_stride, x_stride, residual_stride, weight_strides[2], expert_stride;
  int rows, K;
  int columns;                 // of the output; when gated, the weight has twice as many rows
  int experts, slots_per_row;  // 0 and 1 for a single weight
  int activation;
  Clamp clamping;
  float eps;
  bool gated, has_bias, has_residual, has_norm, float_norm, x_aligned, weight_aligned, wide_ids;
};

// The expert of a row of the output, or -1 if there is none. The routes are each slot's expert.
inline long expert_of(constant Product& s, const device int* routes, int row) {
  if (s.experts == 0) return 0;
  const long id = load_index(routes, row, s.wide_ids);
  return id >= 0 && id < s.experts ? id : -1;
}

// The rows of the output in a tile. With experts, `first` and `end` are places in the routes from `sort_slots`.
struct TileRows {
  int expert, first, end;
};

inline TileRows find_rows(constant Product& s, const device int* routes, int tile, int height) {
  if (s.experts == 0) return {0, tile * height, s.rows};
  return {routes[3 * tile], routes[3 * tile + 1], routes[3 * tile + 2]};
}

// Past the end the last row repeats.
inline int row_of_line(constant Product& s, const device int* routes, TileRows rows, int line) {
  const int place = min(rows.first + line, rows.end - 1);
  return s.experts == 0 ? place : routes[place];
}

inline long bias_start(constant Product& s, long expert) { return expert * s.columns * (s.gated ? 2 : 1); }

// `up` counts only when gated.
template <typename Out, typename T>
inline void finish(constant Product& s, device Out* out, const device T* bias, const device T* residual, int row,
                   int column, float value, float up) {
  if (row >= s.rows || column >= s.columns) return;
  if (s.has_bias) value += float(bias[column]);
  if (s.has_bias && s.gated) up += float(bias[s.columns + column]);
  value = s.gated ? apply_gate(s.activation, s.clamping, value, up) : activate(s.activation, value);
  if (s.has_residual) value += float(residual[row * s.residual_stride + column]);
  out[row * s.out_stride + column] = Out(value);
}

// Four elements of x times the norm's weight. The norm's scale is applied to the finished sums.
template <typename T>
inline float4 load_activations(constant Product& s, const device T* x, const device T* norm_weight, int row, int k,
                               thread float& squares) {
  const float4 values = float4(load_aligned(x + min(row, s.rows - 1) * s.x_stride + k));
  if (!s.has_norm) return values;
  squares += dot(values, values);
  return values * load_gains(norm_weight, s.float_norm, k, 4, true);
}

inline float norm_scale(constant Product& s, float squares) {
  return s.has_norm ? rsqrt(squares / float(s.K) + s.eps) : 1.0f;
}

// The weight's row for a line of a tile. When gated, 8 gate rows and their 8 up rows take turns, so that one lane gets
// both factors. Past the edge the last row repeats.
inline int weight_row(constant Product& s, int first_column, int line) {
  if (!s.gated) return min(first_column + line, s.columns - 1);
  return line / 8 % 2 * s.columns + min(first_column + line / 16 * 8 + line % 8, s.columns - 1);
}

// `Weights::stage` fills the lines of a tile from a weight stored as `Weights::Element`.
template <typename Out, typename T, typename Weights, int kRows, int kColumns>
kernel void multiply_tiles(constant Product& s, device Out* out, const device T* x,
                           const device typename Weights::Element* weight, const device T* bias,
                           const device T* residual, const device int* routes,
                           uint3 group [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup vec<T, 4> left[kRows * kLineQuads];
  threadgroup vec<T, 4> right[kColumns * kLineQuads];
  const int first_column = group.x * (s.gated ? kColumns / 2 : kColumns);
  const TileRows rows = find_rows(s, routes, group.y, kRows);
  if (rows.first >= rows.end) return;
  weight += rows.expert * s.expert_stride;
  if (s.has_bias) bias += bias_start(s, rows.expert);
  long x_starts[kRows / kStepLines];
  UNROLLED for (int step = 0; step < kRows / kStepLines; ++step)
    x_starts[step] = row_of_line(s, routes, rows, staged_line(step, index)) / s.slots_per_row * s.x_stride;

  TileSums<kRows, kColumns> sums;
  clear_sums(sums);
  for (int k = 0; k < s.K; k += kTileK) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    stage_rows<kRows>(left, x + k, x_starts, s.K - k, s.x_aligned, index);
    Weights::template stage<T, kColumns>(s, right, weight, first_column, k, index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    add_products(sums, left, right, index);
  }

  const int2 corner = tile_corner<kRows, kColumns>(index);
  const int column = first_column + (s.gated ? corner.x / 2 : corner.x) + fragment_column(index % kLanes);
  UNROLLED for (int m = 0; m < kRows / 16; ++m) {
    const int line = corner.y + fragment_row(index % kLanes) + 8 * m;
    if (rows.first + line >= rows.end) continue;
    const int row = row_of_line(s, routes, rows, line);
    UNROLLED for (int n = 0; n < kColumns / 16; ++n) {
      if (s.gated && n % 2 == 1) continue;
      UNROLLED for (int i = 0; i < 2; ++i) {
        const float value = sums.parts[m][n].thread_elements()[i], up = sums.parts[m][n | 1].thread_elements()[i];
        finish(s, out, bias, residual, row, column + (s.gated ? 4 : 8) * n + i, value, up);
      }
    }
  }
}
