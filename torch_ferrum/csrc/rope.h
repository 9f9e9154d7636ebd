// Rotary position embedding of one head.
#pragma once

#include "norm.h"
#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {

constexpr int MAX_HEAD_SIZE = 512;

struct Rope {
  Tensor<const float> cos_sin;
  Int head_size;
  float eps;
  bool interleaved, v_norm;
  float q_growth;
  Int q_growth_step;

  template <class T>
  void query(T* out, const T* head, const Untyped& norm, Int position) const {
    apply(out, head, norm, position, q_growth ? 1 + q_growth * __builtin_log(1 + position / q_growth_step) : 1);
  }

  template <class T>
  void value(T* out, const T* head) const {
    if (!v_norm) return void(std::memcpy(out, head, head_size * sizeof(T)));
    const NormedRow<T> x(head, {}, head_size, eps, true);
    each_vector(head_size, [&](Int at, Int count) FERRUM_LAMBDA { store(out + at, x(at, count), count); });
  }

  // Norms `head` if there is a `norm` weight, and rotates it to `position`.
  template <class T>
  void apply(T* out, const T* head, const Untyped& norm, Int position, float factor = 1) const {
    NormedRow<T> x(head, norm, head_size, eps);
    x.scale *= factor;
    const Int rotary_dim = cos_sin.shape[1], pairs = rotary_dim / 2;
    const float *cosines = cos_sin.at(position), *sines = cosines + pairs;
    if (interleaved) {
      each_vector(rotary_dim, [&](Int at, Int count) FERRUM_LAMBDA {
        const F32 value = x(at, count), cos = load(cosines + at / 2, count / 2), sin = load(sines + at / 2, count / 2);
        const F32 partner = shuffle(value, value, [](int lane) { return lane ^ 1; });
        store(out + at, value * zip<0>(cos, cos) + partner * zip<0>(-sin, sin), count);
      });
    } else {
      each_vector(pairs, [&](Int at, Int count) FERRUM_LAMBDA {
        const F32 a = x(at, count), b = x(pairs + at, count), cos = load(cosines + at, count),
                  sin = load(sines + at, count);
        store(out + at, a * cos - b * sin, count);
        store(out + pairs + at, b * cos + a * sin, count);
      });
    }
    for (Int at = rotary_dim; at < head_size; at += LANES) store(out + at, x(at, head_size - at), head_size - at);
  }
};

}  // namespace ferrum::FERRUM_ISA
