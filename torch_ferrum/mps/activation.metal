#include "activation.h"

struct Activating {
  long width, x_stride;
  int activation;
  bool gated, aligned;
};

template <typename T>
kernel void activate_rows(constant Activating& s, device T* out, const device T* x,
                          uint2 at [[thread_position_in_grid]]) {
  const long column = 4 * long(at.x), count = s.width - column;
  x += at.y * s.x_stride + column;
  float4 values = load_floats(x, count, s.aligned);
  for (int i = 0; i < 4; ++i) values[i] = activate(s.activation, values[i]);
  if (s.gated) values *= load_floats(x + s.width, count, s.aligned);
  store_floats(out + at.y * s.width + column, values, count, s.aligned);
}
