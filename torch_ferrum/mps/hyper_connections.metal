// The steps of hyper-connections.
#include "activation.h"
#include "team.h"

struct Injection {
  long strides[2];
  int count, width;
  float eps;
  bool has_update, aligned;
};

template <typename T>
inline float4 injected(constant Injection& s, const device T* stream, const device T* update, float gate, int at) {
  const float4 values = load_floats(stream + at, s.width - at, s.aligned);
  return s.has_update ? values + gate * load_floats(update + at, s.width - at, s.aligned) : values;
}

// A threadgroup to each stream of each token.
template <typename T>
kernel void inject_and_normalize(constant Injection& s, device T* normed, device T* total, const device T* streams,
                                 const device float* weight, const device T* update, const device T* gates,
                                 uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                                 uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long token = group.y, stream = group.x, row = token * s.count + stream;
  const float gate = s.has_update ? float(gates[row]) : 0.0f;
  streams += token * s.strides[0] + stream * s.strides[1];
  update += token * s.width;

  float4 squares = 0;
  for (int at = 4 * index; at < s.width; at += 4 * size.x) {
    const float4 values = injected(s, streams, update, gate, at);
    squares += values * values;
  }
  const float scale = rsqrt(team_sum(team, sum_of(squares)) / float(s.width) + s.eps);
  for (int at = 4 * index; at < s.width; at += 4 * size.x) {
    const float4 values = injected(s, streams, update, gate, at);
    const float4 gains = load_floats(weight + stream * s.width + at, s.width - at, s.aligned);
    store_floats(total + row * s.width + at, values, s.width - at, s.aligned);
    store_floats(normed + row * s.width + at, values * scale * gains, s.width - at, s.aligned);
  }
}

struct Mixing {
  int count, width, gates;
  bool aligned;
};

// A token has a threadgroup for each of its gates, and then one for the mixture.
template <typename T>
kernel void mix_and_gate(constant Mixing& s, device T* out, device T* gates, const device T* streams,
                         const device T* shares, const device T* gate_weight,
                         uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                         uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long token = group.y, part = group.x, all = long(s.count) * s.width;
  const device T* factors = part < s.gates ? gate_weight + part * all : shares + token * all;
  streams += token * all;
  float logit = 0;
  for (int at = 4 * index; at < s.width; at += 4 * size.x) {
    const long count = s.width - at;
    float4 sums = 0;
    for (long from = at; from < all; from += s.width)
      sums += load_floats(streams + from, count, s.aligned) * load_floats(factors + from, count, s.aligned);
    logit += sum_of(sums);
    if (part == s.gates) store_floats(out + token * s.width + at, sums, count, s.aligned);
  }
  logit = team_sum(team, logit);
  if (part < s.gates && index == 0) gates[token * s.gates + part] = T(times_sigmoid(2.0f, logit));
}
