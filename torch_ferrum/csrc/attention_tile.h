// One tile of query rows against a range of keys, with a running softmax.
#pragma once

#include "activation.h"
#include "attention.h"
#include "strided.h"

namespace ferrum::FERRUM_ISA {

// The state of a row's softmax. The output is `weighted / total`.
struct Softmax {
  float top, total;
};

template <class T>
struct TileTask {
  using Format = FormatFor<T>;
  static constexpr Int KEYS = 128;  // per step of the running softmax
  static constexpr Int NARROW_ROWS = LANES > 8 ? 12 : 8;
  // Rows that have seen no key start from this, so that no difference is -inf minus -inf.
  static constexpr float LOWEST = -__FLT_MAX__;

  const Attention<T>& attention;
  const Tile& tile;
  Int kv_head, begin, end;

  const Int size = attention.q.shape[3], group = attention.group();

  template <class Element>
  Element* row_of(const Tensor<Element>& tensor, Int row) const {
    const Int index = tile.first_row + row;
    return tensor.at(attention.block_table ? 0 : tile.sequence, tile.first_token + index / group, kv_head * group + index % group);
  }

  Int oldest(Int row) const { return attention.oldest((tile.first_row + row) / group, tile.queries, tile.keys); }
  Int newest(Int row) const { return attention.newest((tile.first_row + row) / group, tile.queries, tile.keys); }

  // Calls `finish(row, softmax, weighted)` for each row.
  template <class Finish>
  void run(const Finish& finish) const {
    const bool contiguous = size == 1 || (attention.k.strides[3] == 1 && attention.v.strides[3] == 1);
    if (tile.rows <= NARROW_ROWS && contiguous) return narrow(finish);
    with_constant<OUTER_VECTORS>(ceil_div(tile.rows, LANES), [&](auto vectors) { wide<vectors>(finish); });
  }

  // The addresses of `count` keys and values. The rest of a last vector repeats the last, so nothing else is read.
  struct Block {
    const T *keys[KEYS], *values[KEYS];
  };

  void locate(Block& block, Int start, Int count) const {
    const Int block_size = attention.k.shape[1], key_step = attention.k.strides[1], value_step = attention.v.strides[1];
    for (Int at = 0, index = start / block_size, offset = start % block_size; at < count; ++index, offset = 0) {
      const Int page = attention.block_table ? attention.block_table(tile.sequence, index) : tile.sequence;
      const T *keys = attention.k.at(page, 0, kv_head), *values = attention.v.at(page, 0, kv_head);
      for (; offset < block_size && at < count; ++offset, ++at) {
        block.keys[at] = keys + offset * key_step;
        block.values[at] = values + offset * value_step;
      }
    }
    for (Int at = count; at % 16; ++at) block.keys[at] = block.keys[at - 1], block.values[at] = block.values[at - 1];
  }

  // For few rows, as in decoding: lanes run along the head, and keys and values are read as they lie.
  template <class Finish>
  void narrow(const Finish& finish) const {
    const Int stride = round_up(size, Format::STEP);
    alignas(F32) float queries[NARROW_ROWS * MAX_HEAD_SIZE], weighted[NARROW_ROWS * MAX_HEAD_SIZE], scores[NARROW_ROWS][KEYS];
    Softmax state[NARROW_ROWS];
    for (Int row = 0; row < tile.rows; ++row) {
      stage<Format>(queries + row * stride, row_of(attention.q, row), 1, size);
      std::fill_n(weighted + row * stride, stride, 0.f);
      state[row] = {LOWEST, 0};
    }

    for (Int start = begin; start < end; start += KEYS) {
      const Int count = std::min(KEYS, end - start);
      Block block;
      locate(block, start, count);
      each_even_run<DOT_ROWS>(tile.rows, [&](Int row, auto rows) FERRUM_LAMBDA {
        score_rows<rows>(scores[row], queries + row * stride, stride, block, count);
      });
      for (Int row = 0; row < tile.rows; ++row) {
        const int low = std::clamp(oldest(row) - start, Int{0}, count), high = std::clamp(newest(row) - start, Int{0}, count);
        const float shrink = weigh(scores[row], count, low, high, state[row]);
        for (float* at = weighted + row * stride; at < weighted + (row + 1) * stride; at += LANES) store(at, load(at) * shrink);
      }
      each_even_run<DOT_ROWS>(tile.rows, [&](Int row, auto rows) FERRUM_LAMBDA {
        add_values<rows>(weighted + row * stride, stride, scores[row], block, count);
      });
    }
    for (Int row = 0; row < tile.rows; ++row) finish(row, state[row], weighted + row * stride);
  }

  template <int ROWS>
  void score_rows(float* scores, const float* queries, Int stride, const Block& block, Int count) const {
    constexpr Int AHEAD = 16;
    for (Int key = 0; key < count; key += DOT_COLUMNS) {
      const T* const keys[] = {block.keys[key], block.keys[key + 1], block.keys[key + 2], block.keys[key + 3]};
      const Int later = key + AHEAD < count ? key + AHEAD : key;
      dot_tile<Format, ROWS>(scores + key, KEYS, queries, stride, keys, size, [&](Int at) FERRUM_LAMBDA {
        FERRUM_UNROLL for (int index = 0; index < DOT_COLUMNS; ++index) {
          prefetch(block.keys[later + index] + at);
          prefetch(block.values[key + index] + at);
        }
      });
    }
  }

  // Turns a row's scores from `low` to `high` into weights and the others into zeros. Returns the factor by which
  // the weights of earlier keys shrink.
  float weigh(float* scores, Int count, int low, int high, Softmax& state) const {
    F32 top = splat(state.top), total{};
    for (int at = 0; at < count; at += LANES) {
      const F32 score = (iota() + at >= low) & (iota() + at < high) ? load(scores + at) * attention.scale : splat(-INF);
      store(scores + at, score);
      top = max(score, top);
    }
    top = fold(top, larger);
    for (int at = 0; at < count; at += LANES) {
      const F32 weight = exp_of_negative(load(scores + at) - top);
      store(scores + at, weight);
      total += weight;
    }
    const float shrink = exp_of_negative(state.top - top)[0];
    state = {top[0], state.total * shrink + sum(total)};
    return shrink;
  }

  template <int ROWS>
  void add_values(float* weighted, Int stride, const float* weights, const Block& block, Int count) const {
    const auto add = [&](auto vectors, Int start, Int last_count) FERRUM_LAMBDA {
      constexpr int VECTORS = decltype(vectors)::value;
      F32 totals[ROWS][VECTORS] = {};
      for (Int key = 0; key < count; ++key) {
        FERRUM_UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          const F32 value = load(block.values[key] + start + vector * LANES, last_count);
          FERRUM_UNROLL for (int row = 0; row < ROWS; ++row) totals[row][vector] += weights[row * KEYS + key] * value;
        }
      }
      FERRUM_UNROLL for (int row = 0; row < ROWS; ++row) {
        FERRUM_UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          float* to = weighted + row * stride + start + vector * LANES;
          store(to, load(to) + totals[row][vector]);
        }
      }
    };
    Int start = 0;
    for (; start + 4 * LANES <= size; start += 4 * LANES) add(Constant<4>{}, start, LANES);
    for (; start < size; start += LANES) add(Constant<1>{}, start, size - start);
  }

  // For many rows: lanes run along the rows, so the softmax needs no sums across lanes.
  template <int VECTORS, class Finish>
  void wide(const Finish& finish) const {
    constexpr Int ROWS = VECTORS * LANES;
    alignas(CACHE_LINE) float queries[MAX_HEAD_SIZE * ROWS], weighted[MAX_HEAD_SIZE * ROWS], scores[KEYS * ROWS];
    const T* query_rows[ROWS];
    for (Int row = 0; row < tile.rows; ++row) query_rows[row] = row_of(attention.q, row);
    F32 top[VECTORS], total[VECTORS] = {}, shrink[VECTORS];
    for (int vector = 0; vector < VECTORS; ++vector) {
      top[vector] = splat(LOWEST);
      pack_rows<Format>(queries + vector * LANES, ROWS, tile.rows - vector * LANES, size, [&](int row, Int at, Int count) FERRUM_LAMBDA {
        return Format::words(query_rows[vector * LANES + row] + at, count);
      });
    }
    std::fill_n(weighted, round_up(size, 16) * ROWS, 0.f);

    for (Int start = begin; start < end; start += KEYS) {
      const Int count = std::min(KEYS, end - start);
      Block block;
      locate(block, start, count);
      score_tile<VECTORS>(scores, queries, block, count);
      if (start < oldest(tile.rows - 1) || start + count > newest(0)) hide<VECTORS>(scores, start, count);
      weigh_tile<VECTORS>(scores, count, top, total, shrink);
      add_value_tile<VECTORS>(weighted, shrink, scores, block, count);
    }

    for (Int first = 0; first < tile.rows; first += LANES) {
      float* rows = queries;  // no longer needed
      for (Int at = 0; at < size; at += LANES) unpack_rows(rows + at, MAX_HEAD_SIZE, weighted + at * ROWS + first, ROWS);
      for (Int lane = 0; lane < std::min<Int>(LANES, tile.rows - first); ++lane) {
        finish(first + lane, Softmax{top[first / LANES][lane], total[first / LANES][lane]}, rows + lane * MAX_HEAD_SIZE);
      }
    }
  }

  template <int VECTORS>
  void score_tile(float* scores, const float* queries, const Block& block, Int count) const {
    constexpr Int STRIDE = MAX_HEAD_SIZE + 16;
    alignas(CACHE_LINE) float panel[OUTER_COLUMNS * STRIDE];
    const float scale = attention.scale;
    for (Int key = 0; key < count; key += OUTER_COLUMNS, scores += OUTER_COLUMNS * VECTORS * LANES) {
      for (int at = 0; at < OUTER_COLUMNS; ++at) stage<Format>(panel + at * STRIDE, block.keys[key + at], attention.k.strides[3], size);
      outer_tile<Format, VECTORS, STRIDE, 1>(queries, panel, ceil_div(size, Format::PER_WORD), no_prefetch, [&](int column, int vector, F32 sum) FERRUM_LAMBDA {
        store(scores + (column * VECTORS + vector) * LANES, sum * scale);
      });
    }
  }

  template <int VECTORS>
  void hide(float* scores, Int start, Int count) const {
    for (int vector = 0; vector < VECTORS; ++vector) {
      I32 low, high;
      for (int lane = 0; lane < LANES; ++lane) {
        low[lane] = std::clamp(oldest(vector * LANES + lane) - start, Int{0}, count);
        high[lane] = std::clamp(newest(vector * LANES + lane) - start, Int{0}, count);
      }
      for (int key = 0; key < count; ++key) {
        float* at = scores + (key * VECTORS + vector) * LANES;
        store(at, (key >= low) & (key < high) ? load(at) : splat(-INF));
      }
    }
  }

  // Turns scores into words of weights, in place.
  template <int VECTORS>
  static void weigh_tile(float* scores, Int count, F32* top, F32* total, F32* shrink) {
    const auto at = [&](Int key, int vector) { return scores + (key * VECTORS + vector) * LANES; };
    F32 highest[VECTORS], added[VECTORS] = {};
    FERRUM_UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      highest[vector] = top[vector];
      if (count % Format::PER_WORD) store(at(count, vector), splat(-INF));
    }
    for (Int key = 0; key < count; ++key) {
      FERRUM_UNROLL for (int vector = 0; vector < VECTORS; ++vector) highest[vector] = max(load(at(key, vector)), highest[vector]);
    }
    for (Int word = 0; word * Format::PER_WORD < count; ++word) {
      FERRUM_UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
        store(at(word, vector), Format::stack([&](int part) FERRUM_LAMBDA {
          const F32 weight = exp_of_negative(load(at(word * Format::PER_WORD + part, vector)) - highest[vector]);
          return added[vector] += weight, weight;
        }));
      }
    }
    FERRUM_UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      shrink[vector] = exp_of_negative(top[vector] - highest[vector]);
      top[vector] = highest[vector];
      total[vector] = total[vector] * shrink[vector] + added[vector];
    }
  }

  template <int VECTORS>
  void add_value_tile(float* weighted, const F32* shrink, const float* weights, const Block& block, Int count) const {
    constexpr Int STRIP = 16;
    alignas(CACHE_LINE) float panel[KEYS * STRIP];
    const Int words = ceil_div(count, Format::PER_WORD), step = attention.v.strides[3];
    for (Int start = 0; start < size; start += STRIP) {
      for (Int at = 0; at < STRIP; at += LANES) {
        const Int left = size - start - at;
        for (Int word = 0; word < words; ++word) {
          store(panel + word * STRIP + at, left <= 0 ? F32{} : Format::stack([&](int part) FERRUM_LAMBDA {
            return gather(block.values[word * Format::PER_WORD + part] + (start + at) * step, step, left);
          }));
        }
      }
      for (Int at = 0; at < std::min(STRIP, size - start); at += OUTER_COLUMNS) {
        outer_tile<Format, VECTORS, 1, STRIP>(weights, panel + at, words, no_prefetch, [&](int column, int vector, F32 sum) FERRUM_LAMBDA {
          float* to = weighted + ((start + at + column) * VECTORS + vector) * LANES;
          store(to, load(to) * shrink[vector] + sum);
        });
      }
    }
  }
};

}  // namespace ferrum::FERRUM_ISA
