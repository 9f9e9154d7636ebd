// Convolution as a matrix product of pixels and filters. A task gathers its pixels' inputs into the first-level cache,
// a slice of K at a time, so no buffer of patches exists.
#include "activation.h"
#include "gemm/product.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {
namespace {

struct Axis {
  Int stride, padding, dilation;
};

// Output pixels that are neighbours along the last axis.
struct Run {
  Int first, length;  // within the tile
  Int image, at[3];
};

template <class T>
struct Convolution {
  using Format = FormatFor<T>;
  static constexpr Int WORDS = 128, SLICE_K = WORDS * Format::PER_WORD, FILTERS = 256;
  static constexpr int MIN_FILTERS = 32, TASKS_PER_THREAD = 4;

  Tensor<T> out;
  Tensor<const T> x, weight, bias;  // three spatial axes each
  Axis axes[3];
  Activation activation;

  const Int channels = weight.shape[1], groups = x.shape[1] / channels, filters = weight.shape[0] / groups;
  const Int K = channels * weight.shape[2] * weight.shape[3] * weight.shape[4];
  const Int pixels = out.shape[0] * out.shape[2] * out.shape[3] * out.shape[4];

  void run() const {
    const Int vectors = ceil_div(pixels, LANES), tiles = ceil_div(vectors, OUTER_VECTORS);
    Int n = FILTERS;  // changes no sum, so it may depend on the number of threads
    while (n > MIN_FILTERS && groups * tiles * ceil_div(filters, n) < TASKS_PER_THREAD * thread_count()) n /= 2;
    const Int blocks = ceil_div(filters, n);
    parallel(groups * blocks * tiles, K * (LANES + std::min(n, filters)), [&](Int task) {
      const Int tile = task % tiles, first = task / tiles % blocks * n, group = task / tiles / blocks;
      const Int start = tile * vectors / tiles, end = (tile + 1) * vectors / tiles;
      with_constant<OUTER_VECTORS>(end - start, [&](auto count) {
        multiply<count>(start * LANES, group, group * filters + first, std::min(n, filters - first));
      });
    });
  }

  Int find_runs(Run* runs, Int first_pixel, Int count) const {
    Int found = 0;
    for (Int done = 0; done < count; done += runs[found++].length) {
      Run& run = runs[found];
      run.first = done, run.image = first_pixel + done;
      for (int axis = 2; axis >= 0; --axis) {
        run.at[axis] = run.image % out.shape[2 + axis];
        run.image /= out.shape[2 + axis];
      }
      run.length = std::min(count - done, out.shape[4] - run.at[2]);
    }
    return found;
  }

  // Steps a channel and three taps to the next element of a filter, in the order of its memory.
  void advance(Int (&place)[4]) const {
    const bool channels_last = weight.strides[1] == 1;
    for (int turn = 3; turn >= 0; --turn) {
      const int axis = channels_last ? (turn + 1) % 4 : turn;
      if (++place[axis] < weight.shape[1 + axis]) return;
      place[axis] = 0;
    }
  }

  // What each pixel reads for one element of a filter. `to` holds zeros, and has a vector to spare.
  FERRUM_INLINE void gather_inputs(float* to, const Run* runs, Int count, Int group, const Int (&place)[4]) const {
    const Int step = axes[2].stride, size = x.shape[4];
    for (const Run* run = runs; run < runs + count; ++run) {
      const auto input = [&](int axis) FERRUM_LAMBDA {
        return run->at[axis] * axes[axis].stride + place[1 + axis] * axes[axis].dilation - axes[axis].padding;
      };
      const Int plane = input(0), row = input(1), column = input(2);
      if (plane < 0 || plane >= x.shape[2] || row < 0 || row >= x.shape[3]) continue;
      Int low = 0, high = run->length;
      while (low < high && column + low * step < 0) ++low;
      while (low < high && column + (high - 1) * step >= size) --high;
      if (low == high) continue;
      const T* from = x.at(run->image, group * channels + place[0], plane, row, column + low * step);
      float* into = to + run->first + low;
      const Int stride = step * x.strides[4], length = high - low;
      if (stride == 1) {
        for (Int at = 0; at < length; at += LANES) store(into + at, load(from + at, length - at));
      } else {
        for (Int at = 0; at < length; ++at) into[at] = load(from + at * stride, 1)[0];
      }
    }
  }

  template <int VECTORS>
  FERRUM_NOINLINE void multiply(Int first_pixel, Int group, Int first_filter, Int n) const {
    constexpr Int ROWS = VECTORS * LANES;
    alignas(CACHE_LINE) float inputs[WORDS * ROWS], panel[OUTER_COLUMNS * WORDS], sums[FILTERS * ROWS + LANES];
    Run runs[ROWS];
    const Int count = find_runs(runs, first_pixel, std::min(ROWS, pixels - first_pixel));
    Int place[4] = {};
    for (Int start = 0; start < K; start += SLICE_K) {
      const Int size = std::min(SLICE_K, K - start), words = ceil_div(size, Format::PER_WORD);
      // Reading a row only after several more were written lets its partial stores drain.
      for (Int first = 0; first < size; first += LANES) {
        alignas(F32) float rows[LANES][ROWS + LANES] = {};
        const Int height = std::min<Int>(LANES, size - first);
        for (Int row = 0; row < height; ++row, advance(place)) gather_inputs(rows[row], runs, count, group, place);
        for (Int row = 0; row < height; row += Format::PER_WORD) {
          for (Int at = 0; at < ROWS; at += LANES) {
            store(inputs + (first + row) / Format::PER_WORD * ROWS + at,
                  Format::stack([&](int part) FERRUM_LAMBDA { return load(rows[row + part] + at); }));
          }
        }
      }
      for (Int filter = 0; filter < n; filter += OUTER_COLUMNS) {
        for (int at = 0; at < OUTER_COLUMNS; ++at) {
          const T* from = weight.at(first_filter + std::min(filter + at, n - 1)) + start;
          stage<Format>(panel + at * WORDS, from, 1, size);
        }
        const T* next = weight.at(first_filter + std::min(filter + OUTER_COLUMNS, n - 1)) + start;
        const auto prefetch_next = [&](Int word) FERRUM_LAMBDA {
          unrolled_for (int row = 0; row < OUTER_COLUMNS; ++row) {
            prefetch(next, (row * weight.strides[0] + word * Format::PER_WORD) * sizeof(T));
          }
        };
        outer_tile<Format, VECTORS, WORDS, 1>(inputs, panel, words, prefetch_next,
                                              [&](int column, int vector, F32 sum) FERRUM_LAMBDA {
                                                float* to = sums + (filter + column) * ROWS + vector * LANES;
                                                store(to, start == 0 ? sum : load(to) + sum);
                                              });
      }
    }
    for (Int filter = 0; filter < n; ++filter) finish(sums + filter * ROWS, ROWS, runs, count, first_filter + filter);
  }

  FERRUM_NOINLINE void finish(float* sums, Int size, const Run* runs, Int count, Int filter) const {
    const float offset = bias ? load(bias.at(filter), 1)[0] : 0;
    for (Int at = 0; at < size; at += LANES) store(sums + at, activate(activation, load(sums + at) + offset));
    for (const Run* run = runs; run < runs + count; ++run) {
      for (Int at = 0; at < run->length; at += LANES) {
        T* to = out.at(run->image, filter, run->at[0], run->at[1], run->at[2] + at);
        scatter(to, out.strides[4], load(sums + run->first + at, run->length - at), run->length - at);
      }
    }
  }
};

template <class T>
void conv(Tensor<T> out, Tensor<const T> x, Tensor<const T> weight, Tensor<const T> bias, Int stride_0, Int stride_1,
          Int stride_2, Int padding_0, Int padding_1, Int padding_2, Int dilation_0, Int dilation_1, Int dilation_2,
          Activation activation) {
  const Axis planes{stride_0, padding_0, dilation_0}, rows{stride_1, padding_1, dilation_1};
  Convolution<T>{out, x, weight, bias, {planes, rows, {stride_2, padding_2, dilation_2}}, activation}.run();
}

}  // namespace

FERRUM_KERNEL(conv)

}  // namespace ferrum::FERRUM_ISA
