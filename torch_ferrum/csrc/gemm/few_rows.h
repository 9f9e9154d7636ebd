// gemm for few rows, where reading the weight takes most of the time: it is read once, as it lies.
#pragma once

#include "gemm/gemm.h"
#include "gemm/passes.h"

namespace ferrum::FERRUM_ISA {

constexpr Int MAX_FEW_ROWS = 32;  // as in __init__.py

// Adds the lanes that are DISTANCE apart. The lower of each two gets the sum from `x`, and the higher that from `y`.
template <int DISTANCE>
FERRUM_INLINE F32 add_partners(F32 x, F32 y) {
  return shuffle(x, y, [](int lane) { return lane + (lane & DISTANCE ? LANES : 0); }) +
         shuffle(x, y, [](int lane) { return (lane ^ DISTANCE) + (lane & DISTANCE ? LANES : 0); });
}

// Each vector's sum in a quarter of the lanes, with the very bits of `reduce_lanes`.
FERRUM_INLINE F32 quarter_sums(F32 a, F32 b, F32 c, F32 d) {
  return reduce_lanes<1, LANES / 8>(
      add_partners<LANES / 4>(add_partners<LANES / 2>(a, c), add_partners<LANES / 2>(b, d)), plus);
}

// For a weight with contiguous rows. Memory is fastest when read as a few long runs, so the weight is cut into STREAMS
// far-apart bands, and a tile takes one row from each.
//
// A vector of x holds SPAN words from each of LANES / SPAN rows, and meets SPAN words of a weight row, repeated. With
// a short span, one trip along the weight serves many rows, so the memory never waits for the arithmetic to catch up.
template <class Format, int SPAN, int STREAMS, bool INVARIANT, class T, class Out>
struct StreamedGemm {
  static constexpr bool IN_PASSES = INVARIANT && SPAN < LANES;
  static constexpr int VECTOR_ROWS = LANES / SPAN, MAX_VECTORS = STREAMS == 2 ? 1 : (REGISTERS - 1) / (STREAMS + 1);
  static constexpr Int TASK_COLUMNS = 16, ROW_STRIDE = STREAMS * TASK_COLUMNS;
  static constexpr Int TASKS_PER_THREAD = 4, LARGE_TASK = 4 * TASK_ELEMENTS, BYTES_IN_FLIGHT = 6144;

  const Prologue<T>& prologue;
  Tensor<const T> weight;
  const Epilogue<Out>& epilogue;
  Int threads;

  const Int rows = epilogue.out.shape[0], columns = epilogue.out.shape[1], K = weight.shape[1];
  const Int vectors = ceil_div(rows, VECTOR_ROWS), steps = ceil_div(K, Format::STEP);
  const Int bands = STREAMS / epilogue.parts(), band_n = ceil_div(columns, bands);
  // Equal shares for the threads, each of several tasks if the weight is large, so that fast cores can take more.
  const Int several = std::min(TASKS_PER_THREAD * threads, (columns * K) / LARGE_TASK);
  const Int tasks = std::min(band_n, round_up(std::max(ceil_div(band_n, TASK_COLUMNS), several), threads));

  Int packed_bytes() const { return vectors * VECTOR_ROWS * padded_words<Format>(K) * sizeof(float); }
  Tasks packs() const { return {vectors, VECTOR_ROWS * K * 3}; }
  Tasks blocks() const { return {tasks, band_n / tasks * STREAMS * K}; }

  void pack(void* memory, Int vector) const {
    float* packed = static_cast<float*>(memory);  // [span][row][SPAN]
    const Int height = std::min<Int>(VECTOR_ROWS, rows - vector * VECTOR_ROWS);
    NormedRow<T> values[VECTOR_ROWS];
    for (Int row = 0; row < height; ++row) values[row] = prologue.row(vector * VECTOR_ROWS + row);
    const auto words = [&](int row, Int at, Int count)
                           FERRUM_LAMBDA { return words_of<Format>(values[row], at, count); };
    pack_rows<Format, SPAN>(height, K, words, [&](Int step, int span) FERRUM_LAMBDA {
      const Int place = IN_PASSES ? Passes<SPAN>::place(steps, step, span) : step * VECTOR_ROWS + span;
      return packed + (place * vectors + vector) * LANES;
    });
  }

  // Computes a run of columns in every band.
  void multiply(const void* memory, Int task) const {
    const float* packed = static_cast<const float*>(memory);
    const Int begin = task * band_n / tasks, end = (task + 1) * band_n / tasks;
    alignas(F32) float sums[MAX_FEW_ROWS * ROW_STRIDE];  // [row][part][band][column]
    Int part_starts[STREAMS], band_starts[STREAMS];
    for (int at = 0; at < STREAMS; ++at) {
      part_starts[at] = at / bands * columns;
      band_starts[at] = at % bands * band_n;
    }
    for (Int band = 0; band < bands; ++band) {
      epilogue.prefetch_block(rows, std::min(band_starts[band] + begin, columns - 1), end - begin);
    }
    for (Int column = begin; column < end; ++column) {
      const T* streams[STREAMS];
      for (int at = 0; at < STREAMS; ++at) {
        streams[at] = weight.at(part_starts[at] + std::min(band_starts[at] + column, columns - 1));
      }
      each_even_run<MAX_VECTORS>(vectors, [&](Int vector, auto count) FERRUM_LAMBDA {
        tile<count>(sums + vector * VECTOR_ROWS * ROW_STRIDE + column - begin, packed + vector * LANES, streams);
      });
    }
    for (Int band = 0; band < bands; ++band) {
      const Int first = band_starts[band] + begin, n = std::min(end - begin, columns - first);
      if (n > 0) {
        epilogue.finish(0, rows, first, n, sums + band * TASK_COLUMNS, ROW_STRIDE, bands * TASK_COLUMNS);
      }
    }
  }

  // SPAN words, repeated to fill a vector.
  static FERRUM_INLINE F32 repeated(const T* from) {
    if constexpr (SPAN == LANES) {
      return Format::words(from, Format::STEP);
    } else {
      using Bits = std::conditional_t<SPAN * Format::PER_WORD * sizeof(T) == 8, std::uint64_t, std::uint32_t>;
      typedef Bits Copies __attribute__((vector_size(Format::STEP * sizeof(T))));
      const Copies copies = Copies{} + read<Bits>(from);
      return Format::words(reinterpret_cast<const T*>(&copies), Format::STEP);
    }
  }

  // Adds one span of each stream, from its element `at` on, and moves x to the next.
  template <int VECTORS>
  FERRUM_INLINE void add_span(F32 (&totals)[STREAMS][VECTORS], const float*& x, const T* const* streams, Int at) const {
    F32 words[VECTORS];
    unrolled_for (int vector = 0; vector < VECTORS; ++vector) words[vector] = in_register(load(x + vector * LANES));
    unrolled_for (int stream = 0; stream < STREAMS; ++stream) {
      const F32 factor = in_register(repeated(streams[stream] + at));
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        totals[stream][vector] = Format::add_products(totals[stream][vector], words[vector], factor);
      }
    }
    x += vectors * LANES;
  }

  // Sums the elements from `begin` to `end`. A last, partial vector of each stream is read from `tails`.
  template <int VECTORS>
  FERRUM_INLINE void sum_panel(F32 (&totals)[STREAMS][VECTORS], const float*& x, const T* const* streams,
                        const T* const* tails, Int begin, Int end) const {
    const Int whole = end / Format::STEP * Format::STEP;
    if constexpr (IN_PASSES) {
      static_assert(Passes<SPAN>::COUNT == STREAMS, "each pass fetches the next panel of one stream");
      Passes<SPAN>::sum(totals, [&](int pass, int word) FERRUM_LAMBDA {
        for (Int start = begin; start < whole; start += Format::STEP) {
          prefetch(streams[pass] + start, PANEL_STEPS * Format::STEP * sizeof(T));
          add_span(totals, x, streams, start + word * Format::PER_WORD);
        }
        if (whole < end) add_span(totals, x, tails, word * Format::PER_WORD);
      });
    } else {
      constexpr Int AHEAD = BYTES_IN_FLIGHT / STREAMS;
      const auto add_vector = [&](const T* const* from, Int start) FERRUM_LAMBDA {
        unrolled_for (int stream = 0; stream < STREAMS; ++stream) prefetch(from[stream] + start, AHEAD);
        unrolled_for (int at = 0; at < Format::STEP; at += SPAN * Format::PER_WORD)
          add_span(totals, x, from, start + at);
      };
      for (Int start = begin; start < whole; start += Format::STEP) add_vector(streams, start);
      if (whole < end) add_vector(tails, 0);
    }
  }

  template <int VECTORS>
  FERRUM_NOINLINE void tile(float* sums, const float* x, const T* const* streams) const {
    T padded[STREAMS][Format::STEP];
    const T* tails[STREAMS];
    for (Int at = 0, rest = K % Format::STEP; rest && at < STREAMS; ++at) {
      std::fill(std::copy_n(streams[at] + K - rest, rest, padded[at]), padded[at] + Format::STEP, T{});
      tails[at] = padded[at];
    }
    constexpr bool IN_QUARTERS = SPAN == LANES && STREAMS == 4;
    constexpr int PARTS = IN_QUARTERS ? 1 : STREAMS;
    F32 reduced[PARTS][VECTORS];
    Int begin = 0;
    do {
      const Int end = INVARIANT ? std::min(begin + PANEL_STEPS * Format::STEP, K) : K;
      F32 totals[STREAMS][VECTORS] = {};
      sum_panel(totals, x, streams, tails, begin, end);
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        unrolled_for (int part = 0; part < PARTS; ++part) {
          F32 sum = reduce_lanes<1, SPAN / 2>(totals[part][vector], plus);
          if constexpr (IN_QUARTERS)
            sum = quarter_sums(totals[0][vector], totals[1][vector], totals[2][vector], totals[3][vector]);
          reduced[part][vector] = INVARIANT ? (begin ? reduced[part][vector] : F32{}) + sum : sum;
        }
      }
      begin = end;
    } while (INVARIANT && begin < K);

    for (int row = 0; row < VECTORS * VECTOR_ROWS; ++row) {
      unrolled_for (int at = 0; at < STREAMS; ++at) {
        const F32& vector = reduced[at % PARTS][row / VECTOR_ROWS];
        sums[row * ROW_STRIDE + at * TASK_COLUMNS] = vector[IN_QUARTERS ? at * LANES / 4 : row % VECTOR_ROWS * SPAN];
      }
    }
  }
};

// Calls `body` with the product that suits the number of rows.
template <bool INVARIANT = false, class T, class Out, class Body>
void with_streamed_gemm(const Prologue<T>& prologue, Tensor<const T> weight, const Epilogue<Out>& epilogue, Int threads,
                        const Body& body) {
  using WholeVectors = StreamedGemm<FormatFor<T>, LANES, 4, INVARIANT, T, Out>;
  if constexpr (LANES >= 16) {  // two runs read fastest, but two chains of narrower vectors would not keep up
    if (epilogue.out.shape[0] == 1) {
      return body(StreamedGemm<FormatFor<T>, LANES, 2, INVARIANT, T, Out>{prologue, weight, epilogue, threads});
    }
  }
  // A short span widens the weight once for every two words, which only wide vectors repay.
  if constexpr (LANES >= 16 || (LANES >= 8 && std::is_same_v<T, float>)) {
    if (epilogue.out.shape[0] > WholeVectors::MAX_VECTORS) {
      return body(StreamedGemm<FormatFor<T>, 2, REGISTERS / 4, INVARIANT, T, Out>{prologue, weight, epilogue, threads});
    }
  }
  body(WholeVectors{prologue, weight, epilogue, threads});
}

// For a transposed weight, whose columns are contiguous: each output row is a weighted sum of them.
template <class T>
void gemm_transposed(const Prologue<T>& prologue, Tensor<const T> weight, const Epilogue<T>& epilogue,
                     Workspace& workspace) {
  constexpr Int MAX_SUMS = 8192, TERMS = 8, BLOCK_STEP = 32;
  const Int rows = epilogue.out.shape[0], columns = epilogue.out.shape[1], K = weight.shape[1];
  const Int stride = padded_words<Singles>(K), step = weight.strides[1], parts = epilogue.parts();
  float* x = workspace.take<float>(rows * stride);
  if (workspace.measuring) return;
  parallel(rows, K, [&](Int row) {
    const NormedRow<T> values = prologue.row(row);
    for (Int at = 0; at < K; at += LANES) store(x + row * stride + at, values(at, K - at));
  });

  // The widest blocks that fit give the longest runs in memory.
  const Int blocks =
      round_up(ceil_div(columns, (MAX_SUMS / (rows * parts) - LANES) / BLOCK_STEP * BLOCK_STEP), thread_count());
  const Int block = round_up(ceil_div(columns, blocks), BLOCK_STEP), padded = block + LANES;
  parallel(ceil_div(columns, block), block * K, [&](Int task) {
    const Int first = task * block, n = std::min(block, columns - first);
    alignas(F32) float sums[MAX_SUMS];  // [row][part][column]
    std::fill_n(sums, rows * parts * padded, 0.f);
    for (Int part = 0; part < parts; ++part) {
      each_vector<TERMS>(K, [&](Int k, Int terms) FERRUM_LAMBDA {
        const T* from = weight.at(part * columns + first, k);
        for (Int at = 0; at < n; at += LANES) {
          F32 values[TERMS];
          unrolled_for (int term = 0; term < TERMS; ++term) {
            prefetch_later(from + at, (term + TERMS) * step * sizeof(T));
            values[term] = term < terms ? load(from + term * step + at, n - at) : F32{};
          }
          for (Int row = 0; row < rows; ++row) {
            F32 total{};
            unrolled_for (int term = 0; term < TERMS; ++term) {
              if (term < terms) total += x[row * stride + k + term] * values[term];
            }
            float* to = sums + (row * parts + part) * padded + at;
            store(to, load(to) + total);
          }
        }
      });
    }
    epilogue.finish(0, rows, first, n, sums, parts * padded, padded);
  });
}

}  // namespace ferrum::FERRUM_ISA
