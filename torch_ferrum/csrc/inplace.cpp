// Elementwise updates in place, on views of any rank.
#include "runtime/kernel.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {
namespace {

// A piece of a view's last dimension. Rows are numbered across all the other dimensions.
template <class T>
struct Piece {
  T* data;
  Int stride;

  Piece(const Tensor<T>& view, Int row, Int start) : data(view.data), stride(view.strides[view.rank - 1]) {
    data += start * stride;
    for (Int axis = view.rank - 2; axis >= 0; row /= view.shape[axis--]) {
      data += row % view.shape[axis] * view.strides[axis];
    }
  }
};

// Sets `target` to `update(target, source)`. Arguments come by value, or each store would make the compiler reload
// them.
template <class T, class Update>
void combine(Piece<T> target, Piece<const T> source, Int length, Update update) {
  const auto run = [&](Int start, Int size, Int to, Int from) FERRUM_LAMBDA {
    each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
      T* place = target.data + (start + at) * to;
      const F32 other = gather(source.data + (start + at) * from, from, count);
      scatter(place, to, update(gather(place, to, count), other), count);
    });
  };
  Int done = 0;
  if (target.stride == 1 && source.stride == 1) {
    for (; done + 4 * LANES <= length; done += 4 * LANES) {
      unrolled_for (int at = 0; at < 4; ++at) run(done + at * LANES, LANES, 1, 1);
    }
  }
  run(done, length - done, target.stride, source.stride);
}

template <class T, class Body>
void each_piece(const Tensor<T>& view, const Body& body) {
  Int rows = 1;
  for (Int axis = 0; axis < view.rank - 1; ++axis) rows *= view.shape[axis];
  parallel_pieces(rows, view.shape[view.rank - 1], body);
}

template <class T>
void scale_inplace(Tensor<T> x, float scale) {
  const Tensor<const T> itself{x.data, x.rank, x.shape, x.strides};
  each_piece(x, [&](Int row, Int start, Int length) {
    combine<T>({x, row, start}, {itself, row, start}, length, [scale](F32 old, F32) { return old * scale; });
  });
}

template <class T>
void add_inplace(Tensor<T> x, Tensor<const T> y, float alpha) {
  each_piece(x, [&](Int row, Int start, Int length) {
    combine<T>({x, row, start}, {y, row, start}, length,
               [alpha](F32 old, F32 other) { return fused(splat(alpha), other, old); });
  });
}

}  // namespace

FERRUM_KERNEL(scale_inplace)
FERRUM_KERNEL(add_inplace)

}  // namespace ferrum::FERRUM_ISA
