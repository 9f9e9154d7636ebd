// The steps of hyper-connections.
#include "activation.h"
#include "norm.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void inject_rms_norm(Tensor<T> normed, Tensor<T> total, Tensor<const T> streams, Tensor<const float> weight,
                     Tensor<const T> update, Tensor<const T> gates, float eps) {
  const Int count = streams.shape[1], width = streams.shape[2];
  parallel(streams.shape[0] * count, 2 * width, [&](Int row) {
    const Int token = row / count, stream = row % count;
    const T *from = streams.at(token, stream), *added = update ? update.at(token) : nullptr;
    const float gate = update ? load(gates.at(token, stream), 1)[0] : 0;
    const auto x = [&](Int at, Int lanes) FERRUM_LAMBDA {
      return added ? load(from + at, lanes) + load(added + at, lanes) * gate : load(from + at, lanes);
    };
    const float scale = inverse_rms(width, eps, x), *gains = weight.at(stream);
    T *sums = total.at(token, stream), *to = normed.at(token, stream);
    each_vector(width, [&](Int at, Int lanes) FERRUM_LAMBDA {
      const F32 value = x(at, lanes);
      store(sums + at, value, lanes);
      store(to + at, value * scale * load(gains + at, lanes), lanes);
    });
  });
}

template <class T>
void mix_streams(Tensor<T> out, Tensor<T> gates, Tensor<const T> streams, Tensor<const T> shares,
                 Tensor<const T> gate_weight) {
  const Int count = streams.shape[1], width = streams.shape[2], parts = gates.shape[1] + 1;
  parallel(streams.shape[0] * parts, count * width, [&](Int task) {
    const Int token = task / parts, part = task % parts;
    const T *x = streams.at(token), *factors = part < parts - 1 ? gate_weight.at(part) : shares.at(token);
    const auto product = [&](Int at, Int lanes) FERRUM_LAMBDA { return load(x + at, lanes) * load(factors + at, lanes); };
    if (part < parts - 1) {
      return store(gates.at(token, part), times_sigmoid(splat(2), splat(reduce(count * width, 0, plus, product))), 1);
    }
    each_vector(width, [&](Int at, Int lanes) FERRUM_LAMBDA {
      F32 mixed{};
      for (Int stream = 0; stream < count; ++stream) mixed += product(stream * width + at, lanes);
      store(out.at(token) + at, mixed, lanes);
    });
  });
}

}  // namespace

FERRUM_KERNEL(inject_rms_norm)
FERRUM_KERNEL(mix_streams)

}  // namespace ferrum::FERRUM_ISA
