// The steps around attention in MLA.
#include "rope.h"

constant constexpr int kTokensPerThread = 4;

struct HeadProduct {
  long x_strides[2], weight_strides[3];
  int tokens, heads, columns, K;
  bool x_aligned, weight_aligned;
};

// A thread to one column of a head, for a few tokens.
template <typename T>
kernel void multiply_heads(constant HeadProduct& s, device T* out, const device T* x, const device T* weight,
                           uint2 at [[thread_position_in_grid]]) {
  const long head = at.x / s.columns, column = at.x % s.columns, first = long(at.y) * kTokensPerThread;
  x += head * s.x_strides[1];
  weight += head * s.weight_strides[0] + column * s.weight_strides[1];
  float4 sums[kTokensPerThread] = {};
  for (int k = 0; k < s.K; k += 4) {
    const float4 factors =
        load_floats(weight + k * s.weight_strides[2], s.K - k, s.weight_aligned, s.weight_strides[2]);
    UNROLLED for (int i = 0; i < kTokensPerThread; ++i) {
      if (first + i < s.tokens)
        sums[i] += factors * load_floats(x + (first + i) * s.x_strides[0] + k, s.K - k, s.x_aligned);
    }
  }
  UNROLLED for (int i = 0; i < kTokensPerThread; ++i) {
    if (first + i < s.tokens) out[((first + i) * s.heads + head) * s.columns + column] = T(sum_of(sums[i]));
  }
}

struct LatentAppend {
  Rope norm, rope;  // over the latent, and over the part that turns
  long rope_strides[2], latent_stride, cache_strides[2], blocks;
  int heads, block_size;
  bool wide_positions, wide_slots;
};

// A token has a simdgroup for each head, and then one for its latent.
template <typename T>
kernel void append_latents(constant LatentAppend& s, device T* out, const device T* q, const device T* q_rope,
                           const device T* latents, const device int* positions, const device float* cos_sin,
                           const device T* norm_weight, device T* cache, const device int* slots,
                           uint3 at [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const long token = at.y, head = at.x / kLanes, row = token * s.heads + head, rank = s.norm.size;
  const long position = load_index(positions, token, s.wide_positions), slot = load_index(slots, token, s.wide_slots);
  const bool is_query = head < s.heads;
  if (!is_query && (slot < 0 || slot >= s.blocks * s.block_size)) return;
  latents += token * s.latent_stride;
  device T* to = is_query ? out + row * (rank + s.rope.size)
                          : cache + slot / s.block_size * s.cache_strides[0] + slot % s.block_size * s.cache_strides[1];
  const device T* turning = is_query ? q_rope + token * s.rope_strides[0] + head * s.rope_strides[1] : latents + rank;
  const Head<T> kept = open_head(s.norm, is_query ? q + row * rank : latents, norm_weight, !is_query, lane);
  const Head<T> turned = open_head(s.rope, turning, norm_weight, false, lane);
  for (int d = lane; d < rank; d += kLanes) to[d] = T(normed_element(kept, d));
  for (int d = lane; d < s.rope.size; d += kLanes) to[rank + d] = rotated_element(s.rope, turned, cos_sin, position, d);
}
