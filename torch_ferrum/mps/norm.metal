// A threadgroup to a row. Later passes find the row in the cache.
#include "activation.h"
#include "team.h"

struct Norm {
  long width, x_stride, residual_stride;
  float eps;
  bool centered, has_residual, has_weight, float_weight, has_bias, aligned;
};

template <typename T>
inline float4 load_sum(constant Norm& s, const device T* x, const device T* residual, long at) {
  const float4 values = load_floats(x + at, s.width - at, s.aligned);
  return s.has_residual ? values + load_floats(residual + at, s.width - at, s.aligned) : values;
}

inline float4 padded(float4 values, long count, float padding) {
  for (int i = 1; i < 4; ++i) values[i] = i < count ? values[i] : padding;
  return values;
}

template <typename T>
kernel void normalize_rows(constant Norm& s, device T* out, device T* total, const device T* x,
                           const device T* residual, const device T* weight, const device T* bias,
                           uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                           uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long first = 4 * index, stride = 4 * size.x, row = group.y;
  x += row * s.x_stride;
  residual += row * s.residual_stride;

  float mean = 0;
  if (s.centered) {
    float4 sums = 0;
    for (long at = first; at < s.width; at += stride) sums += load_sum(s, x, residual, at);
    mean = team_sum(team, sum_of(sums)) / float(s.width);
  }
  float4 squares = 0;
  for (long at = first; at < s.width; at += stride) {
    const float4 deviations = padded(load_sum(s, x, residual, at) - mean, s.width - at, 0);
    squares += deviations * deviations;
  }
  const float scale = rsqrt(team_sum(team, sum_of(squares)) / float(s.width) + s.eps);

  for (long at = first; at < s.width; at += stride) {
    const long count = s.width - at;
    float4 values = load_sum(s, x, residual, at);
    if (s.has_residual) store_floats(total + row * s.width + at, values, count, s.aligned);
    values = (values - mean) * scale;
    if (s.has_weight) values *= load_gains(weight, s.float_weight, at, count, s.aligned);
    if (s.has_bias) values += load_floats(bias + at, count, s.aligned);
    store_floats(out + row * s.width + at, values, count, s.aligned);
  }
}

template <typename T>
inline float inverse_rms(Team team, const device T* x, long width, float eps, bool aligned, long first, long stride) {
  float4 squares = 0;
  for (long at = first; at < width; at += stride) {
    const float4 values = load_floats(x + at, width - at, aligned);
    squares += values * values;
  }
  return rsqrt(team_sum(team, sum_of(squares)) / float(width) + eps);
}

struct NormAdd {
  long width, x_stride, residual_stride;
  float eps;
  bool has_weight, float_weight, has_scale, aligned;
};

template <typename T>
kernel void normalize_and_add(constant NormAdd& s, device T* out, const device T* x, const device T* residual,
                              const device T* weight, const device T* scale,
                              uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                              uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long first = 4 * index, stride = 4 * size.x, row = group.y;
  x += row * s.x_stride;
  const float inverse = inverse_rms(team, x, s.width, s.eps, s.aligned, first, stride);
  const float factor = s.has_scale ? float(scale[0]) : 1.0f;
  for (long at = first; at < s.width; at += stride) {
    const long count = s.width - at;
    float4 values = load_floats(x + at, count, s.aligned) * inverse;
    if (s.has_weight) values *= load_gains(weight, s.float_weight, at, count, s.aligned);
    values += load_floats(residual + row * s.residual_stride + at, count, s.aligned);
    store_floats(out + row * s.width + at, values * factor, count, s.aligned);
  }
}

struct GatedNorm {
  long size, heads, x_stride, gate_stride;
  int activation;
  float eps;
  bool aligned;
};

// A threadgroup to each head of a row.
template <typename T>
kernel void normalize_gated_heads(constant GatedNorm& s, device T* out, const device T* x, const device T* gate,
                                  const device T* weight, uint3 group [[threadgroup_position_in_grid]],
                                  uint3 size [[threads_per_threadgroup]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long first = 4 * index, stride = 4 * size.x, row = group.y, start = group.x * s.size;
  x += row * s.x_stride + start;
  gate += row * s.gate_stride + start;
  out += row * s.heads * s.size + start;

  const float scale = inverse_rms(team, x, s.size, s.eps, s.aligned, first, stride);
  for (long at = first; at < s.size; at += stride) {
    const long count = s.size - at;
    const float4 normed = load_floats(x + at, count, s.aligned) * scale * load_floats(weight + at, count, s.aligned);
    const float4 factor = activate_quad(s.activation, load_floats(gate + at, count, s.aligned));
    store_floats(out + at, normed * factor, count, s.aligned);
  }
}

struct Softmax {
  long width, x_stride;
  bool aligned;
};

template <typename T>
kernel void softmax_rows(constant Softmax& s, device T* out, const device T* x,
                         uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                         uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long first = 4 * index, stride = 4 * size.x;
  x += group.y * s.x_stride;
  out += group.y * s.width;

  float thread_max = -FLT_MAX, thread_sum = 0;  // finite, so that a run of -inf adds zeros and not NaN
  for (long at = first; at < s.width; at += stride) {
    const float4 values = padded(load_floats(x + at, s.width - at, s.aligned), s.width - at, -INFINITY);
    const float new_max = max(max(thread_max, max(values.x, values.y)), max(values.z, values.w));
    thread_sum = thread_sum * exp(thread_max - new_max) + sum_of(exp(values - new_max));
    thread_max = new_max;
  }
  const float row_max = team_max(team, thread_max), scale = 1 / team_sum(team, thread_sum * exp(thread_max - row_max));
  for (long at = first; at < s.width; at += stride)
    store_floats(out + at, exp(load_floats(x + at, s.width - at, s.aligned) - row_max) * scale, s.width - at,
                 s.aligned);
}

template <typename T>
kernel void logsumexp_rows(constant Softmax& s, device float* out, const device T* x,
                           uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                           uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  x += group.y * s.x_stride;

  float thread_max = -INFINITY, thread_sum = 0;
  for (long at = index; at < s.width; at += size.x) thread_max = max(thread_max, float(x[at]));
  const float row_max = team_max(team, thread_max);
  for (long at = index; at < s.width; at += size.x)
    thread_sum += float(x[at]) == row_max ? 1.0f : exp(float(x[at]) - row_max);  // the max may be infinite
  const float row_sum = team_sum(team, thread_sum);
  if (index == 0) out[group.y] = row_max + log(row_sum);
}
