// Attention for many queries, on simdgroup matrices; and the merges of split-KV and of two results.
#include "attention.h"
#include "fragments.h"

// A tile's rows run through the heads of a GQA group, then through the tokens, so all of them share their keys.
constant constexpr int kTileRows = 32;

// `kSize` and `kValueSize` are the head sizes, rounded up. Each simdgroup keeps 8 rows' queries and sums in registers.
template <typename T, typename Cached, int kSize, int kValueSize>
kernel void attend_tile(constant Attention& s, device T* out, device float* lse, device float* partial,
                        const device T* q, const device Cached* k_cache, const device Cached* v_cache,
                        const device int* table, const device int* starts, const device int* lengths,
                        const device T* mask, const device T* sinks, uint3 group [[threadgroup_position_in_grid]],
                        uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]]) {
  constexpr int kKeys = kSize <= 128 ? 32 : kSize <= 256 ? 16 : 8;
  constexpr int kStride = kSize + 8;  // the padding spreads rows over the memory banks
  constexpr int kLoaders = kAttentionThreads / kKeys;
  threadgroup vec<T, 4> quads[kKeys * kStride / 4];  // the keys of a step, then its values
  const threadgroup T* staged = reinterpret_cast<const threadgroup T*>(quads);
  const int lane = index % kLanes, column = fragment_column(lane), kv_head = group.x, split = group.y;

  // The last queries see the most keys, so they go first.
  const Tile tile = find_tile(s, starts, lengths, groups.z - 1 - group.z, kTileRows, s.group, lane);
  const long last_row = min(long(tile.end_token - tile.first_token) * s.group, tile.first_row + kTileRows) - 1;
  if (last_row < tile.first_row) return;
  const long own_row = tile.first_row + index / kLanes * 8 + fragment_row(lane), row = min(own_row, last_row);
  const int token = tile.first_token + int(row / s.group), head = kv_head * s.group + int(row % s.group);
  const Keys visible = visible_keys(s, tile, token);
  const long mask_row = query_offset(s.mask_strides, tile, token, head);
  const Keys needed = {visible_keys(s, tile, tile.first_token + int(tile.first_row / s.group)).start,
                       visible_keys(s, tile, tile.first_token + int(last_row / s.group)).end};
  const Keys keys = split_keys(s, needed, split, kKeys);

  Fragment<T> queries[kSize / 8];
  Fragment<float> sums[kValueSize / 8];
  q += query_offset(s.q_strides, tile, token, head);
  UNROLLED for (int part = 0; part < kSize / 8; ++part) {
    const int d = 8 * part + column;
    UNROLLED for (int i = 0; i < 2; ++i)
      queries[part].thread_elements()[i] = d + i < s.size ? q[d + i] : T(0);
  }
  UNROLLED for (int part = 0; part < kValueSize / 8; ++part)
    sums[part] = zero_fragment();
  float row_max = kLowest, row_sum = tile.sound ? 0.0f : NAN;

  const int loaded_key = index / kLoaders, first_loaded = index % kLoaders * 4;
  threadgroup vec<T, 4>* loaded = quads + loaded_key * kStride / 4;
  for (int first = keys.start; first < keys.end; first += kKeys) {
    const bool wanted = first + loaded_key < keys.end;
    const Slot slot = find_slot(s, table, tile, wanted ? first + loaded_key : first);
    const bool present = wanted && slot.exists;

    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLLED for (int step = 0; step < kSize; step += 4 * kLoaders) {
      const int d = step + first_loaded;
      const float4 key =
          load_cached(s.k_cache, k_cache + entry(s.k_cache, slot, kv_head), d, present * s.size, s.aligned);
      loaded[d / 4] = rounded<T>(slot.exists ? key : float4(NAN));  // spoils exactly the rows that see a missing block
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Fragment<float> products[kKeys / 8];
    UNROLLED for (int n = 0; n < kKeys / 8; ++n)
      products[n] = zero_fragment();
    UNROLLED for (int part = 0; part < kSize / 8; ++part) {
      UNROLLED for (int n = 0; n < kKeys / 8; ++n) {
        Fragment<T> some_keys;
        simdgroup_load(some_keys, staged + 8 * n * kStride + 8 * part, kStride, ulong2(0), true);
        simdgroup_multiply_accumulate(products[n], queries[part], some_keys, products[n]);
      }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLLED for (int step = 0; step < kValueSize; step += 4 * kLoaders) {
      const int d = step + first_loaded;
      const float4 value =
          load_cached(s.v_cache, v_cache + entry(s.v_cache, slot, kv_head), d, present * s.output.size, s.aligned);
      loaded[d / 4] = rounded<T>(value);
    }

    float scores[kKeys / 4], higher = row_max;
    UNROLLED for (int i = 0; i < kKeys / 4; ++i) {
      const int position = first + i / 2 * 8 + column + i % 2;
      const bool seen = position >= visible.start && position < visible.end;
      const float product = products[i / 2].thread_elements()[i % 2];
      scores[i] = seen ? logit(s, mask, mask_row + position, product) : -INFINITY;
      higher = max(higher, scores[i]);
    }
    higher = max_over_row(higher);
    const float decay = fast::exp(row_max - higher);
    row_max = higher;
    row_sum *= decay;
    Fragment<T> weights[kKeys / 8];
    UNROLLED for (int i = 0; i < kKeys / 4; ++i) {
      const float weight = fast::exp(scores[i] - row_max);
      weights[i / 2].thread_elements()[i % 2] = T(weight);
      row_sum += weight;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    UNROLLED for (int part = 0; part < kValueSize / 8; ++part) {
      UNROLLED for (int i = 0; i < 2; ++i)
        sums[part].thread_elements()[i] *= decay;
      UNROLLED for (int n = 0; n < kKeys / 8; ++n) {
        Fragment<T> values;
        simdgroup_load(values, staged + 8 * n * kStride + 8 * part, kStride);
        simdgroup_multiply_accumulate(sums[part], weights[n], values, sums[part]);
      }
    }
  }

  row_sum = sum_over_row(row_sum);
  if (own_row > last_row) return;
  const long out_row = query_offset(s.out_strides, tile, token, head);
  UNROLLED for (int part = 0; part < kValueSize / 8; ++part) {
    UNROLLED for (int i = 0; i < 2; ++i) {
      const Weighted result = {sums[part].thread_elements()[i], row_max, row_sum};
      store_result(s.output, out, lse, partial, sinks, out_row, split, 8 * part + column + i, result);
    }
  }
}

template <typename T>
kernel void merge_splits(constant Output& s, device T* out, device float* lse, const device float* partial,
                         const device T* sinks, uint2 at [[thread_position_in_grid]]) {
  partial += long(at.y) * s.splits * (s.size + 2);
  Weighted sums = {0.0f, kLowest, 0.0f};
  for (int split = 0; split < s.splits; ++split, partial += s.size + 2)
    sums = joined(sums, {partial[at.x], partial[s.size], partial[s.size + 1]});
  store_output(s, out, lse, sinks, at.y, at.x, sums);
}

struct Side {
  long out_strides[3], lse_strides[3];  // sequence, token, head
};

struct Merge {
  Output output;
  Side a, b;
  int tokens;
};

template <typename T>
inline Weighted load_side(constant Merge& s, constant Side& side, const device T* out, const device float* lse,
                          long row, int d) {
  const long place[3] = {row / s.output.heads / s.tokens, row / s.output.heads % s.tokens, row % s.output.heads};
  for (int axis = 0; axis < 3; ++axis) {
    out += place[axis] * side.out_strides[axis];
    lse += place[axis] * side.lse_strides[axis];
  }
  return with_logit(float(out[d]), *lse);
}

template <typename T>
kernel void merge_results(constant Merge& s, device T* out, device float* lse, const device T* out_a,
                          const device float* lse_a, const device T* out_b, const device float* lse_b,
                          uint2 at [[thread_position_in_grid]]) {
  const Weighted a = load_side(s, s.a, out_a, lse_a, at.y, at.x), b = load_side(s, s.b, out_b, lse_b, at.y, at.x);
  const device T* no_sinks = nullptr;
  store_output(s.output, out, lse, no_sinks, at.y, at.x, joined(a, b));
}
