// Elementwise updates in place, on views of any rank.
#include "kernel.h"
#include "strided.h"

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

  FERRUM_INLINE F32 get(Int at, Int count) const { return gather(data + at * stride, stride, count); }
  FERRUM_INLINE void set(Int at, Int count, F32 x) const { scatter(data + at * stride, stride, x, count); }
};

template <class T, class Body>
void each_piece(const Tensor<T>& view, const Body& body) {
  Int rows = 1;
  for (Int axis = 0; axis < view.rank - 1; ++axis) rows *= view.shape[axis];
  parallel_pieces(rows, view.shape[view.rank - 1], body);
}

template <class T>
void scale_inplace(Tensor<T> x, float scale) {
  each_piece(x, [&](Int row, Int start, Int length) {
    const Piece<T> target(x, row, start);
    each_vector(length,
                [&, scale](Int at, Int count) FERRUM_LAMBDA { target.set(at, count, target.get(at, count) * scale); });
  });
}

template <class T>
void add_inplace(Tensor<T> x, Tensor<const T> y, float alpha) {
  each_piece(x, [&](Int row, Int start, Int length) {
    const Piece<T> target(x, row, start);
    const Piece<const T> source(y, row, start);
    each_vector(length, [&, alpha](Int at, Int count) FERRUM_LAMBDA {
      target.set(at, count, target.get(at, count) + alpha * source.get(at, count));
    });
  });
}

}  // namespace

FERRUM_KERNEL(scale_inplace)
FERRUM_KERNEL(add_inplace)

}  // namespace ferrum::FERRUM_ISA
