#include "kv_cache.h"

constant constexpr int kMaxHeadSize = 576;

struct Append {
  Cache k_cache, v_cache;
  long k_strides[2], v_strides[2];
  long blocks;
  int block_size, size, value_size;
  bool wide_slots;
};

template <typename T, typename Cached>
inline void append_head(constant Cache& cache, device Cached* to, const device T* from, int size, int lane) {
  T values[kMaxHeadSize / kLanes];
  UNROLLED for (int i = 0; i < kMaxHeadSize / kLanes; ++i)
    values[i] = lane + i * kLanes < size ? from[lane + i * kLanes] : T(0);
  store_head(cache, to, values, size, lane);
}

// A simdgroup to each head of each token.
template <typename T, typename Cached>
kernel void append_tokens(constant Append& s, const device T* k, const device T* v, device Cached* k_cache,
                          device Cached* v_cache, const device int* slots, uint3 at [[thread_position_in_grid]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const long token = at.y, number = load_index(slots, token, s.wide_slots);
  if (number < 0 || number >= s.blocks * s.block_size) return;
  const Slot slot = {number / s.block_size, int(number % s.block_size), true};
  const int head = at.x / kLanes;
  k += token * s.k_strides[0] + head * s.k_strides[1];
  v += token * s.v_strides[0] + head * s.v_strides[1];
  append_head(s.k_cache, k_cache + entry(s.k_cache, slot, head), k, s.size, lane);
  append_head(s.v_cache, v_cache + entry(s.v_cache, slot, head), v, s.value_size, lane);
}
