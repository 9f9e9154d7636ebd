// The indexer of block-sparse attention.
#include "rope.h"
#include "team.h"

struct IndexerAppend {
  Rope rope;
  long qk_strides[2], key_strides[2], pooled_strides[2], blocks;
  int heads, block_size, ratio;
  bool wide_positions, wide_slots;
};

// A simdgroup to each head of each token. That of a key which completes its group leaves their mean in `means`.
template <typename T>
kernel void append_index_keys(constant IndexerAppend& s, device T* means, device T* q, const device T* qk,
                              const device int* positions, const device float* cos_sin, const device T* q_norm,
                              device T* keys, const device int* slots, uint3 at [[thread_position_in_grid]],
                              uint lane [[thread_index_in_simdgroup]]) {
  const long token = at.y, head = at.x / kLanes, size = s.rope.size, slot = load_index(slots, token, s.wide_slots);
  qk += token * s.qk_strides[0] + head * s.qk_strides[1];
  if (head < s.heads) {
    const Head<T> query = open_head(s.rope, qk, q_norm, true, lane);
    const long position = load_index(positions, token, s.wide_positions);
    q += (token * s.heads + head) * size;
    for (int d = lane; d < size; d += kLanes) q[d] = rotated_element(s.rope, query, cos_sin, position, d);
    return;
  }
  if (slot < 0 || slot >= s.blocks * s.block_size) return;
  keys += slot / s.block_size * s.key_strides[0] + slot % s.block_size * s.key_strides[1];
  for (int d = lane; d < size; d += kLanes) {
    keys[d] = qk[d];
    if (slot % s.ratio < s.ratio - 1) continue;
    float total = 0;
    for (long back = 0; back < s.ratio; ++back) {  // other simdgroups are still caching the group's new keys
      const bool is_new = back <= token && load_index(slots, token - back, s.wide_slots) == slot - back;
      total += float(is_new ? qk[d - back * s.qk_strides[0]] : keys[d - back * s.key_strides[1]]);
    }
    means[token * size + d] = T(total / float(s.ratio));
  }
}

// A simdgroup to each token.
template <typename T>
kernel void append_pooled_keys(constant IndexerAppend& s, const device T* means, const device int* positions,
                               const device float* cos_sin, const device T* k_norm, device T* pooled,
                               const device int* slots, uint3 at [[thread_position_in_grid]],
                               uint lane [[thread_index_in_simdgroup]]) {
  const long token = at.y, slot = load_index(slots, token, s.wide_slots);
  if (slot < 0 || slot >= s.blocks * s.block_size || slot % s.ratio < s.ratio - 1) return;
  const Head<T> mean = open_head(s.rope, means + token * s.rope.size, k_norm, true, lane);
  const long position = load_index(positions, token, s.wide_positions) - (s.ratio - 1);
  pooled += slot / s.block_size * s.pooled_strides[0] + slot % s.block_size / s.ratio * s.pooled_strides[1];
  for (int d = lane; d < s.rope.size; d += kLanes) pooled[d] = rotated_element(s.rope, mean, cos_sin, position, d);
}

struct Selection {
  long pooled_strides[2], table_stride, blocks;
  int tokens, sequences, heads, size, groups, per_block, ratio, top_k, slab_start;
  bool wide_table, wide_boundaries, wide_lengths, aligned;
};

// A token's row of the block table, and how many tokens there are up to it, or -1 if the batch is bad.
struct Query {
  int sequence, length;
};

// Every thread must call.
inline Query find_query(constant Selection& s, Team team, const device int* boundaries, const device int* lengths,
                        long token) {
  int begun = 0, faults = 0;
  for (long at = team.index; at <= s.sequences; at += team.size) {
    const long start = load_index(boundaries, at, s.wide_boundaries);
    const long end = at < s.sequences ? load_index(boundaries, at + 1, s.wide_boundaries) : long(s.tokens);
    begun += start <= token;
    faults += start > end || (at == 0 && start != 0);
  }
  const int sequence = team_sum(team, begun) - 1;
  if (team_sum(team, faults) > 0) return {0, -1};
  if (sequence == s.sequences) return {0, 0};
  const long length = load_index(lengths, sequence, s.wide_lengths);
  if (length < 0 || length > long(s.groups) * s.ratio) return {0, -1};
  return {sequence, int(max(length - (load_index(boundaries, sequence + 1, s.wide_boundaries) - 1 - token), 0L))};
}

// A group's place among all pooled keys, or -1.
inline int entry_of(constant Selection& s, const device int* table, Query query, int group) {
  const long block = load_index(table, query.sequence * s.table_stride + group / s.per_block, s.wide_table);
  return block >= 0 && block < s.blocks ? int(block * s.per_block + group % s.per_block) : -1;
}

// A token's threads take its groups in turn.
template <typename T>
kernel void score_groups(constant Selection& s, device float* scores, const device T* q, const device T* pooled,
                         const device int* table, const device int* boundaries, const device int* lengths,
                         uint3 at [[thread_position_in_grid]], uint3 threads [[threads_per_grid]],
                         uint3 size [[threads_per_threadgroup]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const long row = at.y, token = s.slab_start + row;
  const Query query = find_query(s, Team{scratch, index, size.x}, boundaries, lengths, token);
  const int whole = query.length / s.ratio;
  for (int group = at.x; group < whole && whole > s.top_k; group += threads.x) {
    const long entry = entry_of(s, table, query, group);
    float total = entry < 0 ? INFINITY : 0.0f;  // a bad block is picked, so that the result shows it
    for (int head = 0; head < s.heads && entry >= 0; ++head) {
      const device T* key =
          pooled + entry / s.per_block * s.pooled_strides[0] + entry % s.per_block * s.pooled_strides[1];
      const device T* own = q + (token * s.heads + head) * s.size;
      float4 products = 0;
      for (int d = 0; d < s.size; d += 4)
        products += load_floats(own + d, s.size - d, s.aligned) * load_floats(key + d, s.size - d, s.aligned);
      total += sum_of(products) > 0 ? sum_of(products) : 0.0f;
    }
    scores[row * s.groups + group] = total;
  }
}

// The sum over the threads before this one. Every thread must call.
inline int sum_before(threadgroup int* values, uint index, int value) {
  values[index] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  int total = 0;
  for (uint at = 0; at < index; ++at) total += values[at];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return total;
}

// A threadgroup to each token, and a thread to a run of its groups. Scores are not negative, so their bits sort as they
// do.
template <typename Bits>
kernel void pick_groups(constant Selection& s, device int* picked, device int* picked_lengths,
                        const device Bits* scores, const device int* table, const device int* boundaries,
                        const device int* lengths, uint3 at [[thread_position_in_grid]],
                        uint3 size [[threads_per_threadgroup]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  threadgroup int counts[kMaxSimdgroups * kLanes];
  const Team team = {scratch, index, size.x};
  const long row = at.y, token = s.slab_start + row;
  const Query query = find_query(s, team, boundaries, lengths, token);
  const int whole = max(query.length, 0) / s.ratio, rest = max(query.length, 0) % s.ratio, count = min(whole, s.top_k);
  const int run = (whole + size.x - 1) / size.x, start = min(int(index) * run, whole), end = min(start + run, whole);
  scores += row * s.groups;
  picked += token * (s.top_k + 1);

  Bits least = 0;
  for (int bit = 30, reached = whole; bit >= 0 && reached > s.top_k; --bit) {
    int found = 0;
    for (int group = start; group < end; ++group) found += scores[group] >= (least | Bits(1) << bit);
    found = team_sum(team, found);
    if (found >= s.top_k) least |= Bits(1) << bit, reached = found;
  }
  int better = 0, tied = 0;
  for (int group = start; group < end; ++group) {
    const Bits score = whole > s.top_k ? scores[group] : Bits(0);
    better += score > least, tied += score == least;
  }
  const int ties = s.top_k - team_sum(team, better);
  better = sum_before(counts, index, better), tied = sum_before(counts, index, tied);
  for (int group = start; group < end; ++group) {
    const Bits score = whole > s.top_k ? scores[group] : Bits(0);
    if (score > least || (score == least && tied < ties))
      picked[better + min(tied, ties)] = entry_of(s, table, query, group);
    better += score > least, tied += score == least;
  }
  for (int spare = count + index; spare <= s.top_k; spare += size.x)
    picked[spare] = spare == count && rest > 0 ? entry_of(s, table, query, whole) : 0;
  if (index == 0) picked_lengths[token] = query.length < 0 ? -1 : count * s.ratio + rest;
}
