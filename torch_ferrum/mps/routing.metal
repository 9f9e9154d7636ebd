// The choice of each token's experts, with a simdgroup to a token.
#include "activation.h"

struct Routing {
  long logits_stride;
  int experts, top_k, groups, top_groups;
  float scale;
  bool renormalize, has_vector, float_vector;  // the vector is softmax's scales or sigmoid's bias
};

// A place in an order that runs from the largest value down, and from the lowest id up among equals.
struct Ranked {
  float value;
  int id;
};

inline bool follows(Ranked later, Ranked earlier) {
  return later.value < earlier.value || (later.value == earlier.value && later.id > earlier.id);
}

inline Ranked none() { return {-INFINITY, INT_MAX}; }

inline Ranked first_of_lanes(Ranked own) {
  const float value = simd_max(own.value);
  return {value, simd_min(own.value == value ? own.id : INT_MAX)};
}

// `Rule` tells whether an expert may be picked, its merit, and its weight. Each round finds the expert that follows the
// last one found. Returns the sum of the weights.
template <typename Rule>
inline float choose(constant Routing& s, Rule rule, device float* weights, device int* ids, int lane) {
  Ranked last = {INFINITY, -1};
  float total = 0;
  for (int slot = 0; slot < s.top_k; ++slot) {
    Ranked best = none();
    for (int expert = lane; expert < s.experts; expert += kLanes) {
      const Ranked own = {rule.merit(expert), expert};
      if (rule.allows(expert) && follows(own, last) && follows(best, own)) best = own;
    }
    last = first_of_lanes(best);
    const float weight = rule.weight(last.id);
    total += weight;
    if (slot % kLanes == lane) {
      weights[slot] = weight;
      ids[slot] = last.id;
    }
  }
  return total;
}

inline void choose_none(constant Routing& s, device float* weights, device int* ids, int lane) {
  for (int slot = lane; slot < s.top_k; slot += kLanes) {
    weights[slot] = 0;
    ids[slot] = -1;
  }
}

template <typename T>
struct BySoftmax {
  const device T* logits;
  float top;

  bool allows(int) const { return true; }
  float merit(int expert) const { return float(logits[expert]); }
  float weight(int expert) const { return exp(merit(expert) - top); }
};

template <typename T>
kernel void choose_by_softmax(constant Routing& s, device float* weights, device int* ids, const device T* logits,
                              const device T* scales, uint3 at [[thread_position_in_grid]],
                              uint lane [[thread_index_in_simdgroup]]) {
  weights += long(at.y) * s.top_k;
  ids += long(at.y) * s.top_k;
  BySoftmax<T> rule = {logits + at.y * s.logits_stride, -INFINITY};
  for (int expert = lane; expert < s.experts; expert += kLanes) rule.top = max(rule.top, rule.merit(expert));
  rule.top = simd_max(rule.top);
  float total = 0;
  for (int expert = lane; expert < s.experts; expert += kLanes) total += rule.weight(expert);
  total = simd_sum(total);
  if (isnan(total)) return choose_none(s, weights, ids, lane);

  const float kept_total = choose(s, rule, weights, ids, lane);
  for (int slot = lane; slot < s.top_k; slot += kLanes) {
    weights[slot] /= s.renormalize ? kept_total : total;
    if (s.has_vector) weights[slot] *= load_gains(scales, s.float_vector, ids[slot], 1, false).x;
  }
}

template <typename T>
struct BySigmoid {
  const device T* logits;
  const device float* bias;
  bool has_bias;
  int group_size;
  uint kept_groups;  // a bit for each

  bool allows(int expert) const { return (kept_groups >> (expert / group_size) & 1) != 0; }
  float merit(int expert) const { return weight(expert) + (has_bias ? bias[expert] : 0.0f); }
  float weight(int expert) const { return activate(kSigmoid, float(logits[expert])); }
};

// A lane to a group.
template <typename T>
inline uint top_groups(constant Routing& s, BySigmoid<T> rule, int lane) {
  float best = -INFINITY, second = -INFINITY;
  for (int at = 0; at < rule.group_size && lane < s.groups; ++at) {
    const float merit = rule.merit(lane * rule.group_size + at);
    second = max(second, min(best, merit));
    best = max(best, merit);
  }
  Ranked own = {max(best + second, -INFINITY), lane};
  uint kept = 0;
  for (int count = 0; count < s.top_groups; ++count) {
    const int group = first_of_lanes(own).id;
    kept |= 1u << group;
    if (group == lane) own = none();
  }
  return kept;
}

template <typename T>
kernel void choose_by_sigmoid(constant Routing& s, device float* weights, device int* ids, const device T* logits,
                              const device float* bias, uint3 at [[thread_position_in_grid]],
                              uint lane [[thread_index_in_simdgroup]]) {
  weights += long(at.y) * s.top_k;
  ids += long(at.y) * s.top_k;
  BySigmoid<T> rule = {logits + at.y * s.logits_stride, bias, s.has_vector, s.experts / s.groups, ~0u};
  float nans = 0;
  for (int expert = lane; expert < s.experts; expert += kLanes) nans += float(isnan(rule.merit(expert)));
  if (simd_sum(nans) > 0) return choose_none(s, weights, ids, lane);

  if (s.top_groups < s.groups) rule.kept_groups = top_groups(s, rule, lane);
  const float total = choose(s, rule, weights, ids, lane) + 1e-20f;
  for (int slot = lane; slot < s.top_k; slot += kLanes)
    weights[slot] = (s.renormalize ? weights[slot] / total : weights[slot]) * s.scale;
}
