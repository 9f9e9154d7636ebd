// Convolution with one filter for each channel. There is no sum over channels, so the lanes run along them.
#include "activation.h"
#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
struct Depthwise {
  static constexpr int VECTORS = 8;
  static constexpr Int PIXELS = 64;

  // Three spatial axes each. The channels are contiguous, as are the weight's filters.
  Tensor<T> out;
  Tensor<const T> x, weight, bias;
  Int stride[3], padding[3], dilation[3];
  Activation activation;

  struct Taps {
    Int first, count, input;  // the taps that fall inside x, and the place that the first reads
  };

  FERRUM_INLINE Taps taps_at(int axis, Int output) const {
    const Int start = output * stride[axis] - padding[axis], size = x.shape[2 + axis];
    Int low = 0, high = weight.shape[2 + axis];
    while (low < high && start + low * dilation[axis] < 0) ++low;
    while (low < high && start + (high - 1) * dilation[axis] >= size) --high;
    return low < high ? Taps{low, high - low, start + low * dilation[axis]} : Taps{};
  }

  void run() const {
    const Int channels = x.shape[1], pieces = ceil_div(out.shape[4], PIXELS);
    const Int rows = out.shape[0] * out.shape[2] * out.shape[3];
    parallel(rows * pieces, std::min(PIXELS, out.shape[4]) * channels, [&](Int task) {
      const Int line = task / pieces, row = line % out.shape[3], plane = line / out.shape[3] % out.shape[2];
      const Int image = line / out.shape[3] / out.shape[2], first = task % pieces * PIXELS;
      Taps taps[3] = {taps_at(0, plane), taps_at(1, row)};
      for (Int column = first; column < std::min(first + PIXELS, out.shape[4]); ++column) {
        taps[2] = taps_at(2, column);
        T* to = out.at(image, 0, plane, row, column);
        Int at = 0;
        for (; at + VECTORS * LANES <= channels; at += VECTORS * LANES) pixel<VECTORS>(to, image, taps, at, LANES);
        for (; at + 2 * LANES <= channels; at += 2 * LANES) pixel<2>(to, image, taps, at, LANES);
        each_vector(channels - at, [&](Int more, Int count) FERRUM_LAMBDA { pixel<1>(to, image, taps, at + more, count); });
      }
    });
  }

  template <int COUNT>
  FERRUM_INLINE void pixel(T* to, Int image, const Taps (&taps)[3], Int channel, Int lanes) const {
    const T* inputs = x.at(image, 0, taps[0].input, taps[1].input, taps[2].input) + channel;
    const T* factors = weight.at(0, 0, taps[0].first, taps[1].first, taps[2].first) + channel;
    const Int step = dilation[2] * x.strides[4], factor_step = weight.strides[4];
    F32 sums[COUNT] = {};
    for (Int plane = 0; plane < taps[0].count; ++plane) {
      for (Int row = 0; row < taps[1].count; ++row) {
        const T* from = inputs + plane * dilation[0] * x.strides[2] + row * dilation[1] * x.strides[3];
        const T* by = factors + plane * weight.strides[2] + row * weight.strides[3];
        for (Int tap = 0; tap < taps[2].count; ++tap) {
          unrolled_for (int at = 0; at < COUNT; ++at) {
            sums[at] += load(from + tap * step + at * LANES, lanes) * load(by + tap * factor_step + at * LANES, lanes);
          }
        }
      }
    }
    unrolled_for (int at = 0; at < COUNT; ++at) {
      const Int place = channel + at * LANES;
      store(to + place, activate(activation, bias ? sums[at] + load(bias.data + place, lanes) : sums[at]), lanes);
    }
  }
};

template <class T>
void conv_depthwise(Tensor<T> out, Tensor<const T> x, Tensor<const T> weight, Tensor<const T> bias, Int stride_0,
                    Int stride_1, Int stride_2, Int padding_0, Int padding_1, Int padding_2, Int dilation_0,
                    Int dilation_1, Int dilation_2, Activation activation) {
  Depthwise<T>{out,
               x,
               weight,
               bias,
               {stride_0, stride_1, stride_2},
               {padding_0, padding_1, padding_2},
               {dilation_0, dilation_1, dilation_2},
               activation}
      .run();
}

}  // namespace

FERRUM_KERNEL(conv_depthwise)

}  // namespace ferrum::FERRUM_ISA
