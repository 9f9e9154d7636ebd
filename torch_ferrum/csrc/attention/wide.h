// Attention for many rows, as in prefill. Lanes run along the rows, so the softmax needs no sums across lanes.
#pragma once

#include "attention/tile.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {

constexpr Int WIDE_KEYS = 128;  // per step of the online softmax

// Queries are held as [word][row], scores as [key][row] and the weighted values as [element][row].
template <class T, int VECTORS>
struct WideAttention {
  using Format = FormatFor<T>;
  static constexpr Int KEYS = WIDE_KEYS, ROWS = VECTORS * LANES, STRIP = 16;
  using Block = KeyBlock<T, KEYS>;

  const TileTask<T>& task;
  const Attention<T>& attention = task.attention;
  const Int rows = task.rows, key_size = attention.key_size(), value_size = attention.value_size();
  // Pages lie scattered, and a lone tile finds nothing cached. Values are asked for while scoring, the next keys after.
  const bool prefetches = attention.block_table || task.sequence.tiles == 1;

  // Calls `finish(row, softmax, weighted values)` for each row.
  template <class Finish>
  FERRUM_NOINLINE void run(const Finish& finish) const {
    alignas(CACHE_LINE) float queries[MAX_KEY_SIZE * ROWS], weighted[MAX_HEAD_SIZE * ROWS], scores[KEYS * ROWS];
    const T* query_rows[ROWS];
    Int oldest[ROWS] = {}, newest[ROWS] = {};
    for (Int row = 0; row < rows; ++row) {
      query_rows[row] = task.row_of(attention.q, row);
      oldest[row] = task.oldest(row), newest[row] = task.newest(row);
    }
    F32 row_max[VECTORS], row_sum[VECTORS] = {}, shrink[VECTORS];
    for (int vector = 0; vector < VECTORS; ++vector) {
      row_max[vector] = splat(Softmax{}.row_max);
      pack_rows<Format>(queries + vector * LANES, ROWS, rows - vector * LANES, key_size,
                        [&](int row, Int at, Int count)
                            FERRUM_LAMBDA {
                          return Format::words(query_rows[vector * LANES + row] + at, count);
                        });
    }
    std::fill_n(weighted, round_up(value_size, STRIP) * ROWS, 0.f);

    Block blocks[2];
    blocks[0].locate(task, task.origin(KEYS));
    for (Int start = blocks[0].start, turn = 0; start < task.end; start += KEYS, turn ^= 1) {
      const Block& block = blocks[turn];
      Block& next = blocks[!turn];
      const bool is_last = start + KEYS >= task.end;
      if (!is_last) next.locate(task, start + KEYS);
      score(scores, queries, block);
      if (attention.scoring.softcap) attention.scoring.cap(scores, block.count * ROWS, 1);
      if (attention.scoring.mask) add_mask(scores, block);
      if (start < oldest[rows - 1] || start + block.count > newest[0]) hide(scores, block, oldest, newest);
      weigh(scores, block.count, row_max, row_sum, shrink);
      add_values(weighted, shrink, scores, block, is_last ? block : next);
    }

    for (Int first = 0; first < rows; first += LANES) {
      float* unpacked = queries;  // no longer needed
      for (Int at = 0; at < value_size; at += LANES) {
        unpack_rows(unpacked + at, MAX_HEAD_SIZE, weighted + at * ROWS + first, ROWS);
      }
      for (Int lane = 0; lane < std::min<Int>(LANES, rows - first); ++lane) {
        finish(first + lane, Softmax{row_max[first / LANES][lane], row_sum[first / LANES][lane]},
               unpacked + lane * MAX_HEAD_SIZE);
      }
    }
  }

  FERRUM_NOINLINE void score(float* scores, const float* queries, const Block& block) const {
    constexpr Int STRIDE = MAX_KEY_SIZE + 16;
    alignas(CACHE_LINE) float panel[OUTER_COLUMNS * STRIDE];
    const float scale = attention.scoring.scale;
    const Int step = attention.k.strides[3], length = key_size;
    for (Int key = 0; key < block.count; key += OUTER_COLUMNS, scores += OUTER_COLUMNS * ROWS) {
      for (int at = 0; at < OUTER_COLUMNS; ++at) stage<Format>(panel + at * STRIDE, block.keys[key + at], step, length);
      const auto fetch_values = [&](Int word) FERRUM_LAMBDA {
        unrolled_for (int at = 0; at < OUTER_COLUMNS; ++at) {
          if (prefetches) prefetch_later(block.values[key + at] + word * Format::PER_WORD);
        }
      };
      outer_tile<Format, VECTORS, STRIDE, 1>(queries, panel, ceil_div(length, Format::PER_WORD), fetch_values,
                                             [&](int column, int vector, F32 sum) FERRUM_LAMBDA {
                                               store(scores + column * ROWS + vector * LANES, sum * scale);
                                             });
    }
  }

  FERRUM_NOINLINE void add_mask(float* scores, const Block& block) const {
    alignas(F32) float turned[KEYS * LANES];
    for (Int first = 0; first < rows; first += LANES) {
      pack_rows<Singles>(turned, LANES, rows - first, block.count,
                         [&](int row, Int at, Int count) { return task.mask(first + row, block.start + at, count); });
      for (Int key = 0; key < block.count; ++key) {
        store(scores + key * ROWS + first, load(scores + key * ROWS + first) + load(turned + key * LANES));
      }
    }
  }

  static void hide(float* scores, const Block& block, const Int* oldest, const Int* newest) {
    for (int first = 0; first < ROWS; first += LANES) {
      I32 low, high;
      for (int lane = 0; lane < LANES; ++lane) {
        low[lane] = block.place_of(oldest[first + lane]), high[lane] = block.place_of(newest[first + lane]);
      }
      for (int key = 0, count = block.count; key < count; ++key) {
        float* at = scores + key * ROWS + first;
        store(at, ((key >= low) & (key < high)) ? load(at) : splat(-INF));
      }
    }
  }

  // Turns scores into words of weights, in place.
  FERRUM_NOINLINE static void weigh(float* scores, Int count, F32* row_max, F32* row_sum, F32* shrink) {
    const auto at = [&](Int key, int vector) { return scores + (key * VECTORS + vector) * LANES; };
    F32 highest[VECTORS], added[VECTORS] = {};
    unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
      highest[vector] = row_max[vector];
      if (count % Format::PER_WORD) store(at(count, vector), splat(-INF));
    }
    for (Int key = 0; key < count; ++key) {
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        highest[vector] = max(load(at(key, vector)), highest[vector]);
      }
    }
    for (Int word = 0; word * Format::PER_WORD < count; ++word) {
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        store(at(word, vector), Format::stack([&](int part) FERRUM_LAMBDA {
                const F32 weight = exp_of_negative(load(at(word * Format::PER_WORD + part, vector)) - highest[vector]);
                return added[vector] += weight, weight;
              }));
      }
    }
    unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
      shrink[vector] = exp_of_negative(row_max[vector] - highest[vector]);
      row_max[vector] = highest[vector];
      row_sum[vector] = fused(row_sum[vector], shrink[vector], added[vector]);
    }
  }

  FERRUM_NOINLINE void add_values(float* weighted, const F32* shrink, const float* weights, const Block& block,
                         const Block& next) const {
    alignas(CACHE_LINE) float panel[KEYS * STRIP];
    const Int words = ceil_div(block.count, Format::PER_WORD), step = attention.v.strides[3], size = value_size;
    const auto stage_values = [&](float* to, Int start, Int stride, Int count)
                                  FERRUM_LAMBDA {
      for (Int word = 0; word < words; ++word) {
        const T* const* values = block.values + word * Format::PER_WORD;
        store(to + word * STRIP,
              Format::stack([&](int part) FERRUM_LAMBDA { return gather(values[part] + start * stride, stride, count); }));
      }
    };
    // The prefetches are spread evenly over the products.
    const Int calls = ceil_div(size, OUTER_COLUMNS) * ceil_div(words, CACHE_LINE / sizeof(float));
    const Int each_call = ceil_div(KEYS, calls), length = key_size;
    Int fetched = prefetches && &next != &block ? 0 : KEYS;
    const auto fetch_keys = [&](Int) FERRUM_LAMBDA {
      for (const Int end = std::min(fetched + each_call, KEYS); fetched < end; ++fetched)
        prefetch_head(next.keys[fetched], length);
    };
    for (Int start = 0; start < size; start += STRIP) {
      for (Int at = start; at < std::min(start + STRIP, round_up(size, OUTER_COLUMNS)); at += LANES) {
        if (step == 1 && at + LANES <= size) {
          stage_values(panel + at - start, at, 1, LANES);
        } else {
          stage_values(panel + at - start, std::min(at, size - 1), step, std::max<Int>(size - at, 0));
        }
      }
      for (Int at = start; at < std::min(start + STRIP, size); at += OUTER_COLUMNS) {
        outer_tile<Format, VECTORS, 1, STRIP>(weights, panel + at - start, words, fetch_keys,
                                              [&](int column, int vector, F32 sum) FERRUM_LAMBDA {
                                                float* to = weighted + (at + column) * ROWS + vector * LANES;
                                                store(to, fused(load(to), shrink[vector], sum));
                                              });
      }
    }
  }
};

}  // namespace ferrum::FERRUM_ISA
