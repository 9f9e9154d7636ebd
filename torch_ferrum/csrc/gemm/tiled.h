// gemm for many rows, where the arithmetic takes most of the time.
//
// Only x is packed, once per call. A task multiplies a block of it, which stays in the second-level cache, by panels
// of a few weight rows, each while the next one is prefetched.
#pragma once

#include "gemm/few_rows.h"
#include "runtime/amx.h"

namespace ferrum::FERRUM_ISA {

// Outer tiles in vector registers. See `Matrices` for the other kind.
template <class Format, bool INVARIANT = false>
struct Vectors {
  static constexpr int COLUMNS = OUTER_COLUMNS, VECTORS = OUTER_VECTORS, PANEL_WORDS = VECTOR_PANEL_WORDS;
  struct Unit {};

  template <int COUNT, class Hook>
  static FERRUM_INLINE void add_tile(float* sums, Int stride, bool is_first, const float* rows, const float* columns,
                             Int column_stride, Int words, const Hook& each_line) {
    const auto add = [&](int column, int vector, F32 sum) FERRUM_LAMBDA {
      float* to = sums + column * stride + vector * LANES;
      store(to, !is_first ? load(to) + sum : INVARIANT ? sum + 0.f : sum);  // as few_rows.h turns -0 into 0
    };
    if constexpr (INVARIANT) {
      constexpr Int LINE = CACHE_LINE / sizeof(float), STEP = COUNT * LANES;
      F32 totals[COLUMNS][COUNT];
      Passes<1>::sum(totals, [&](int pass, int first) FERRUM_LAMBDA {
        for (Int word = pass * LINE; word < words; word += LANES * LINE) each_line(word);
        const float* x = rows + pass * ceil_div(words, LANES) * STEP;
        for (Int word = first; word < words; word += LANES, x += STEP) {
          add_outer_product<Format>(totals, x, columns + word, column_stride);
        }
      });
      finish_outer_tile(totals, add);
    } else {
      outer_tile<Format, COUNT, 0, 1>(rows, columns, words, each_line, add, column_stride);
    }
  }
};

template <class Format, class T, class Out = T, class Microkernel = Vectors<Format>>
struct TiledGemm {
  static constexpr int COLUMNS = Microkernel::COLUMNS, VECTORS = Microkernel::VECTORS, ROWS = VECTORS * LANES;
  static constexpr bool IN_PASSES = std::is_same_v<Microkernel, Vectors<Format, true>>;
  static constexpr bool IN_VECTORS = IN_PASSES || std::is_same_v<Microkernel, Vectors<Format>>;
  static constexpr Int PANEL_WORDS = Microkernel::PANEL_WORDS, PANEL_K = PANEL_WORDS * Format::PER_WORD;
  static constexpr Int PANEL_STRIDE = PANEL_WORDS + CACHE_LINE / sizeof(float);
  static constexpr Int MAX_ROWS = 288, MAX_COLUMNS = 128, MIN_COLUMNS = std::max(16, COLUMNS);
  static constexpr Int TRANSPOSED_ROWS = std::max(LANES, COLUMNS), TASKS_PER_THREAD = 12;

  const Prologue<T>& prologue;
  Tensor<const T> weight;
  const Epilogue<Out>& epilogue;
  Int block_rows, threads;

  const Int rows = epilogue.out.shape[0], columns = epilogue.out.shape[1], K = weight.shape[1];
  const Int words = padded_words<Format>(K), vectors = ceil_div(rows, LANES);
  const Int tiles = ceil_div(vectors, VECTORS);
  const Int row_blocks = ceil_div(tiles, std::clamp<Int>(block_rows, ROWS, MAX_ROWS) / ROWS);
  const Int block_n = widest_block(), column_blocks = ceil_div(columns, block_n);

  // Tiles share the vectors of rows evenly, since a tile of one vector cannot keep the multipliers busy.
  Int first_vector(Int tile) const { return tile * vectors / tiles; }

  // That still leaves each thread several tasks.
  Int widest_block() const {
    Int n = MAX_COLUMNS / epilogue.parts();
    while (n > MIN_COLUMNS && row_blocks * ceil_div(columns, n) < TASKS_PER_THREAD * threads) n /= 2;
    return n;
  }

  Int packed_bytes() const { return vectors * LANES * words * sizeof(float); }
  Tasks packs() const { return {vectors, LANES * K}; }
  Tasks blocks() const { return {row_blocks * column_blocks, block_n * K * vectors / row_blocks}; }

  void pack(void* packed, Int vector) const {
    const Int tile = ((vector + 1) * tiles - 1) / vectors, start = first_vector(tile);
    const Int height = std::min<Int>(LANES, rows - vector * LANES);
    NormedRow<T> values[LANES];
    for (Int row = 0; row < height; ++row) values[row] = prologue.row(vector * LANES + row);
    float* to = static_cast<float*>(packed) + (start * words + vector - start) * LANES;
    const Int stride = (first_vector(tile + 1) - start) * LANES;
    const auto place = [&](Int step, int lane) FERRUM_LAMBDA {
      return (IN_PASSES ? Passes<1>::place(words / LANES, step, lane) : step * LANES + lane) * stride;
    };
    const auto row_words = [&](int row, Int at, Int count) FERRUM_LAMBDA {
      constexpr Int AHEAD = 4;  // steps; the processor does not follow this many streams by itself
      prefetch(values[row].x + at, AHEAD * Format::STEP * sizeof(T));
      prefetch(to, place(at / Format::STEP + AHEAD, row) * sizeof(float));
      return words_of<Format>(values[row], at, count);
    };
    pack_rows<Format>(height, K, row_words, [&](Int step, int lane) FERRUM_LAMBDA { return to + place(step, lane); });
  }

  struct Panel {
    const float* words;
    Int stride;
  };

  // The rows of the next panel that one tile asks for.
  struct Upcoming {
    const T* weights;
    Int row_bytes, first, end;
  };

  // The weight itself if it already holds words, or else a copy, in which rows past the end repeat the last one.
  Panel panel_at(float* copy, Int first, Int start, Int size) const {
    const bool is_whole = first + COLUMNS <= weight.shape[0] && weight.strides[0] % Format::PER_WORD == 0 &&
                          size % (IN_VECTORS ? Format::PER_WORD : Format::STEP) == 0;
    if (sizeof(T) * Format::PER_WORD == sizeof(float) && weight.strides[1] == 1 && is_whole) {
      return {reinterpret_cast<const float*>(weight.at(first, start)), weight.strides[0] / Format::PER_WORD};
    }
    for (int at = 0; at < COLUMNS; ++at) {
      const T* from = weight.at(std::min(first + at, weight.shape[0] - 1), start);
      stage<Format>(copy + at * PANEL_STRIDE, from, weight.strides[1], size);
    }
    return {copy, PANEL_STRIDE};
  }

  // The same for a weight whose columns are contiguous. Each vector serves several panels, so their first copies all.
  FERRUM_NOINLINE Panel transposed_panel_at(float* copy, Int first, Int column, Int start, Int size) const {
    const Int step = weight.strides[1];
    for (Int row = 0; column % TRANSPOSED_ROWS == 0 && row < TRANSPOSED_ROWS; row += LANES) {
      const Int lowest = std::min(first + row, weight.shape[0] - 1), count = weight.shape[0] - lowest;
      const T* from = weight.at(lowest, start);
      for (Int at = 0; at < size; at += Format::STEP) {
        F32 block[LANES];
        for (int word = 0; word < LANES; ++word) {
          block[word] = Format::stack([&](int part) FERRUM_LAMBDA {
            const Int k = at + word * Format::PER_WORD + part;
            prefetch(from, (k + Format::STEP) * step * sizeof(T));
            return k < size ? load(from + k * step, count) : F32{};
          });
        }
        transpose(block);
        unrolled_for (int lane = 0; lane < LANES; ++lane) {
          store(copy + (row + lane) * PANEL_STRIDE + at / Format::PER_WORD, block[lane]);
        }
      }
    }
    return {copy + column % TRANSPOSED_ROWS * PANEL_STRIDE, PANEL_STRIDE};
  }

  void multiply(const void* packed, Int task) const {
    const Int block = task / column_blocks, first = task % column_blocks * block_n;
    multiply_block(static_cast<const float*>(packed), block * tiles / row_blocks, (block + 1) * tiles / row_blocks,
                   first, std::min(block_n, columns - first));
  }

  void multiply_block(const float* packed, Int first_tile, Int end_tile, Int first, Int n) const {
    const Int base = first_vector(first_tile), height = (first_vector(end_tile) - base) * LANES;
    [[maybe_unused]] const typename Microkernel::Unit unit{};
    const Int padded = round_up(n, MIN_COLUMNS), parts = epilogue.parts();
    Int starts[MAX_ROWS / ROWS + 1];
    for (Int tile = first_tile; tile <= end_tile; ++tile) starts[tile - first_tile] = first_vector(tile);

    alignas(CACHE_LINE) float sums[MAX_COLUMNS * MAX_ROWS];  // [part][column][row]
    alignas(CACHE_LINE) float staged[TRANSPOSED_ROWS * PANEL_STRIDE];
    if (K == 0 || n < padded) std::fill_n(sums, parts * padded * height, 0.f);
    const bool is_transposed = weight.strides[0] == 1 && weight.strides[1] != 1;
    const Int row_bytes = weight.strides[0] * sizeof(T);
    for (Int start = 0; start < K; start += PANEL_K) {
      const Int size = std::min(PANEL_K, K - start), panel_words = ceil_div(size, Format::PER_WORD);
      for (Int part = 0; part < parts; ++part) {
        for (Int column = 0; column < n; column += COLUMNS) {
          const Int lowest = part * columns + first + column;
          const Panel panel = is_transposed ? transposed_panel_at(staged, lowest, column, start, size)
                                            : panel_at(staged, lowest, start, size);
          if (start + size == K && part + 1 == parts) {  // each of the last panels fetches a share of the output
            const Int low = column * height / n, high = std::min(column + COLUMNS, n) * height / n;
            for (Int row = base * LANES + low; row < std::min(base * LANES + high, rows); ++row) {
              epilogue.prefetch_row(row, first, n);
            }
          }
          const T* next = column + COLUMNS < n ? weight.at(part * columns + first + column + COLUMNS, start)
                          : part + 1 < parts   ? weight.at(columns + first, start)
                          : start + size < K   ? weight.at(first, start + size)
                                               : weight.at(std::min(first + n, columns - 1));
          for (Int tile = 0, sharers = IN_VECTORS ? 1 : end_tile - first_tile; tile < end_tile - first_tile; ++tile) {
            const Int asked = tile < sharers && !is_transposed ? COLUMNS : 0;
            const Upcoming share{next, row_bytes, tile * asked / sharers, (tile + 1) * asked / sharers};
            float* to = sums + (part * padded + column) * height + (starts[tile] - base) * LANES;
            with_constant<VECTORS>(starts[tile + 1] - starts[tile], [&](auto count) FERRUM_LAMBDA {
              const float* x = packed + (starts[tile] * words + start / Format::PER_WORD * count) * LANES;
              add_tile<count>(to, height, start == 0, x, panel, panel_words, share);
            });
          }
        }
      }
    }

    for (Int row = 0; row < height; row += LANES) {
      alignas(F32) float block[LANES][MAX_COLUMNS];
      for (Int at = 0; at < parts * padded; at += LANES) {
        unpack_rows(block[0] + at, MAX_COLUMNS, sums + at * height + row, height);
      }
      const Int first_row = base * LANES + row;
      epilogue.finish(first_row, std::min<Int>(LANES, rows - first_row), first, n, block[0], MAX_COLUMNS, padded);
    }
  }

  template <int COUNT>
  FERRUM_NOINLINE static void add_tile(float* sums, Int stride, bool is_first, const float* x, Panel panel, Int words,
                              Upcoming next) {
    const auto prefetch_next = [&](Int word) FERRUM_LAMBDA {
      const auto ask = [&](Int row) FERRUM_LAMBDA {
        prefetch_later(next.weights, row * next.row_bytes + word * Format::PER_WORD * sizeof(T));
      };
      if constexpr (!IN_VECTORS) {
        for (Int row = next.first; row < next.end; ++row) ask(row);
      } else if (next.end) {
        unrolled_for (int row = 0; row < COLUMNS; ++row) ask(row);
      }
    };
    Microkernel::template add_tile<COUNT>(sums, stride, is_first, x, panel.words, panel.stride, words, prefetch_next);
  }
};

template <class T, class Out, class Body>
void with_tiled_gemm(Method method, const Prologue<T>& prologue, Tensor<const T> weight, const Epilogue<Out>& epilogue,
                     Int block_rows, Int threads, const Body& body) {
#if defined(FERRUM_AMX)
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (method == Method::amx) {
      return body(TiledGemm<Pairs, T, Out, Matrices>{prologue, weight, epilogue, block_rows, threads});
    }
  }
#endif
  if (method == Method::invariant) {
    if (epilogue.out.shape[0] <= MAX_FEW_ROWS && weight.strides[1] == 1) {
      return with_streamed_gemm<true>(prologue, weight, epilogue, threads, body);
    }
    return body(
        TiledGemm<FormatFor<T>, T, Out, Vectors<FormatFor<T>, true>>{prologue, weight, epilogue, block_rows, threads});
  }
  if (method == Method::tiles)
    return body(TiledGemm<FormatFor<T>, T, Out>{prologue, weight, epilogue, block_rows, threads});
  body(TiledGemm<Singles, T, Out>{prologue, weight, epilogue, block_rows, threads});
}

}  // namespace ferrum::FERRUM_ISA
