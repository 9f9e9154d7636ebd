// Normalizations over the last dimension.
#include "norm.h"

#include "activation.h"
#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {
namespace {

// Writes `x / rms(x) * weight + bias`, where `x(start, count)` gives the elements.
template <class T, class Weight, class Elements>
FERRUM_INLINE void normalize(T* out, Int width, const Weight* weight, const T* bias, float eps, const Elements& x) {
  const float scale = inverse_rms(width, eps, x);
  each_vector(width, [&](Int at, Int count) FERRUM_LAMBDA {
    F32 value = x(at, count) * scale;
    if (weight) value *= load(weight + at, count);
    if (bias) value += load(bias + at, count);
    store(out + at, value, count);
  });
}

template <class T>
void rms_norm(Tensor<T> out, Tensor<const T> x, Untyped weight, float eps) {
  const Int width = x.shape[1];
  parallel(x.shape[0], width, [&](Int row) {
    const auto value = [from = x.at(row)](Int at, Int count) FERRUM_LAMBDA { return load(from + at, count); };
    NormWeight<T>(weight).visit(
        [&](const auto* gains) FERRUM_LAMBDA { normalize<T>(out.at(row), width, gains, nullptr, eps, value); });
  });
}

template <class T>
void fused_add_rms_norm(Tensor<T> out, Tensor<T> total, Tensor<const T> x, Tensor<const T> residual, Untyped weight,
                        float eps) {
  const Int width = x.shape[1];
  parallel(x.shape[0], width, [&](Int row) {
    const auto value = [a = x.at(row), b = residual.at(row)](Int at, Int count)
                           FERRUM_LAMBDA {
      return load(a + at, count) + load(b + at, count);
    };
    T* to = total.at(row);
    each_vector(width, [&](Int at, Int count) FERRUM_LAMBDA { store(to + at, value(at, count), count); });
    NormWeight<T>(weight).visit(
        [&](const auto* gains) FERRUM_LAMBDA { normalize<T>(out.at(row), width, gains, nullptr, eps, value); });
  });
}

template <class T>
void rms_norm_add(Tensor<T> out, Tensor<const T> x, Tensor<const T> residual, Untyped weight, Tensor<const T> scale,
                  float eps) {
  const Int width = x.shape[1];
  parallel(x.shape[0], width, [&](Int row) {
    const NormedRow<T> normed(x.at(row), weight, width, eps, true);
    const float factor = scale ? sum(load(scale.data, 1)) : 1;
    const T* added = residual.at(row);
    T* to = out.at(row);
    each_vector(width, [&](Int at, Int count) FERRUM_LAMBDA {
      store(to + at, (normed(at, count) + load(added + at, count)) * factor, count);
    });
  });
}

template <class T>
void gated_rms_norm(Tensor<T> out, Tensor<const T> x, Tensor<const T> gate, Untyped weight, float eps,
                    Activation activation) {
  const Int size = weight.shape[0], heads = x.shape[1] / size;
  parallel(x.shape[0] * heads, 4 * size, [&](Int index) {
    const Int row = index / heads, start = index % heads * size;
    const NormedRow<T> normed(x.at(row, start), weight, size, eps);
    const T* gates = gate.at(row, start);
    T* to = out.at(row, start);
    each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
      store(to + at, normed(at, count) * activate(activation, load(gates + at, count)), count);
    });
  });
}

template <class T>
void layer_norm(Tensor<T> out, Tensor<const T> x, Tensor<const T> weight, Tensor<const T> bias, float eps) {
  const Int width = x.shape[1];
  parallel(x.shape[0], width, [&](Int row) {
    const T* from = x.at(row);
    // Measuring from a rough mean keeps the digits that a large common offset would take.
    const Int head = std::min<Int>(width, LANES);
    const float rough = sum(load(from, head)) / head;
    const auto shifted = [&](Int at, Int count) FERRUM_LAMBDA { return load(from + at, count) - rough; };
    const float mean = reduce(width, 0, plus, shifted) / width;
    const auto centered = [&](Int at, Int count) FERRUM_LAMBDA { return shifted(at, count) - mean; };
    normalize<T>(out.at(row), width, weight.data, bias.data, eps, centered);
  });
}

template <class T>
void softmax(Tensor<T> out, Tensor<const T> x) {
  constexpr Int PIECE = 4096;
  const Int width = x.shape[1];
  parallel(x.shape[0], 2 * width, [&](Int row) {
    const T* from = x.at(row);
    T* to = out.at(row);
    const float top = reduce(width, -INF, larger, [&](Int at, Int count) FERRUM_LAMBDA { return load(from + at, count); });

    // The exponentials wait for their sum in the output if that is float32. Else only the last piece's are kept.
    constexpr bool IN_PLACE = std::is_same_v<T, float>;
    alignas(F32) float piece[PIECE];
    const auto exponentials = [&](Int start, Int length) FERRUM_LAMBDA {
      float* kept = IN_PLACE ? reinterpret_cast<float*>(to) + start : piece;
      return reduce(length, 0, plus, [&](Int at, Int count) FERRUM_LAMBDA {
        const F32 value = exp_of_negative(load(from + start + at, count) - top);
        return store(kept + at, value, count), value;
      });
    };
    double total = 0;
    for (Int start = 0; start < width; start += PIECE) total += exponentials(start, std::min(PIECE, width - start));

    const float scale = 1 / total;
    const Int recomputed = IN_PLACE ? 0 : (width - 1) / PIECE * PIECE;
    const float* kept = IN_PLACE ? reinterpret_cast<float*>(to) : piece;
    each_vector(width - recomputed,
                [&](Int at, Int count) FERRUM_LAMBDA { store(to + recomputed + at, load(kept + at, count) * scale, count); });
    for (Int at = 0; at < recomputed; at += LANES) store(to + at, exp_of_negative(load(from + at) - top) * scale);
  });
}

template <class T>
void logsumexp(Tensor<float> out, Tensor<const T> x) {
  constexpr Int PIECE = 4096;
  const Int width = x.shape[1];
  parallel(x.shape[0], 2 * width, [&](Int row) {
    const T* from = x.at(row);
    const float top = reduce(width, -INF, larger, [&](Int at, Int count) FERRUM_LAMBDA { return load(from + at, count); });
    double total = 0;
    for (Int start = 0; start < width; start += PIECE) {
      total += reduce(std::min(PIECE, width - start), 0, plus, [&](Int at, Int count) FERRUM_LAMBDA {
        const F32 value = load(from + start + at, count);
        return exp_of_negative(value == top ? F32{} : value - top);  // `top` may be infinite
      });
    }
    *out.at(row) = top + __builtin_log(total);
  });
}

}  // namespace

FERRUM_KERNEL(rms_norm)
FERRUM_KERNEL(fused_add_rms_norm)
FERRUM_KERNEL(rms_norm_add)
FERRUM_KERNEL(gated_rms_norm)
FERRUM_KERNEL(layer_norm)
FERRUM_KERNEL(softmax)
FERRUM_KERNEL(logsumexp)

}  // namespace ferrum::FERRUM_ISA
