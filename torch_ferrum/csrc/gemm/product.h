// What the matrix products in gemm and in attention share.
//
// Operands are held as 32-bit words. A format says what a word is: one float32, or two bfloat16 that are neighbours
// along K, the summed dimension.
#pragma once

#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {

struct Singles {
  static constexpr int PER_WORD = 1, STEP = LANES;

  // A vector of words from `count` elements, or from STEP if there are more.
  template <class T>
  static FERRUM_INLINE F32 words(const T* from, Int count) {
    return load(from, count);
  }

  // The same, where `values(start, count)` gives the elements as float32.
  template <class Values>
  static FERRUM_INLINE F32 encode(const Values& values, Int start, Int count) {
    return values(start, count);
  }

  // Words whose elements are the lanes of `values(0)` to `values(PER_WORD - 1)`.
  template <class Values>
  static FERRUM_INLINE F32 stack(const Values& values) {
    return values(0);
  }

  static FERRUM_INLINE F32 add_products(F32 total, F32 a, F32 b) { return fused(a, b, total); }
};

struct Pairs {
  static constexpr int PER_WORD = 2, STEP = 2 * LANES;

  static FERRUM_INLINE F32 words(const BFloat16* from, Int count) { return read<F32>(from, 2 * count); }

  template <class Values>
  static FERRUM_INLINE F32 encode(const Values& values, Int start, Int count) {
    return round_to_pairs(values(start, count), count > LANES ? values(start + LANES, count - LANES) : F32{});
  }

  template <class Values>
  static FERRUM_INLINE F32 stack(const Values& values) {
    const F32 even = values(0);  // first, as arguments have no order
    return round_and_interleave(even, values(1));
  }

  static FERRUM_INLINE F32 add_products(F32 total, F32 a, F32 b) { return add_pair_products(total, a, b); }
};

// The fastest format for T.
template <class T>
using FormatFor = std::conditional_t<HAS_PAIR_PRODUCTS && std::is_same_v<T, BFloat16>, Pairs, Singles>;

// The words that `size` elements fill, in whole vectors.
template <class Format>
constexpr Int padded_words(Int size) {
  return ceil_div(size, Format::STEP) * LANES;
}

// Copies `size` elements, `stride` apart, to whole vectors of words.
template <class Format, class T>
FERRUM_INLINE void stage(float* to, const T* from, Int stride, Int size) {
  each_vector<Format::STEP>(size, [&](Int at, Int count) FERRUM_LAMBDA {
    if (stride == 1) return store(to + at / Format::PER_WORD, Format::words(from + at, count));
    T dense[Format::STEP] = {};
    for (Int index = 0; index < count; ++index) dense[index] = from[(at + index) * stride];
    store(to + at / Format::PER_WORD, Format::words(dense, Format::STEP));
  });
}

// Calls `body(first, Constant<count>)` for nearly equal runs of at most MAX that cover `size`.
template <int MAX, class Body>
FERRUM_INLINE void each_even_run(Int size, const Body& body) {
  for (Int start = 0, runs = ceil_div(size, MAX); runs > 0; --runs) {
    const int count = runs == 1 ? size - start : ceil_div(size - start, runs);
    with_constant<MAX>(count, [&](auto constant) FERRUM_LAMBDA { body(start, constant); });
    start += count;
  }
}

// An outer tile suits many rows: its lanes run along the rows, and each word of the other operand is broadcast.
constexpr int OUTER_COLUMNS = REGISTERS == 32 ? 8 : 4, OUTER_VECTORS = 3, OUTER_ROWS = OUTER_VECTORS * LANES;

FERRUM_INLINE F32 repeated_word(const float* word) { return F32(U32{} + read<std::uint32_t>(word)); }

// One word's step of an outer tile.
template <class Format, int VECTORS>
FERRUM_INLINE void add_outer_product(F32 (&totals)[OUTER_COLUMNS][VECTORS], const float* rows, const float* columns,
                              Int column_stride) {
  F32 x[VECTORS];
  unrolled_for (int vector = 0; vector < VECTORS; ++vector) x[vector] = load(rows + vector * LANES);
  unrolled_for (int column = 0; column < OUTER_COLUMNS; ++column) {
    const F32 factor = repeated_word(columns + column * column_stride);
    unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
      totals[column][vector] = Format::add_products(totals[column][vector], x[vector], factor);
    }
  }
}

template <int VECTORS, class Finish>
FERRUM_INLINE void finish_outer_tile(const F32 (&totals)[OUTER_COLUMNS][VECTORS], const Finish& finish) {
  unrolled_for (int column = 0; column < OUTER_COLUMNS; ++column) {
    unrolled_for (int vector = 0; vector < VECTORS; ++vector) finish(column, vector, totals[column][vector]);
  }
}

// Sums rows[word][vector] * columns[column * column_stride + word * WORD_STRIDE] over `words` words, and hands each
// sum to `finish(column, vector, sum)`. `each_line(word)` is the place for prefetches.
template <class Format, int VECTORS, int COLUMN_STRIDE, int WORD_STRIDE, class Hook, class Finish>
FERRUM_INLINE void outer_tile(const float* rows, const float* columns, Int words, const Hook& each_line, const Finish& finish,
                       Int column_stride = COLUMN_STRIDE) {
  constexpr Int LINE = CACHE_LINE / sizeof(float);
  F32 totals[OUTER_COLUMNS][VECTORS] = {};
  for (Int word = 0; word < words;) {
    each_line(word);
    for (const Int end = std::min(word + LINE, words); word < end; ++word) {
      add_outer_product<Format>(totals, rows + word * VECTORS * LANES, columns + word * WORD_STRIDE, column_stride);
    }
  }
  finish_outer_tile(totals, finish);
}

// Lays out up to LANES / SPAN rows of `size` elements side by side, SPAN words of each in a vector. `words(row, start,
// count)` gives a vector of a row's words, and `place(step, span)` the address for a span of that step's vectors.
template <class Format, int SPAN = 1, class Words, class Place>
FERRUM_INLINE void pack_rows(Int rows, Int size, const Words& words, const Place& place) {
  constexpr int ROWS = LANES / SPAN;
  for (Int at = 0, step = 0; at < size; at += Format::STEP, ++step) {
    F32 block[ROWS];
    for (int row = 0; row < ROWS; ++row) block[row] = row < rows ? words(row, at, size - at) : F32{};
    transpose(block);
    unrolled_for (int span = 0; span < ROWS; ++span) store(place(step, span), block[span]);
  }
}

// The same, with the i-th word of each row in the vector at `to + i * stride`.
template <class Format, class Words>
FERRUM_INLINE void pack_rows(float* to, Int stride, Int rows, Int size, const Words& words) {
  const auto place = [&](Int step, int word) FERRUM_LAMBDA { return to + (step * LANES + word) * stride; };
  pack_rows<Format>(rows, size, words, place);
}

// The reverse, for results: transposes LANES vectors that are `stride` apart into LANES rows, `to_stride` apart.
inline void unpack_rows(float* to, Int to_stride, const float* from, Int stride) {
  F32 block[LANES];
  unrolled_for (int column = 0; column < LANES; ++column) block[column] = load(from + column * stride);
  transpose(block);
  unrolled_for (int row = 0; row < LANES; ++row) store(to + row * to_stride, block[row]);
}

constexpr auto no_prefetch = [](Int) {};

}  // namespace ferrum::FERRUM_ISA
