// Attention for one token at a time, which is bound by reading the keys and values.
#include "attention.h"

// A threadgroup serves this many query heads of one GQA group: one to a simdgroup at first, then one to a vector's
// element.
constant constexpr int kHeads = 4;

// Over each run of `kWidth` lanes.
template <int kWidth>
inline float4 sum_over_lanes(float4 values) {
  if (kWidth == kLanes) return simd_sum(values);
  UNROLLED for (int distance = kWidth / 2; distance > 0; distance /= 2)
    values += simd_shuffle_xor(values, ushort(distance));
  return values;
}

// `kSize` and `kValueSize` are the head sizes, rounded up.
// A walker is the lanes that share a key; each runs a softmax of its own.
// With `rotates`, the token's key and value may follow its queries, and go into the cache first.
template <typename T, typename Cached, int kSize, int kValueSize>
kernel void attend_token(constant Attention& s, device T* out, device float* lse, device float* partial,
                         const device T* q, device Cached* k_cache, device Cached* v_cache, const device int* table,
                         const device int* starts, const device int* lengths, const device T* mask,
                         const device T* sinks, const device float* cos_sin, const device T* q_norm,
                         const device T* k_norm, uint3 group [[threadgroup_position_in_grid]],
                         uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]]) {
  constexpr int kWidth = kSize < 4 * kLanes ? kSize / 4 : kLanes;
  constexpr int kQuads = kSize / 4 / kWidth, kValueQuads = (kValueSize / 4 + kWidth - 1) / kWidth;
  constexpr int kWalkers = kAttentionThreads / kWidth;
  threadgroup float4 shared_quads[kWalkers * kSize / 4];  // the queries, and at the end each head's sums
  threadgroup float4 row_maxes[kWalkers];
  threadgroup float4 row_sums[kWalkers];
  threadgroup float* shared = reinterpret_cast<threadgroup float*>(shared_quads);
  const int lane = index % kLanes, simdgroup = index / kLanes, walker = index / kWidth, place = index % kWidth;
  const int parts = (s.group + kHeads - 1) / kHeads, kv_heads = groups.x / parts, split = group.y;
  const int kv_head = group.x / parts, first_head = kv_head * s.group + group.x % parts * kHeads;
  const int heads = min(kHeads, (kv_head + 1) * s.group - first_head);

  Tile tile = find_tile(s, starts, lengths, group.z, 1, 1, lane);
  const int token = tile.first_token + int(tile.first_row), newest = tile.length - 1;
  const Keys keys = split_keys(s, visible_keys(s, tile, token), split, kWalkers);
  const bool rotates = s.rotates && newest >= 0, appends = rotates && s.rope.kv_parts > 0;
  if (rotates && newest >= s.rope.positions) tile.sound = false;

  const device T* query = q + query_offset(s.q_strides, tile, token, first_head + min(simdgroup, heads - 1));
  Head<T> head = open_head(s.rope, query, q_norm, s.rope.norms_q, lane);
  if (rotates) head.scale *= query_growth(s.rope, newest);
  for (int d = lane; d < kSize; d += kLanes) {
    const T value = d >= s.size ? T(0) : rotates ? rotated_element(s.rope, head, cos_sin, newest, d) : query[d];
    shared[simdgroup * kSize + d] = float(value);
  }
  // Each threadgroup that reads the new entry writes it itself, with the same bits as any other.
  if (appends && tile.sound && simdgroup == 0 && keys.start <= newest && newest < keys.end) {
    const Slot slot = find_slot(s, table, tile, newest);
    const device T* key = q + query_offset(s.q_strides, tile, token, kv_heads * s.group + kv_head);
    const Head<T> key_head = open_head(s.rope, key, k_norm, s.rope.norms_k, lane);
    const device T* value = key + (s.rope.kv_parts - 1) * kv_heads * s.q_strides[2];
    const float value_scale = open_head(s.rope, value, k_norm, s.rope.norms_v, lane).scale;
    T new_key[kSize / kLanes], new_value[kSize / kLanes];
    UNROLLED for (int i = 0; i < kSize / kLanes; ++i) {
      const int d = lane + i * kLanes;
      new_key[i] = d < s.size ? rotated_element(s.rope, key_head, cos_sin, newest, d) : T(0);
      new_value[i] = d < s.size ? T(float(value[d]) * value_scale) : T(0);
    }
    if (slot.exists) {
      store_head(s.k_cache, k_cache + entry(s.k_cache, slot, kv_head), new_key, s.size, lane);
      store_head(s.v_cache, v_cache + entry(s.v_cache, slot, kv_head), new_value, s.size, lane);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);

  float4 queries[kHeads][kQuads], sums[kHeads][kValueQuads];
  long mask_rows[kHeads];
  UNROLLED for (int h = 0; h < kHeads; ++h) {
    mask_rows[h] = query_offset(s.mask_strides, tile, token, first_head + min(h, heads - 1));
    UNROLLED for (int i = 0; i < kQuads; ++i)
      queries[h][i] = shared_quads[h * kSize / 4 + i * kWidth + place];
    UNROLLED for (int i = 0; i < kValueQuads; ++i)
      sums[h][i] = 0;
  }
  float4 row_max = kLowest, row_sum = tile.sound ? 0.0f : NAN;
  for (int first = keys.start; first < keys.end; first += kWalkers) {
    const bool wanted = first + walker < keys.end;
    const Slot slot = find_slot(s, table, tile, wanted ? first + walker : first);
    const bool present = wanted && slot.exists;
    float4 scores = slot.exists ? 0.0f : NAN, values[kValueQuads];
    UNROLLED for (int i = 0; i < kQuads; ++i) {
      const int d = 4 * (i * kWidth + place);
      const float4 key =
          load_cached(s.k_cache, k_cache + entry(s.k_cache, slot, kv_head), d, present * s.size, s.aligned);
      if (i < kValueQuads)
        values[i] =
            load_cached(s.v_cache, v_cache + entry(s.v_cache, slot, kv_head), d, present * s.output.size, s.aligned);
      UNROLLED for (int h = 0; h < kHeads; ++h)
        scores[h] += dot(queries[h][i], key);
    }
    scores = sum_over_lanes<kWidth>(scores);
    UNROLLED for (int h = 0; h < kHeads; ++h)
      scores[h] = wanted ? logit(s, mask, mask_rows[h] + first + walker, scores[h]) : -INFINITY;
    const float4 higher = max(row_max, scores), decay = fast::exp(row_max - higher),
                 weights = fast::exp(scores - higher);
    row_max = higher;
    row_sum = row_sum * decay + weights;
    UNROLLED for (int h = 0; h < kHeads; ++h) {
      UNROLLED for (int i = 0; i < kValueQuads; ++i)
        sums[h][i] = sums[h][i] * decay[h] + weights[h] * values[i];
    }
  }

  if (place == 0) {
    row_maxes[walker] = row_max;
    row_sums[walker] = row_sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float4 joint_max = row_max, joint_sum = 0;
  for (int other = 0; other < kWalkers; ++other) joint_max = max(joint_max, row_maxes[other]);
  for (int other = 0; other < kWalkers; ++other) joint_sum += row_sums[other] * fast::exp(row_maxes[other] - joint_max);
  const float4 share = fast::exp(row_max - joint_max);
  UNROLLED for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    UNROLLED for (int i = 0; i < kValueQuads; ++i)
      shared_quads[walker * kSize / 4 + i * kWidth + place] = sums[h][i] * share[h];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const long row = query_offset(s.out_strides, tile, token, first_head + h);
    for (int d = index; d < s.output.size; d += kAttentionThreads) {
      float sum = 0;
      for (int other = 0; other < kWalkers; ++other) sum += shared[other * kSize + d];
      store_result(s.output, out, lse, partial, sinks, row, split, d, {sum, joint_max[h], joint_sum[h]});
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
