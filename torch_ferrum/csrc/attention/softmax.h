// The online softmax of one row.
#pragma once

#include <algorithm>

#include "activation.h"

namespace ferrum::FERRUM_ISA {

// A row's output is its weighted values divided by `row_sum`.
struct Softmax {
  float row_max = -__FLT_MAX__;  // finite, so that no difference is -inf minus -inf
  float row_sum = 0;

  // The factors that bring two sets of weighted values to a common row max.
  struct Rescaling {
    float own, other;
  };

  FERRUM_INLINE Rescaling join(Softmax other) {
    const float highest = std::max(row_max, other.row_max);
    const F32 factors = exp_of_negative((iota() == 0 ? splat(row_max) : splat(other.row_max)) - highest);
    *this = {highest, factors[0] * row_sum + factors[1] * other.row_sum};
    return {factors[0], factors[1]};
  }

  // Also adds the other's weighted values to `weighted`, which holds whole vectors. Inlined, it could
  // round in another way at each place.
  FERRUM_NOINLINE void join(float* weighted, Softmax other, const float* other_weighted, Int size) {
    const Rescaling factor = join(other);
    each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
      store(weighted + at, factor.own * load(weighted + at) + factor.other * load(other_weighted + at, count));
    });
  }

  // One logit, such as a sink or the log-sum-exp of other keys.
  static Softmax of(float logit) { return logit == -INF ? Softmax{} : Softmax{logit, 1}; }

  float normalizer() const { return row_sum == 0 ? 0 : 1 / row_sum; }
  float log_sum_exp() const { return row_max + __builtin_logf(row_sum); }
};

}  // namespace ferrum::FERRUM_ISA
