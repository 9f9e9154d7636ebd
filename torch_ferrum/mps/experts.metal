// What a mixture of experts does around its two products, which run in the kernels of gemm and quantized_gemm.
//
// A slot is one of a token's `top_k` choices. Slots are numbered through all tokens.
#include "team.h"

struct Reordering {
  long x_stride;
  int width, experts, top_k;
  bool wide_ids;
};

// A thread to each element of a slot's row.
template <typename T>
kernel void reorder_columns(constant Reordering& s, device T* out, const device T* x, const device int* ids,
                            const device int* order, uint2 at [[thread_position_in_grid]]) {
  const long id = load_index(ids, at.y, s.wide_ids);
  const int column = id >= 0 && id < s.experts ? order[id * s.width + at.x] : -1;
  out[long(at.y) * s.width + at.x] = column >= 0 && column < s.width ? x[at.y / s.top_k * s.x_stride + column] : T(NAN);
}

struct Sorting {
  int slots, experts, tiles;
  bool wide_ids;
};

// A threadgroup to an expert. The routes are a `TileRows` for each tile, and then the slots in the order of their
// experts. An expert's first tile is `earlier slots / kHeight + expert`, which leaves room without any other's count.
template <int kHeight>
kernel void sort_slots(constant Sorting& s, device int* routes, const device int* ids,
                       uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                       uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  threadgroup int counts[kMaxSimdgroups * kLanes];
  const Team team = {scratch, index, size.x};
  const int expert = group.x;

  int earlier = 0, own = 0;
  for (long slot = index; slot < s.slots; slot += size.x) {
    const long id = load_index(ids, slot, s.wide_ids);
    earlier += int(id >= 0 && id < expert);
    own += int(id == expert);
  }
  counts[index] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int start = team_sum(team, earlier), end = start + team_sum(team, own), table = 3 * s.tiles;

  int place = table + start;
  for (uint other = 0; other < index; ++other) place += counts[other];
  for (long slot = index; own > 0; slot += size.x) {
    if (load_index(ids, slot, s.wide_ids) != expert) continue;
    routes[place++] = int(slot);
    --own;
  }

  const int first_tile = start / kHeight + expert,
            end_tile = expert + 1 < s.experts ? end / kHeight + expert + 1 : s.tiles;
  for (int tile = first_tile + index; tile < end_tile; tile += size.x) {
    routes[3 * tile] = expert;
    routes[3 * tile + 1] = table + min(start + (tile - first_tile) * kHeight, end);
    routes[3 * tile + 2] = table + end;
  }
}

struct Combining {
  long width, residual_stride;
  int experts, top_k;
  bool has_residual, wide_ids, aligned;
};

// A thread to each quad of the output. The part of a slot with no expert was never written.
template <typename T, typename Weight>
kernel void combine_slots(constant Combining& s, device T* out, const device float* parts, const device int* ids,
                          const device Weight* weights, const device T* residual,
                          uint2 at [[thread_position_in_grid]]) {
  const long column = 4 * long(at.x), count = s.width - column, token = at.y;
  float4 sums = 0;
  for (long slot = token * s.top_k; slot < (token + 1) * s.top_k; ++slot) {
    const long id = load_index(ids, slot, s.wide_ids);
    if (id >= 0 && id < s.experts)
      sums += float(weights[slot]) * load_floats(parts + slot * s.width + column, count, s.aligned);
  }
  if (s.has_residual) sums += load_floats(residual + token * s.residual_stride + column, count, s.aligned);
  store_floats(out + token * s.width + column, sums, count, s.aligned);
}
