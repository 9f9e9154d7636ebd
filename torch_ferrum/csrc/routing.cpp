// The choice of each token's experts.
#include <cmath>
#include <span>

#include "activation.h"
#include "norm.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int MAX_EXPERTS = 4096, MAX_GROUPS = 32;  // as in ops/experts.py
constexpr float TAKEN = __builtin_nanf("");

// Finds the first of the largest values, and marks it as TAKEN.
Int take_largest(float* values, Int size) {
  F32 best = splat(-INF);
  for (Int at = 0; at < size; at += LANES) best = max(load(values + at), best);
  const float largest = max(best);
  Int index = 0;
  while (!any(load(values + index) == largest)) index += LANES;
  while (values[index] != largest) ++index;
  values[index] = TAKEN;
  return index;
}

void choose_none(Tensor<float> weights, Tensor<std::int32_t> ids, Int token) {
  std::fill_n(weights.at(token), ids.shape[1], 0.f);
  std::fill_n(ids.at(token), ids.shape[1], -1);
}

template <class T>
void top_k_softmax(Tensor<float> weights, Tensor<std::int32_t> ids, Tensor<const T> logits, Untyped expert_scales,
                   bool renormalize) {
  const Int experts = logits.shape[1], top_k = ids.shape[1];
  parallel(logits.shape[0], experts * (top_k + 4), [&](Int token) {
    const T* from = logits.at(token);
    float* kept = weights.at(token);
    alignas(F32) float values[MAX_EXPERTS], exponentials[MAX_EXPERTS];
    const float top = reduce(experts, -INF, larger, [&](Int at, Int count) FERRUM_LAMBDA {
      const F32 value = first(load(from + at, count), count, -INF);
      return store(values + at, value), value;
    });
    const float total = reduce(experts, 0, plus, [&](Int at, Int) FERRUM_LAMBDA {
      const F32 value = exp_of_negative(load(values + at) - top);
      return store(exponentials + at, value), value;
    });
    if (total != total) return choose_none(weights, ids, token);
    double kept_total = 0;
    for (Int slot = 0; slot < top_k; ++slot) {
      *ids.at(token, slot) = take_largest(values, experts);
      kept_total += kept[slot] = exponentials[*ids.at(token, slot)];
    }
    for (Int slot = 0; slot < top_k; ++slot) kept[slot] /= renormalize ? float(kept_total) : total;
    if (!expert_scales) return;
    NormWeight<T>(expert_scales).visit([&](const auto* scales) {
      for (Int slot = 0; slot < top_k; ++slot) kept[slot] *= load(scales + *ids.at(token, slot), 1)[0];
    });
  });
}

// Marks the experts of all other groups as TAKEN.
void keep_top_groups(float* merits, Int experts, Int groups, Int top_groups) {
  const Int size = experts / groups;
  alignas(F32) float sums[MAX_GROUPS];
  std::fill_n(sums, MAX_GROUPS, TAKEN);
  for (Int group = 0; group < groups; ++group) {
    float best = -INF, second = -INF;
    for (const float merit : std::span(merits + group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    sums[group] = std::fmax(best + second, -INF);  // opposite infinities must not look TAKEN
  }
  for (Int count = 0; count < top_groups; ++count) take_largest(sums, groups);
  for (Int group = 0; group < groups; ++group) {
    if (sums[group] == sums[group]) std::fill_n(merits + group * size, size, TAKEN);
  }
}

template <class T>
void top_k_sigmoid(Tensor<float> weights, Tensor<std::int32_t> ids, Tensor<const T> logits, Tensor<const float> bias,
                   bool renormalize, Int groups, Int top_groups, float scale) {
  const Int experts = logits.shape[1], top_k = ids.shape[1];
  parallel(logits.shape[0], experts * (top_k + 4), [&](Int token) {
    float* kept = weights.at(token);
    alignas(F32) float scores[MAX_EXPERTS], merits[MAX_EXPERTS];
    bool has_nan = false;
    each_vector(experts, [&](Int at, Int count) FERRUM_LAMBDA {
      const F32 score = activate(Activation::sigmoid, load(logits.at(token, at), count));
      const F32 merit = bias ? score + load(bias.at(at), count) : score;
      has_nan |= any(merit != merit);
      store(scores + at, score), store(merits + at, first(merit, count, TAKEN));
    });
    if (has_nan) return choose_none(weights, ids, token);
    if (top_groups < groups) keep_top_groups(merits, experts, groups, top_groups);
    double total = 1e-20;
    for (Int slot = 0; slot < top_k; ++slot) {
      *ids.at(token, slot) = take_largest(merits, experts);
      total += kept[slot] = scores[*ids.at(token, slot)];
    }
    for (Int slot = 0; slot < top_k; ++slot) kept[slot] *= renormalize ? scale / total : scale;
  });
}

}  // namespace

FERRUM_KERNEL(top_k_softmax)
FERRUM_KERNEL(top_k_sigmoid)

}  // namespace ferrum::FERRUM_ISA
