// gemm for few rows, where reading the weight takes most of the time: it is read once, as it lies.
#pragma once

#include "gemm.h"

namespace ferrum::FERRUM_ISA {

// The rows that one task handles. More rows mean more trips through the weight.
constexpr Int FEW_ROWS = 32;

// For a weight with contiguous rows.
template <class Format, class T>
void gemm_dots(const Prologue<T>& prologue, Tensor<const T> weight, const Epilogue<T>& epilogue, Workspace& workspace) {
  constexpr Int COLUMNS = 16;
  const Int rows = epilogue.out.shape[0], columns = epilogue.out.shape[1], depth = weight.shape[1];
  const Int stride = padded_words<Format>(depth) | LANES;  // odd in vectors, to spread the rows over the cache's sets
  float* x = workspace.take<float>(rows * stride);
  if (workspace.measuring) return;
  prologue.template write_rows<Format>(x, stride);

  const Int blocks = ceil_div(columns, COLUMNS), ahead = DOT_COLUMNS * weight.strides[0] * sizeof(T);
  parallel(ceil_div(rows, FEW_ROWS) * blocks, COLUMNS * depth, [&](Int task) {
    const Int first_row = task / blocks * FEW_ROWS, height = std::min(FEW_ROWS, rows - first_row);
    const Int first = task % blocks * COLUMNS, width = std::min(COLUMNS, columns - first);
    alignas(F32) float sums[FEW_ROWS][2][COLUMNS];
    for (int part = 0; part < epilogue.parts(); ++part) {
      for (Int column = 0; column < width; column += DOT_COLUMNS) {
        const T* weights[DOT_COLUMNS];
        for (int at = 0; at < DOT_COLUMNS; ++at) weights[at] = weight.at(part * columns + first + std::min(column + at, width - 1));
        each_even_run<DOT_ROWS>(height, [&](Int row, auto count) FERRUM_LAMBDA {
          dot_tile<Format, count>(&sums[row][part][column], 2 * COLUMNS, x + (first_row + row) * stride, stride, weights, depth, [&](Int at) FERRUM_LAMBDA {
            FERRUM_UNROLL for (const T* row : weights) prefetch(row + at, ahead);
          });
        });
      }
    }
    epilogue.finish(first_row, height, first, width, sums[0][0], 2 * COLUMNS, COLUMNS);
  });
}

// For a transposed weight, whose columns are contiguous: each output row is a weighted sum of them.
template <class T>
void gemm_transposed(const Prologue<T>& prologue, Tensor<const T> weight, const Epilogue<T>& epilogue, Workspace& workspace) {
  constexpr Int MAX_COLUMNS = 512, TERMS = 8;
  const Int rows = epilogue.out.shape[0], columns = epilogue.out.shape[1], depth = weight.shape[1];
  const Int stride = round_up(padded_words<Singles>(depth), TERMS);
  float* x = workspace.take<float>(rows * stride);
  if (workspace.measuring) return;
  prologue.template write_rows<Singles>(x, stride);

  const Int block = std::min(MAX_COLUMNS, round_up(ceil_div(columns, thread_count()), 32)), blocks = ceil_div(columns, block);
  parallel(ceil_div(rows, FEW_ROWS) * blocks, block * depth, [&](Int task) {
    const Int first_row = task / blocks * FEW_ROWS, height = std::min(FEW_ROWS, rows - first_row);
    const Int first = task % blocks * block, width = std::min(block, columns - first), step = weight.strides[1];
    alignas(F32) float sums[FEW_ROWS * 2 * MAX_COLUMNS];
    const Int padded = block + LANES * (block < MAX_COLUMNS), row_stride = epilogue.parts() * padded;
    std::fill_n(sums, height * row_stride, 0.f);
    for (int part = 0; part < epilogue.parts(); ++part) {
      each_vector<TERMS>(depth, [&](Int k, Int terms) FERRUM_LAMBDA {
        const T* from = weight.at(part * columns + first, k);
        for (Int at = 0; at < width; at += LANES) {
          F32 values[TERMS];
          FERRUM_UNROLL for (int term = 0; term < TERMS; ++term) {
            prefetch(from + at, (term + TERMS) * step * sizeof(T));
            values[term] = term < terms ? load(from + term * step + at, width - at) : F32{};
          }
          for (Int row = 0; row < height; ++row) {
            const float* factors = x + (first_row + row) * stride + k;
            F32 total{};
            FERRUM_UNROLL for (int term = 0; term < TERMS; ++term) {
              if (term < terms) total += factors[term] * values[term];
            }
            float* to = sums + row * row_stride + part * padded + at;
            store(to, load(to) + total);
          }
        }
      });
    }
    epilogue.finish(first_row, height, first, width, sums, row_stride, padded);
  });
}

}  // namespace ferrum::FERRUM_ISA
