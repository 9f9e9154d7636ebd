// Attention for few rows, as in decoding. Lanes run along the head, so keys and values are read as they lie.
#pragma once

#include "attention/tile.h"

namespace ferrum::FERRUM_ISA {

constexpr Int NARROW_ROWS = LANES > 8 ? 12 : 8;
constexpr int RUN_ROWS = REGISTERS == 32 ? 6 : 3;

// What both kinds of step know of their task.
struct NarrowShape {
  const Scoring& scoring;
  Int rows, key_size, value_size, stride;
};

// What a pass holds of its rows. Those of `queries` and `weighted` are `stride` apart.
template <Int KEYS>
struct NarrowRows {
  alignas(F32) float queries[NARROW_ROWS * MAX_KEY_SIZE], weighted[NARROW_ROWS * MAX_KEY_SIZE];
  alignas(F32) float scores[NARROW_ROWS][KEYS];
  Softmax state[NARROW_ROWS];
  Int oldest[NARROW_ROWS], newest[NARROW_ROWS];
};

// Has a Step add each block of keys, and then calls `finish(row, softmax, weighted values)` for each row. `following`
// is what this thread is likely to run next.
template <class Step, class T, class Finish>
FERRUM_NOINLINE void narrow_pass(const TileTask<T>& task, const TileTask<T>& following, const Finish& finish) {
  constexpr Int KEYS = Step::KEYS;
  const Attention<T>& attention = task.attention;
  const Int stride = round_up(attention.key_size(), FormatFor<T>::STEP);
  const Step step{{attention.scoring, task.rows, attention.key_size(), attention.value_size(), stride}, task};
  NarrowRows<KEYS> held;
  KeyBlock<T, KEYS> blocks[2];  // while one is in use, the next is prefetched
  blocks[0].locate(task, task.origin(KEYS));
  for (Int key = 0; key < blocks[0].count; ++key) {
    prefetch_head(blocks[0].keys[key], step.key_size), prefetch_head(blocks[0].values[key], step.value_size);
  }
  for (Int row = 0; row < step.rows; ++row) {
    stage<FormatFor<T>>(held.queries + row * step.stride, task.row_of(attention.q, row), 1, step.key_size);
    std::fill_n(held.weighted + row * step.stride, step.stride, 0.f);
    held.oldest[row] = task.oldest(row), held.newest[row] = task.newest(row);
  }

  for (Int start = blocks[0].start, turn = 0; start < task.end; start += KEYS, turn ^= 1) {
    auto& next = blocks[!turn];
    if (start + KEYS < task.end) {
      next.locate(task, start + KEYS);
    } else if (following.begin < following.end) {
      next.locate(following, following.origin(KEYS));
    } else {
      next = blocks[turn];
    }
    step.add(held, blocks[turn], next);
  }
  for (Int row = 0; row < step.rows; ++row) finish(row, held.state[row], held.weighted + row * step.stride);
}

// Calls `body(Constant<vectors>, start, elements of each vector)` for the parts of a head.
template <class Body>
FERRUM_INLINE void each_strip(Int size, const Body& body) {
  Int at = 0;
  for (; at + 4 * LANES <= size; at += 4 * LANES) body(Constant<4>{}, at, LANES);
  for (; at < size; at += LANES) body(Constant<1>{}, at, size - at);
}

template <class T>
struct NarrowStep : NarrowShape {
  using Format = FormatFor<T>;
  static constexpr Int KEYS = 64;  // per step of the online softmax
  using Block = KeyBlock<T, KEYS>;

  const TileTask<T>& task;

  FERRUM_INLINE void add(NarrowRows<KEYS>& held, const Block& block, const Block& next) const {
    each_even_run<RUN_ROWS>(rows, [&](Int row, auto count) FERRUM_LAMBDA {
      score<count>(held.scores[row], held.queries + row * stride, block, next);
    });
    if (scoring.softcap) scoring.cap(held.scores[0], rows * KEYS, scoring.scale);
    for (Int row = 0; row < rows; ++row) {
      const int low = block.place_of(held.oldest[row]), high = block.place_of(held.newest[row]);
      const float shrink = weigh(held.scores[row], row, block, low, high, held.state[row]);
      for (Int at = row * stride; at < row * stride + value_size; at += LANES) {
        store(held.weighted + at, load(held.weighted + at) * shrink);
      }
    }
    each_even_run<RUN_ROWS>(rows, [&](Int row, auto count) FERRUM_LAMBDA {
      each_strip(value_size, [&](auto vectors, Int at, Int size) FERRUM_LAMBDA {
        add_values<count, vectors>(held.weighted + row * stride, held.scores[row], block, next, at, size);
      });
    });
  }

  template <int ROWS>
  void score(float* scores, const float* queries, const Block& block, const Block& next) const {
    for (Int key = 0; key < block.count; key += 4) {
      F32 totals[ROWS][4] = {};
      each_vector<Format::STEP>(key_size, [&](Int at, Int count) FERRUM_LAMBDA {
        F32 parts[ROWS];
        unrolled_for (int row = 0; row < ROWS; ++row) {
          parts[row] = in_register(load(queries + row * stride + at / Format::PER_WORD));
        }
        unrolled_for (int index = 0; index < 4; ++index) {
          if (at * sizeof(T) % CACHE_LINE == 0) prefetch_later(next.keys[key + index] + at);
          const F32 word = Format::words(block.keys[key + index] + at, count);
          unrolled_for (int row = 0; row < ROWS; ++row) {
            totals[row][index] = Format::add_products(totals[row][index], parts[row], word);
          }
        }
      });
      unrolled_for (int row = 0; row < ROWS; ++row) {
        write(scores + row * KEYS + key, sums(totals[row][0], totals[row][1], totals[row][2], totals[row][3]));
      }
    }
  }

  // Turns a row's scores from `low` to `high` into weights, and the others into zeros. Returns the factor by which
  // the weights of earlier keys shrink.
  float weigh(float* scores, Int row, const Block& block, int low, int high, Softmax& state) const {
    const float scale = scoring.softcap ? 1 : scoring.scale;  // the cap has applied it
    F32 row_max = splat(state.row_max), row_sum{}, logits[KEYS / LANES];
    unrolled_for (int at = 0; at < KEYS; at += LANES) {
      const I32 visible = (iota() + at >= low) & (iota() + at < high);
      logits[at / LANES] = visible ? load(scores + at) * scale : splat(-INF);
      if (scoring.mask && at < block.count) logits[at / LANES] += task.mask(row, block.start + at, block.count - at);
      row_max = max(logits[at / LANES], row_max);
    }
    row_max = reduce_lanes(row_max, larger);
    for (int at = 0; at < KEYS; at += LANES) {
      const F32 weight = exp_of_negative(logits[at / LANES] - row_max);
      store(scores + at, weight);
      row_sum += weight;
    }
    const float shrink = exp_of_negative(state.row_max - row_max)[0];
    state = {row_max[0], state.row_sum * shrink + sum(row_sum)};
    return shrink;
  }

  // For VECTORS vectors of each head from `start` on, each of `count` elements.
  template <int ROWS, int VECTORS>
  FERRUM_INLINE void add_values(float* weighted, const float* weights, const Block& block, const Block& next, Int start,
                         Int count) const {
    F32 totals[ROWS][VECTORS] = {};
    for (Int key = 0; key < block.count; ++key) {
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        if (vector * LANES * sizeof(T) % CACHE_LINE == 0) prefetch_later(next.values[key] + start + vector * LANES);
        const F32 value = in_register(load(block.values[key] + start + vector * LANES, count));
        unrolled_for (int row = 0; row < ROWS; ++row) totals[row][vector] += weights[row * KEYS + key] * value;
      }
    }
    unrolled_for (int row = 0; row < ROWS; ++row) {
      unrolled_for (int vector = 0; vector < VECTORS; ++vector) {
        float* to = weighted + row * stride + start + vector * LANES;
        store(to, load(to) + totals[row][vector]);
      }
    }
  }
};

}  // namespace ferrum::FERRUM_ISA
