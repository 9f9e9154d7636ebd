// Layers that carry a state from one token to the next.
#include "activation.h"
#include "recurrent.h"

struct CausalConvolution {
  Batch batch;
  long channels, x_stride, state_strides[2];
  int activation;
  bool aligned;
};

// A thread to four channels of a token. That of a sequence's first token also takes the others that see the old
// state, so it alone touches the state.
template <typename T, int kTaps>
kernel void convolve_tokens(constant CausalConvolution& s, device T* out, const device T* x, const device T* weight,
                            device T* state, const device int* slots, const device int* lengths,
                            const device int* boundaries, const device int* accepted, const device int* sound,
                            uint2 at [[thread_position_in_grid]]) {
  constexpr int kKept = kTaps - 1;
  const BatchBuffers batch = {slots, lengths, boundaries, accepted, sound};
  const long channel = 4 * long(at.x), count = s.channels - channel;
  const int token = at.y;
  const Span span = span_of_token(s.batch, batch, token);
  out += channel;
  x += channel;
  if (!span.runs) return store_floats(out + token * s.channels, float4(span.filler), count, s.aligned);
  const bool is_first = token == span.start;
  if (!is_first && token - span.start < kKept) return;
  state += span.slot * s.state_strides[0] + channel;

  float4 factors[kTaps];
  vec<T, 4> window[kTaps];
  UNROLLED for (int tap = 0; tap < kTaps; ++tap)
    factors[tap] = load_floats(weight + channel * kTaps + tap, count, false, kTaps);
  UNROLLED for (int tap = 0; tap < kKept; ++tap) {
    const device T* from = is_first ? state + tap * s.state_strides[1] : x + (token - kKept + tap) * s.x_stride;
    window[tap] = load_quad(from, is_first && span.is_fresh ? 0 : count, s.aligned);
  }
  const int end = token + (is_first ? min(kKept, span.end - token) : 1);
  for (int row = token; row < end; ++row) {
    window[kKept] = load_quad(x + row * s.x_stride, count, s.aligned);
    float4 sums = 0;
    UNROLLED for (int tap = 0; tap < kTaps; ++tap)
      sums += factors[tap] * float4(window[tap]);
    store_floats(out + row * s.channels, activate_quad(s.activation, sums), count, s.aligned);
    UNROLLED for (int tap = 0; tap < kKept; ++tap)
      window[tap] = window[tap + 1];
  }

  if (!is_first || span.stop == span.start) return;
  UNROLLED for (int tap = 0; tap < kKept; ++tap) {
    const int row = span.stop - kKept + tap;
    const bool is_old = row < span.start;
    const device T* from = is_old ? state + (row - span.start + kKept) * s.state_strides[1] : x + row * s.x_stride;
    const vec<T, 4> latest = load_quad(from, is_old && span.is_fresh ? 0 : count, s.aligned);
    store_quad(state + tap * s.state_strides[1], latest, count, s.aligned);
  }
}

struct DeltaRule {
  Batch batch;
  long q_strides[2], k_strides[2], v_strides[2], a_stride, b_stride, state_strides[3];
  int heads, group, key_size, value_size;
  bool keys_aligned, values_aligned;
};

// Quads of rows of the state that a lane holds.
constant constexpr int kRowQuads = 4;

// Metal has no log1p. The quotient makes up for the rounding of `1 + small`.
inline float softplus(float x) {
  const float small = exp(-abs(x)), sum = 1 + small;
  return max(x, 0.0f) + (sum == 1 ? small : log(sum) * small / (sum - 1));
}

// Over the `kRowLanes` lanes that share columns.
template <int kRowLanes, typename V>
inline V sum_over_rows(V value) {
  UNROLLED for (int distance = kLanes / kRowLanes; distance < kLanes; distance *= 2)
    value += simd_shuffle_xor(value, ushort(distance));
  return value;
}

// Columns of the state do not meet, so a simdgroup keeps some in registers over all of a sequence's tokens. A lane
// holds 16 rows of four columns.
template <typename T, int kRowLanes>
kernel void apply_delta_rule(constant DeltaRule& s, device T* out, const device T* q, const device T* k,
                             const device T* v, const device T* a, const device T* b, const device float* a_log,
                             const device float* dt_bias, device float* state, const device int* slots,
                             const device int* lengths, const device int* boundaries, const device int* accepted,
                             const device int* sound, uint3 at [[thread_position_in_grid]],
                             uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kColumnLanes = kLanes / kRowLanes;
  const BatchBuffers batch = {slots, lengths, boundaries, accepted, sound};
  const Span span = find_span(s.batch, batch, at.z + (s.batch.has_boundaries ? 0 : 1));
  const int head = at.y, first_row = lane / kColumnLanes * 4 * kRowQuads;
  const int column = 4 * (at.x / kLanes * kColumnLanes + lane % kColumnLanes), count = s.value_size - column;
  const long out_stride = long(s.heads) * s.value_size, written = first_row == 0 ? count : 0;
  out += long(head) * s.value_size + column;
  if (!span.runs) {
    for (int token = span.start; token < span.end; ++token)
      store_floats(out + token * out_stride, float4(span.filler), written, s.values_aligned);
    return;
  }
  q += head / s.group * s.q_strides[1] + first_row;
  k += head / s.group * s.k_strides[1] + first_row;
  v += head * s.v_strides[1] + column;
  state += span.slot * s.state_strides[0] + head * s.state_strides[1] + first_row * s.state_strides[2] + column;
  const int rows = s.key_size - first_row;
  const float rate = exp(a_log[head]), bias = dt_bias[head];

  float4 memory[4 * kRowQuads];
  UNROLLED for (int row = 0; row < 4 * kRowQuads; ++row)
    memory[row] =
        load_floats(state + row * s.state_strides[2], row < rows && !span.is_fresh ? count : 0, s.values_aligned);

  for (int token = span.start; token < span.end; ++token) {
    // q and k stay unscaled: their lengths go into the sums.
    float4 queries[kRowQuads], keys[kRowQuads], recalled = 0, results = 0;
    float2 squares = 0;
    UNROLLED for (int quad = 0; quad < kRowQuads; ++quad) {
      queries[quad] = load_floats(q + token * s.q_strides[0] + 4 * quad, rows - 4 * quad, s.keys_aligned);
      keys[quad] = load_floats(k + token * s.k_strides[0] + 4 * quad, rows - 4 * quad, s.keys_aligned);
      squares += float2(dot(queries[quad], queries[quad]), dot(keys[quad], keys[quad]));
    }
    UNROLLED for (int row = 0; row < 4 * kRowQuads; ++row)
      recalled += keys[row / 4][row % 4] * memory[row];
    constexpr float kL2NormEps = 1e-6f;
    const float2 scales = rsqrt(sum_over_rows<kRowLanes>(squares) + kL2NormEps);
    const float decay = exp(-rate * softplus(float(a[token * s.a_stride + head]) + bias));
    const float4 surprise = load_floats(v + token * s.v_strides[0], count, s.values_aligned) -
                            decay * scales.y * sum_over_rows<kRowLanes>(recalled);
    const float4 change = times_sigmoid(scales.y, float(b[token * s.b_stride + head])) * surprise;
    UNROLLED for (int row = 0; row < 4 * kRowQuads; ++row) {
      memory[row] = decay * memory[row] + keys[row / 4][row % 4] * change;
      results += queries[row / 4][row % 4] * memory[row];
    }
    results = sum_over_rows<kRowLanes>(results) * (scales.x * rsqrt(float(s.key_size)));
    store_floats(out + token * out_stride, results, written, s.values_aligned);
    if (token + 1 != span.stop) continue;
    UNROLLED for (int row = 0; row < 4 * kRowQuads; ++row)
      store_floats(state + row * s.state_strides[2], memory[row], row < rows ? count : 0, s.values_aligned);
  }
}
