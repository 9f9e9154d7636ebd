#include "activation.h"

struct Activating {
  long width, x_stride, up_stride;
  int activation;
  Clamp clamping;
  bool gated, has_up, aligned;
};

template <typename T>
kernel void activate_rows(constant Activating& s, device T* out, const device T* x, const device T* up,
                          uint2 at [[thread_position_in_grid]]) {
  const long column = 4 * long(at.x), count = s.width - column;
  x += at.y * s.x_stride + column;
  float4 values = load_floats(x, count, s.aligned);
  if (s.gated) {
    const float4 ups = load_floats(s.has_up ? up + at.y * s.up_stride + column : x + s.width, count, s.aligned);
    for (int i = 0; i < 4; ++i) values[i] = apply_gate(s.activation, s.clamping, values[i], ups[i]);
  } else {
    values = activate_quad(s.activation, values);
  }
  store_floats(out + at.y * s.width + column, values, count, s.aligned);
}

struct Capping {
  long width, x_stride;
  float limit;
  bool aligned;
};

template <typename T>
kernel void cap_rows(constant Capping& s, device T* out, const device T* x, uint2 at [[thread_position_in_grid]]) {
  const long column = 4 * long(at.x), count = s.width - column;
  float4 values = load_floats(x + at.y * s.x_stride + column, count, s.aligned);
  UNROLLED for (int i = 0; i < 4; ++i)
    values[i] = s.limit * safe_tanh(values[i] / s.limit);
  store_floats(out + at.y * s.width + column, values, count, s.aligned);
}
