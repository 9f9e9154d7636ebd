// Cuts a product with a packed weight into tasks.
#pragma once

#include "gemm/gemm.h"
#include "quantized/layout.h"

namespace ferrum::FERRUM_ISA {

constexpr int STREAMS = 2, STREAM_TILES = 8, STREAM_COLUMNS = STREAM_TILES * TILE;
constexpr int PANEL_STRIPS = 2, PANEL = PANEL_STRIPS * LANES, TILE_ROWS = REGISTERS == 32 ? 6 : 3;
constexpr Int MAX_BLOCK_ROWS = 192, RUNS_PER_THREAD = 32, MAX_STREAMED_ROWS = 8;
constexpr Int PIECE_BLOCKS = 16;  // x is rounded up to this many blocks at a time

// The steps that depend on the codes are reached through pointers, so that they compile once, in multipliers.cpp.
struct Multipliers {
  using Stream = void (*)(float* sums, const void* first_row, Int rows, const PackedWeight&, const Int* first_rows);
  Int input_bytes;    // of a block of x
  Int streamed_rows;  // the most that `stream_rows` takes
  void (*round_blocks)(void* inputs, const float* values, Int blocks);
  Stream stream_row, stream_rows;
  void (*multiply_panel)(float* sums, const void* first_row, Int rows, const PackedWeight&, Int first, Int next);
};

Multipliers multipliers_for(const Format& format);

template <class T, class Out = T>
struct QuantizedGemm {
  const Prologue<T>& prologue;
  const PackedWeight& weight;
  const Epilogue<Out>& epilogue;
  Multipliers multipliers;
  Int block_rows, threads;

  const Int rows = epilogue.out.shape[0], columns = epilogue.out.shape[1], parts = epilogue.parts();
  const Int K = weight.blocks * BLOCK;
  const Int row_bytes = weight.blocks * multipliers.input_bytes;
  const bool streams = rows <= multipliers.streamed_rows;
  // For a few rows. Memory is fastest when read as a few long runs, so the weight is cut into far-apart bands.
  const Int tiles = ceil_div(columns, TILE), bands = STREAMS / parts, band_tiles = ceil_div(tiles, bands);
  const Int runs = std::min(band_tiles, round_up(ceil_div(band_tiles, STREAM_TILES), RUNS_PER_THREAD* threads));
  // For more.
  const Int panels = ceil_div(columns, PANEL);
  const Int height = round_up(ceil_div(rows, ceil_div(rows, std::min(block_rows, MAX_BLOCK_ROWS))), TILE_ROWS);

  Int packed_bytes() const { return rows * row_bytes; }
  Tasks packs() const { return {rows, 4 * K}; }

  Tasks blocks() const {
    if (streams) return {runs, band_tiles / runs * STREAMS * TILE * K * rows / 4};
    return {ceil_div(rows, height) * panels, height * parts * K * 2};
  }

  void pack(char* packed, Int row) const {
    const NormedRow<T> values = prologue.row(row);
    constexpr Int PIECE = PIECE_BLOCKS * BLOCK;
    alignas(F32) float normed[PIECE];
    each_vector<PIECE>(K, [&](Int start, Int count) {
      for (Int at = 0; at < count; at += LANES) store(normed + at, values(start + at, LANES));
      multipliers.round_blocks(packed + row * row_bytes + start / BLOCK * multipliers.input_bytes, normed,
                               count / BLOCK);
    });
  }

  void multiply(const char* packed, Int task) const { streams ? stream(packed, task) : multiply_panel(packed, task); }

  void stream(const char* x, Int task) const {
    const Int begin = task * band_tiles / runs, end = (task + 1) * band_tiles / runs;
    const auto stream_tiles = rows == 1 ? multipliers.stream_row : multipliers.stream_rows;
    alignas(F32) float sums[MAX_STREAMED_ROWS * STREAMS * STREAM_COLUMNS];  // [row][part][band][column]
    for (Int tile = begin; tile < end; ++tile) {
      Int first_rows[STREAMS];
      for (int at = 0; at < STREAMS; ++at) {
        first_rows[at] = at / bands * columns + std::min(at % bands * band_tiles + tile, tiles - 1) * TILE;
      }
      stream_tiles(sums + (tile - begin) * TILE, x, rows, weight, first_rows);
    }
    for (Int band = 0; band < bands; ++band) {
      const Int first = (band * band_tiles + begin) * TILE, n = std::min((end - begin) * TILE, columns - first);
      if (n > 0)
        epilogue.finish(0, rows, first, n, sums + band * STREAM_COLUMNS, STREAMS * STREAM_COLUMNS,
                        bands * STREAM_COLUMNS);
    }
  }

  void multiply_panel(const char* x, Int task) const {
    const Int row = task / panels * height, count = std::min(height, rows - row), column = task % panels * PANEL;
    alignas(F32) float sums[2 * MAX_BLOCK_ROWS * PANEL];  // [part][row][column]
    for (Int part = 0; part < parts; ++part) {
      const Int first = part * columns + column, next = part + 1 < parts ? first + columns : column + PANEL;
      multipliers.multiply_panel(sums + part * count * PANEL, x + row * row_bytes, count, weight, first, next);
    }
    epilogue.finish(row, count, column, std::min<Int>(PANEL, columns - column), sums, PANEL, count * PANEL);
  }
};

}  // namespace ferrum::FERRUM_ISA
