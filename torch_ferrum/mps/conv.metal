// Convolution in three dimensions. A filter's elements, in the order of its memory, are the K of a product.
#include "activation.h"
#include "tiles.h"

struct Convolution {
  long x_strides[5], out_strides[5], filter_stride;  // batch, channel, then the three axes
  int x_sizes[3], out_sizes[3], stride[3], padding[3], dilation[3];
  int filter_sizes[4], filter_strides[4];  // channel, then the three axes
  int pixels, K;
  int filters;  // in a group
  int activation;
  bool has_bias, weight_aligned;
};

struct Pixel {
  long x_offset, out_offset;
  long corner[3];  // of its window in x, which the padding may put outside
};

inline Pixel find_pixel(constant Convolution& s, int number, int group) {
  Pixel pixel = {long(group) * s.filter_sizes[0] * s.x_strides[1], 0, {}};
  for (int axis = 2; axis >= 0; number /= s.out_sizes[axis--]) {
    const long at = number % s.out_sizes[axis];
    pixel.corner[axis] = at * s.stride[axis] - s.padding[axis];
    pixel.out_offset += at * s.out_strides[2 + axis];
  }
  pixel.x_offset += number * s.x_strides[0];
  pixel.out_offset += number * s.out_strides[0];
  return pixel;
}

// The channel of a filter's element, and its place along each axis.
inline int4 find_tap(constant Convolution& s, int element) {
  int4 tap;
  for (int axis = 0; axis < 4; ++axis) tap[axis] = element / s.filter_strides[axis] % s.filter_sizes[axis];
  return tap;
}

template <typename T>
inline T under_tap(constant Convolution& s, const device T* x, thread const Pixel& pixel, int4 tap) {
  long offset = pixel.x_offset + tap[0] * s.x_strides[1];
  UNROLLED for (int axis = 0; axis < 3; ++axis) {
    const long at = pixel.corner[axis] + long(tap[1 + axis]) * s.dilation[axis];
    if (at < 0 || at >= s.x_sizes[axis]) return T(0);
    offset += at * s.x_strides[2 + axis];
  }
  return x[offset];
}

template <typename T>
inline void finish_pixel(constant Convolution& s, device T* out, const device T* bias, thread const Pixel& pixel,
                         int filter, float sum) {
  if (s.has_bias) sum += float(bias[filter]);
  out[pixel.out_offset + filter * s.out_strides[1]] = T(activate(s.activation, sum));
}

// A thread to each result, for groups too narrow to fill a tile.
template <typename T>
kernel void convolve_directly(constant Convolution& s, device T* out, const device T* x, const device T* weight,
                              const device T* bias, uint2 at [[thread_position_in_grid]]) {
  const int filter = at.y;
  const Pixel pixel = find_pixel(s, at.x, filter / s.filters);
  weight += filter * s.filter_stride;
  float sum = 0;
  int4 tap;
  for (tap.x = 0; tap.x < s.filter_sizes[0]; ++tap.x) {
    for (tap.y = 0; tap.y < s.filter_sizes[1]; ++tap.y) {
      for (tap.z = 0; tap.z < s.filter_sizes[2]; ++tap.z) {
        const int line = tap.x * s.filter_strides[0] + tap.y * s.filter_strides[1] + tap.z * s.filter_strides[2];
        for (tap.w = 0; tap.w < s.filter_sizes[3]; ++tap.w)
          sum += float(under_tap(s, x, pixel, tap)) * float(weight[line + tap.w * s.filter_strides[3]]);
      }
    }
  }
  finish_pixel(s, out, bias, pixel, filter, sum);
}

constant constexpr int kTilePixels = 64;

// A tile of pixels times a tile of filters. The windows are gathered straight into threadgroup memory.
template <typename T, int kFilters>
kernel void convolve_tiles(constant Convolution& s, device T* out, const device T* x, const device T* weight,
                           const device T* bias, uint3 group [[threadgroup_position_in_grid]],
                           uint index [[thread_index_in_threadgroup]]) {
  threadgroup vec<T, 4> windows[kTilePixels * kLineQuads];
  threadgroup vec<T, 4> filters[kFilters * kLineQuads];
  threadgroup int4 taps[kTileK];  // found once for all pixels, since division is slow
  const int first_pixel = group.y * kTilePixels, first_filter = group.x * kFilters, line = index % kTilePixels;
  const Pixel gathered = find_pixel(s, min(first_pixel + line, s.pixels - 1), group.z);
  weight += long(group.z) * s.filters * s.filter_stride;

  TileSums<kTilePixels, kFilters> sums;
  clear_sums(sums);
  long filter_starts[kFilters / kStepLines];  // past the edge the last filter repeats
  UNROLLED for (int step = 0; step < kFilters / kStepLines; ++step)
    filter_starts[step] = min(first_filter + staged_line(step, index), s.filters - 1) * s.filter_stride;
  for (int k = 0; k < s.K; k += kTileK) {
    if (index < kTileK) taps[index] = find_tap(s, k + index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int quad = index / kTilePixels; quad < kQuadsInK; quad += kTileThreads / kTilePixels) {
      vec<T, 4> values;
      UNROLLED for (int i = 0; i < 4; ++i)
        values[i] = k + 4 * quad + i < s.K ? under_tap(s, x, gathered, taps[4 * quad + i]) : T(0);
      windows[line * kLineQuads + quad] = values;
    }
    stage_rows<kFilters>(filters, weight + k, filter_starts, s.K - k, s.weight_aligned, index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    add_products(sums, windows, filters, index);
  }

  const int2 corner = tile_corner<kTilePixels, kFilters>(index);
  UNROLLED for (int m = 0; m < kTilePixels / 16; ++m) {
    const int number = first_pixel + corner.y + 8 * m + fragment_row(index % kLanes);
    if (number >= s.pixels) break;
    const Pixel pixel = find_pixel(s, number, group.z);
    UNROLLED for (int i = 0; i < kFilters / 8; ++i) {
      const int filter = first_filter + corner.x + i / 2 * 8 + fragment_column(index % kLanes) + i % 2;
      const float sum = sums.parts[m][i / 2].thread_elements()[i % 2];
      if (filter < s.filters) finish_pixel(s, out, bias, pixel, group.z * s.filters + filter, sum);
    }
  }
}
