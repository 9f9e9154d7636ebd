// Activation functions.
#include "activation.h"

#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T, class Function>
void map(Tensor<T> out, Tensor<const T> x, Function function) {
  parallel_pieces(out.shape[0], out.shape[1], [&](Int row, Int start, Int length) {
    const T* from = x.at(row, start);
    T* to = out.at(row, start);
    each_vector(length, [&](Int at, Int count) FERRUM_LAMBDA { store(to + at, function(load(from + at, count)), count); });
  });
}

template <class T>
void gelu(Tensor<T> out, Tensor<const T> x) {
  map(out, x, [](F32 value) FERRUM_LAMBDA { return exact_gelu(value); });
}

template <class T>
void softcap(Tensor<T> out, Tensor<const T> x, float limit) {
  map(out, x, [limit, inverse = 1 / limit](F32 value) FERRUM_LAMBDA { return limit * tanh(value * inverse); });
}

template <class T>
void gated_activation(Tensor<T> out, Tensor<const T> x, Tensor<const T> given_up, Activation activation) {
  parallel_pieces(out.shape[0], out.shape[1], [&](Int row, Int start, Int length) {
    const T *gate = x.at(row, start), *up = given_up ? given_up.at(row, start) : gate + out.shape[1];
    T* to = out.at(row, start);
    each_vector(length, [&, activation](Int at, Int count) FERRUM_LAMBDA {
      store(to + at, activate(activation, load(gate + at, count)) * load(up + at, count), count);
    });
  });
}

}  // namespace

FERRUM_KERNEL(gelu)
FERRUM_KERNEL(softcap)
FERRUM_KERNEL(gated_activation)

}  // namespace ferrum::FERRUM_ISA
