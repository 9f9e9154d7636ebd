#include "rope.h"

struct QkvRope {
  Rope rope;
  long qkv_strides[2];
  int heads, kv_heads;
  bool wide_positions;
};

// A simdgroup to each head of each token.
template <typename T>
kernel void unpack_and_rotate(constant QkvRope& s, device T* q, device T* k, device T* v, const device T* qkv,
                              const device int* positions, const device float* cos_sin, const device T* q_norm,
                              const device T* k_norm, uint3 at [[thread_position_in_grid]],
                              uint lane [[thread_index_in_simdgroup]]) {
  const long token = at.y;
  const int source = at.x / kLanes, kv_head = source - s.heads, size = s.rope.size;
  const bool value_is_key = kv_head >= s.kv_heads && s.rope.kv_parts == 1;
  qkv += token * s.qkv_strides[0] + (value_is_key ? source - s.kv_heads : source) * s.qkv_strides[1];
  if (kv_head >= s.kv_heads) {
    const float scale = open_head(s.rope, qkv, k_norm, s.rope.norms_v, lane).scale;
    v += (token * s.kv_heads + kv_head - s.kv_heads) * size;
    for (int d = lane; d < size; d += kLanes) v[d] = T(float(qkv[d]) * scale);
    return;
  }
  const bool is_query = kv_head < 0;
  Head<T> head = open_head(s.rope, qkv, is_query ? q_norm : k_norm, is_query ? s.rope.norms_q : s.rope.norms_k, lane);
  device T* out = is_query ? q + (token * s.heads + source) * size : k + (token * s.kv_heads + kv_head) * size;
  const long position = load_index(positions, token, s.wide_positions);
  if (is_query) head.scale *= query_growth(s.rope, position);
  for (int d = lane; d < size; d += kLanes) out[d] = rotated_element(s.rope, head, cos_sin, position, d);
}
