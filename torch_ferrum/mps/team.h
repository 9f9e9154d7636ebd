// Reductions over a one-dimensional threadgroup of whole simdgroups. Every thread must call, and gets the result.
#include "common.h"

struct Team {
  threadgroup uint* scratch;  // a word for each simdgroup
  uint index, size;
};

// Hands lane i the value of simdgroup i.
template <typename V>
inline V across_simdgroups(Team team, V value, V neutral) {
  const uint lane = team.index % kLanes;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the last reduction has been read
  if (lane == 0) team.scratch[team.index / kLanes] = as_type<uint>(value);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return lane < team.size / kLanes ? as_type<V>(team.scratch[lane]) : neutral;
}

template <typename V>
inline V team_sum(Team team, V value) {
  value = simd_sum(value);
  return team.size > kLanes ? simd_sum(across_simdgroups(team, value, V(0))) : value;
}

template <typename V>
inline V team_max(Team team, V value) {
  value = simd_max(value);
  return team.size > kLanes ? simd_max(across_simdgroups(team, value, value)) : value;
}

// Metal's simdgroup functions take no 64-bit values.
inline ulong team_max_wide(Team team, ulong value) {
  const uint high = team_max(team, uint(value >> 32));
  return ulong(high) << 32 | team_max(team, uint(value >> 32) == high ? uint(value) : 0u);
}
