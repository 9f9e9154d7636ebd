#include "common.h"

struct Update {
  long shape[16], x_strides[16], y_strides[16];  // innermost first
  int dimensions;
  float factor;
  bool adds, aligned;
};

// x += factor * y, or x *= factor
template <typename T>
kernel void update_elements(constant Update& s, device T* x, const device T* y, uint2 at [[thread_position_in_grid]]) {
  const long column = 4 * long(at.x), count = s.shape[0] - column;
  x += column * s.x_strides[0];
  y += column * s.y_strides[0];
  uint row = at.y;
  for (int axis = 1; axis < s.dimensions; ++axis) {
    const uint size = uint(s.shape[axis]), index = row % size;
    x += index * s.x_strides[axis];
    y += index * s.y_strides[axis];
    row /= size;
  }
  const float4 values = load_floats(x, count, s.aligned, s.x_strides[0]);
  const float4 result =
      s.adds ? values + s.factor * load_floats(y, count, s.aligned, s.y_strides[0]) : values * s.factor;
  store_floats(x, result, count, s.aligned, s.x_strides[0]);
}
