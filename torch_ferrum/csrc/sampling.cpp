// Picks tokens from logits, as ops/sampling.py defines it, with no sort.
#include <cmath>

#include "activation.h"
#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {
namespace {

// The lowest index of the largest value, where NaN counts as largest.
template <class T>
Int index_of_largest(const T* values, Int size) {
  I32 has_nan{};
  const float top = reduce(size, -INF, larger, [&](Int at, Int count) FERRUM_LAMBDA {
    const F32 value = load(values + at, count);
    return has_nan |= value != value, value;
  });
  const float wanted = any(has_nan) ? __builtin_nanf("") : top;
  for (Int at = 0; at < size; at += LANES) {
    const F32 value = load(values + at, size - at);
    const I32 found = (value == wanted) | (value != value);
    if (!any(found)) continue;
    for (int lane = 0; lane < LANES; ++lane) {
      if (found[lane]) return at + lane;
    }
  }
  return 0;
}

template <class T>
void argmax(Tensor<Int> out, Tensor<const T> logits, bool reject_nan) {
  const Int size = logits.shape[1];
  parallel(logits.shape[0], size, [&](Int row) {
    const Int token = index_of_largest(logits.at(row), size);
    const float best = load(logits.at(row, token), 1)[0];
    *out.at(row) = reject_nan && best != best ? -1 : token;
  });
}

// Tokens rank by score, and by index on ties.
struct Token {
  float score;
  std::int32_t index;

  bool operator<(Token other) const { return score > other.score || (score == other.score && index < other.index); }
};

// Worse than every token that may be drawn, and better than the rest.
constexpr Token NO_LIMIT{-INF, -1};

// A search passes over a group of this many tokens after one look at its maxima, the largest score in each lane.
constexpr Int GROUP = 16 * LANES;

// One row's scores, padded to whole groups with -inf, which also marks the tokens that are never drawn.
struct Draw {
  const float *scores, *maxima;
  Int size;
  float temperature;
  std::uint64_t key;
  Token best = find_best();

  Token find_best() const {
    const Int group = index_of_largest(maxima, ceil_div(size, GROUP) * LANES) / LANES * GROUP;
    const Int index = group + index_of_largest(scores + group, GROUP);
    return {scores[index], std::int32_t(index)};
  }

  FERRUM_INLINE I32 ranks_before(Int at, Token limit) const {
    const F32 score = load(scores + at);
    return (score > limit.score) | ((score == limit.score) & (iota() + int(at) < limit.index));
  }

  // Calls `body(start, which)` for each vector that has tokens ranking before `limit`, which may change on the way.
  template <class Body>
  FERRUM_INLINE void each_before(const Token& limit, const Body& body) const {
    for (Int group = 0; group * GROUP < size; ++group) {
      if (!any(load(maxima + group * LANES) >= limit.score)) continue;
      for (Int at = group * GROUP; at < (group + 1) * GROUP; at += LANES) {
        if (const I32 which = ranks_before(at, limit); any(which)) body(at, which);
      }
    }
  }

  FERRUM_INLINE F32 tempered(Int at) const { return (load(scores + at) - best.score) / temperature; }
  double tempered(Token token) const { return (double(token.score) - best.score) / temperature; }

  // The best token after the k best. `kept` has room for `size` tokens.
  Token after_top(Int k, Token* kept) const {
    Token limit = NO_LIMIT;
    Int count = 0;
    const auto prune = [&] {
      std::nth_element(kept, kept + k, kept + count);
      limit = kept[k];
      count = k;
    };
    each_before(limit, [&](Int at, I32 which) FERRUM_LAMBDA {
      for (int lane = 0; lane < LANES; ++lane) {
        if (which[lane]) kept[count++] = {scores[at + lane], std::int32_t(at + lane)};
      }
      if (count > 2 * k + 32) prune();
    });
    if (count > k) prune();
    return limit;
  }

  // The sum of the weights of the tokens that rank before `limit`. The best one weighs 1.
  double mass_before(Token limit) const {
    double mass = 0;
    F32 recent{};
    int terms = 0;
    each_before(limit, [&](Int at, I32 which) FERRUM_LAMBDA {
      recent += which ? exp_of_negative(tempered(at)) : F32{};
      if (++terms % 16 == 0) mass += sum(recent), recent = F32{};
    });
    return mass + sum(recent);
  }

  // MurmurHash3's finalizer.
  template <class Bits>
  static FERRUM_INLINE Bits mix(Bits bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return bits ^ bits >> 16;
  }

  template <class Bits>
  FERRUM_INLINE Bits random_bits(Bits index) const {
    return mix(mix(index ^ std::uint32_t(key)) + std::uint32_t(key >> 32));
  }

  double noisy(Token token) const {
    const double uniform = std::min((random_bits<std::uint32_t>(token.index) + 0.5) * 0x1p-32, 1 - 0x1p-24);
    return tempered(token) - std::log(-std::log1p(-uniform));
  }

  // The token with the highest noisy score among those that rank before `limit`.
  Token winner_before(Token limit) const {
    Token winner = best;
    double record = noisy(best);
    each_before(limit, [&](Int at, I32 which) FERRUM_LAMBDA {
      // The noise is below -log(uniform), which rules out nearly every token without a logarithm.
      const F32 uniform = __builtin_convertvector(I32(random_bits(U32(iota() + int(at))) >> 1), F32) * 0x1p-31f;
      which &= 0.99f * uniform < exp_of_negative(min(tempered(at) - float(record), F32{}));
      if (!any(which)) return;
      for (int lane = 0; lane < LANES; ++lane) {
        if (!which[lane]) continue;
        const Token token{scores[at + lane], std::int32_t(at + lane)};
        if (const double value = noisy(token); value > record) record = value, winner = token;
      }
    });
    return winner;
  }

  // Each filter keeps a run of the best tokens. So if the winner fails one, the draw is among those ranking before it.
  Int token(Int top_k, float top_p, float min_p, Token* scratch) const {
    Token limit = 0 < top_k && top_k < size ? after_top(top_k, scratch) : NO_LIMIT;
    const double allowed_mass = top_p < 1 ? top_p * mass_before(limit) : 0;
    while (true) {
      limit = winner_before(limit);
      if (limit.index == best.index) return best.index;
      if (!(std::exp(tempered(limit)) < min_p) && (!(top_p < 1) || mass_before(limit) < allowed_mass)) {
        return limit.index;
      }
    }
  }
};

// SplitMix64.
std::uint64_t next_key(std::uint64_t& seed) {
  std::uint64_t key = seed += 0x9E3779B97F4A7C15;
  key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
  key = (key ^ key >> 27) * 0x94D049BB133111EB;
  return key ^ key >> 31;
}

FERRUM_INLINE F32 repeated(F32 score, I32 is_seen, float penalty) {
  if (!any(is_seen)) return score;  // as nearly always, which saves the division
  return is_seen ? (score > 0 ? score / penalty : score * penalty) : score;
}

template <class T>
void penalize(Tensor<float> out, Tensor<const T> logits, Tensor<const float> counts, Tensor<const float> frequency,
              Tensor<const float> presence, Tensor<const float> repetition, Tensor<const bool> seen) {
  parallel_pieces(logits.shape[0], logits.shape[1], [&](Int row, Int start, Int length) {
    const T* source = logits.at(row, start);
    const float* drawn = counts.at(row, start);
    const bool* marks = repetition && seen ? seen.at(row, start) : nullptr;
    const float each = *frequency.at(row), once = *presence.at(row), factor = marks ? *repetition.at(row) : 1;
    float* scores = out.at(row, start);
    each_vector(length, [&](Int at, Int count) FERRUM_LAMBDA {
      const F32 times = load(drawn + at, count);
      F32 score = load(source + at, count);
      if (marks) score = repeated(score, load(marks + at, count), factor);
      store(scores + at, fused(times, splat(-each), score) - (times > 0 ? splat(once) : F32{}), count);
    });
  });
}

// Returns whether a token that is not masked was NaN.
template <class T>
bool write_scores(float* scores, float* maxima, const T* logits, Int size, const bool* penalized, float penalty,
                  const bool* mask) {
  I32 has_nan{};
  std::fill(scores + size, scores + round_up(size, GROUP), -INF);
  for (Int start = 0; start < size; start += GROUP, maxima += LANES) {
    F32 lane_max = splat(-INF);
    each_vector(std::min(GROUP, size - start), [&](Int offset, Int count) FERRUM_LAMBDA {
      const Int at = start + offset;
      F32 score = load(logits + at, count);
      if (penalized) score = repeated(score, load(penalized + at, count), penalty);
      if (mask) score = load(mask + at, count) ? score : splat(-INF);
      score = first(score, count, -INF);
      has_nan |= score != score;
      score = max(score, splat(-INF));
      store(scores + at, score);
      lane_max = max(score, lane_max);
    });
    store(maxima, lane_max);
  }
  return any(has_nan);
}

template <class T>
void sample(Tensor<Int> out, Tensor<const T> logits, Tensor<std::uint64_t> seeds, Tensor<const float> temperature,
            Indices top_k, Tensor<const float> top_p, Tensor<const float> min_p, Tensor<const float> penalty,
            Tensor<bool> seen, Tensor<const bool> mask, bool reject_nan, Workspace& workspace) {
  constexpr Int MAX_WORKERS = 32;  // bounds the workspace
  const Int rows = logits.shape[0], size = logits.shape[1], padded = round_up(size, GROUP);
  const Int slots = std::min(rows, MAX_WORKERS);
  const Int maxima_count = padded / GROUP * LANES;
  float* floats = workspace.take<float>(slots * (padded + maxima_count));
  Token* scratch = workspace.take<Token>(top_k ? slots * size : 0);
  if (workspace.measuring) return;

  const Int workers = std::min<Int>(slots, thread_count());
  parallel(workers, rows / workers * size * 2, [&](Int worker) {
    float *scores = floats + worker * (padded + maxima_count), *maxima = scores + padded;
    for (Int row = worker; row < rows; row += workers) {
      const auto setting = [&](Tensor<const float> values, float absent) { return values ? *values.at(row) : absent; };
      const bool has_nan = write_scores(scores, maxima, logits.at(row), size, penalty ? seen.at(row) : nullptr,
                                        setting(penalty, 1), mask ? mask.at(row) : nullptr);
      const Draw draw{scores, maxima, size, setting(temperature, 1), next_key(*seeds.at(row))};
      Int token = draw.best.index;
      if (draw.best.score == -INF || (reject_nan && has_nan)) {
        token = -1;
      } else if (draw.temperature > 0 && draw.best.score < INF) {
        token = draw.token(top_k ? top_k(row) : 0, setting(top_p, 1), setting(min_p, 0),
                           top_k ? scratch + worker * size : nullptr);
      }
      *out.at(row) = token;
      if (seen && token >= 0) *seen.at(row, token) = true;
    }
  });
}

}  // namespace

FERRUM_KERNEL(argmax)
FERRUM_KERNEL(penalize)
FERRUM_KERNEL(sample)

}  // namespace ferrum::FERRUM_ISA
