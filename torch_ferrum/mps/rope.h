// The per-head norm and the rotation, shared by qk_norm_rope and decode_attention.
#include "common.h"

struct Rope {
  long positions;
  int size, rotary_dim, q_growth_step;
  int kv_parts;  // runs of KV heads after the queries. The last holds the values
  float eps, q_growth;
  bool interleaved, norms_q, norms_k, norms_v, float_norms;
};

template <typename T>
struct Head {
  const device T* values;
  const device T* weight;
  float scale;
  bool normed, float_weight;
};

// All lanes of a simdgroup must call.
template <typename T>
inline Head<T> open_head(constant Rope& rope, const device T* values, const device T* weight, bool normed, int lane) {
  if (!normed) return {values, weight, 1.0f, false, false};
  float squares = 0;
  for (int d = lane; d < rope.size; d += kLanes) squares += float(values[d]) * float(values[d]);
  return {values, weight, rsqrt(simd_sum(squares) / float(rope.size) + rope.eps), true, rope.float_norms};
}

template <typename T>
inline float normed_element(Head<T> head, int d) {
  const float scaled = float(head.values[d]) * head.scale;
  return !head.normed ? scaled : scaled * load_gains(head.weight, head.float_weight, d, 1, false).x;
}

inline float query_growth(constant Rope& rope, long position) {
  return rope.q_growth == 0 ? 1.0f : 1 + rope.q_growth * log(float(1 + position / rope.q_growth_step));
}

// NaN for a position outside the table.
template <typename T>
inline T rotated_element(constant Rope& rope, Head<T> head, const device float* cos_sin, long position, int d) {
  if (position < 0 || position >= rope.positions) return T(NAN);
  const float own = normed_element(head, d);
  if (d >= rope.rotary_dim) return T(own);
  const int pairs = rope.rotary_dim / 2, distance = rope.interleaved ? 1 : pairs;
  const bool second = rope.interleaved ? d % 2 == 1 : d >= pairs;
  const float partner = second ? normed_element(head, d - distance) : -normed_element(head, d + distance);
  cos_sin += position * rope.rotary_dim + (rope.interleaved ? d / 2 : second ? d - pairs : d);
  return T(own * cos_sin[0] + partner * cos_sin[pairs]);
}
