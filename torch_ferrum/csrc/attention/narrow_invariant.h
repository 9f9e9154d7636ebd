// A step for few rows whose sums run as those of wide.h do, so that decoding gives the bits of a prefill.
#pragma once

#include "attention/narrow.h"
#include "attention/wide.h"

namespace ferrum::FERRUM_ISA {

// For the scores, keys are transposed so that lanes run along them.
template <class T>
struct InvariantNarrowStep : NarrowShape {
  using Format = FormatFor<T>;
  static constexpr Int KEYS = WIDE_KEYS;
  using Block = KeyBlock<T, KEYS>;

  const TileTask<T>& task;

  FERRUM_INLINE void add(NarrowRows<KEYS>& held, const Block& block, const Block& next) const {
    each_even_run<RUN_ROWS>(rows, [&](Int first, auto count) FERRUM_LAMBDA {
      float shrink[count];
      score<count>(held.scores[first], held.queries + first * stride, block, next);
      for (Int row = first; row < first + count; ++row) {
        const int low = block.place_of(held.oldest[row]), high = block.place_of(held.newest[row]);
        shrink[row - first] = weigh(held.scores[row], row, block, low, high, held.state[row]);
      }
      add_weights<count>(held.state + first, shrink, held.scores[first], block.count);
      each_strip(value_size, [&](auto vectors, Int at, Int size) FERRUM_LAMBDA {
        add_values<count, vectors>(held.weighted + first * stride, shrink, held.scores[first], block, next, at, size);
      });
    });
  }

  template <int ROWS>
  void score(float* scores, const float* queries, const Block& block, const Block& next) const {
    for (Int key = 0; key < block.count; key += LANES) {
      F32 totals[ROWS] = {};
      each_vector<Format::STEP>(key_size, [&](Int at, Int count) FERRUM_LAMBDA {
        F32 words[LANES];
        unrolled_for (int index = 0; index < LANES; ++index) {
          prefetch_later(next.keys[key + index] + at);
          words[index] = Format::words(block.keys[key + index] + at, count);
        }
        transpose(words);
        unrolled_for (int word = 0; word < LANES; ++word) {
          unrolled_for (int row = 0; row < ROWS; ++row) {
            const F32 query = repeated_word(queries + row * stride + at / Format::PER_WORD + word);
            totals[row] = Format::add_products(totals[row], query, words[word]);
          }
        }
      });
      unrolled_for (int row = 0; row < ROWS; ++row) store(scores + row * KEYS + key, totals[row] * scoring.scale);
    }
  }

  // Turns a row's scores from `low` to `high` into weights, and the others into zeros. Returns the factor by which
  // the weights of earlier keys shrink.
  float weigh(float* scores, Int row, const Block& block, int low, int high, Softmax& state) const {
    if (scoring.softcap) scoring.cap(scores, block.count, 1);
    F32 row_max = splat(state.row_max);
    for (int at = 0; at < block.count; at += LANES) {
      F32 logits = load(scores + at);
      if (scoring.mask) logits += task.mask(row, block.start + at, block.count - at);
      logits = ((iota() + at >= low) & (iota() + at < high)) ? logits : splat(-INF);
      store(scores + at, logits);
      row_max = max(logits, row_max);
    }
    row_max = reduce_lanes(row_max, larger);
    for (int at = 0; at < block.count; at += LANES) store(scores + at, exp_of_negative(load(scores + at) - row_max));
    return exp_of_negative(std::exchange(state.row_max, float(row_max[0])) - row_max)[0];
  }

  // Adds the weights to the row sums, and turns them into words, in place.
  template <int ROWS>
  static FERRUM_INLINE void add_weights(Softmax* state, const float* shrink, float* weights, Int count) {
    float added[ROWS] = {};
    for (Int key = 0; key < count; ++key) {
      unrolled_for (int row = 0; row < ROWS; ++row) added[row] += weights[row * KEYS + key];
    }
    for (int row = 0; row < ROWS; ++row, weights += KEYS) {
      state[row].row_sum = fused(splat(state[row].row_sum), splat(shrink[row]), splat(added[row]))[0];
      for (Int at = 0; Format::PER_WORD > 1 && at < count; at += Format::STEP) {
        const auto values = [&](Int start, Int) FERRUM_LAMBDA { return load(weights + start); };
        store(weights + at / Format::PER_WORD, Format::encode(values, at, count - at));
      }
    }
  }

  // For VECTORS vectors of each head from `start` on, each of `count` elements.
  template <int ROWS, int VECTORS>
  FERRUM_INLINE void add_values(float* weighted, const float* shrink, const float* weights, const Block& block,
                         const Block& next, Int start, Int count) const {
    F32 totals[ROWS][VECTORS] = {};
    for (Int key = 0; key < block.count; key += Format::PER_WORD, ++weights) {
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        const F32 values = in_register(Format::stack([&](int part) FERRUM_LAMBDA {
          if (vector * LANES * sizeof(T) % CACHE_LINE == 0)
            prefetch_later(next.values[key + part] + start + vector * LANES);
          return load(block.values[key + part] + start + vector * LANES, count);
        }));
        unrolled_for (int row = 0; row < ROWS; ++row) {
          totals[row][vector] = Format::add_products(totals[row][vector], repeated_word(weights + row * KEYS), values);
        }
      }
    }
    unrolled_for (int row = 0; row < ROWS; ++row) {
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        float* to = weighted + row * stride + start + vector * LANES;
        store(to, fused(load(to), splat(shrink[row]), totals[row][vector]));
      }
    }
  }
};

}  // namespace ferrum::FERRUM_ISA
