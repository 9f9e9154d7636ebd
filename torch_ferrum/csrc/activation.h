// The exponential, and the activation functions built on it.
#pragma once

#include "runtime/simd.h"

namespace ferrum::FERRUM_ISA {

// The coefficients start with that of the highest power.
template <class... Coefficients>
FERRUM_INLINE F32 polynomial(F32 x, float highest, Coefficients... others) {
  F32 value = splat(highest);
  ((value = value * x + others), ...);
  return value;
}

// For x <= 0 or NaN. Within about one unit in the last place; results below float32's normal range are zero.
FERRUM_INLINE F32 exp_of_negative(F32 x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  constexpr float LOWEST = -87;               // about the logarithm of the least normal number
  const F32 rounded = x * 1.44269504f + ROUNDER, power = rounded - ROUNDER;
  const F32 rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts, the first product exact
  const F32 near_one = polynomial(rest, 0.00137514085f, 0.00836892182f, 0.0416695337f, 0.166665184f, 0.5f, 1.f, 1.f);
  return x < LOWEST ? F32{} : near_one * F32(U32(rounded) << 23);
}

// Near 0, where 1 - exp(-2x) would cancel, this takes the Taylor series.
FERRUM_INLINE F32 tanh(F32 x) {
  const F32 small = exp_of_negative(-2 * abs(x)), size = (1 - small) / (1 + small);
  const F32 series = x * polynomial(x * x, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f);
  return abs(x) < 0.25f ? series : x < 0 ? -size : size;
}

// x * sigmoid(gate)
FERRUM_INLINE F32 times_sigmoid(F32 x, F32 gate) {
  const F32 small = exp_of_negative(-abs(gate));
  return (gate < 0 ? x * small : x) / (1 + small);
}

// x * Phi(x). The tail of Phi is the Gaussian times a polynomial in t, fitted to a relative error of 6e-8.
FERRUM_INLINE F32 exact_gelu(F32 x) {
  const F32 t = 1 / (1 + 0.25f * abs(x));
  const F32 fit = polynomial(t, 0.0266283967f, -0.15718236f, 0.305112706f, -0.216033917f, 0.208832562f, 0.0299073894f,
                             0.10452466f, 0.0984064577f, 0.0998040835f);
  const F32 tail = exp_of_negative(-0.5f * x * x) * t * fit;
  return x * (x < 0 ? tail : 1 - tail);
}

// In the order of activation.py.
enum class Activation { none, relu, gelu, gelu_tanh, silu, sigmoid, clamped_swiglu };

FERRUM_INLINE F32 activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::relu: return max(F32{}, x);
    case Activation::gelu: return exact_gelu(x);
    case Activation::gelu_tanh: return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::sigmoid: return times_sigmoid(splat(1), x);
    default: return x;
  }
}

// The settings of `clamped_swiglu`, which is only a gate.
struct Clamp {
  float alpha, limit;
};

FERRUM_INLINE F32 apply_gate(Activation activation, Clamp clamp, F32 gate, F32 up) {
  if (activation != Activation::clamped_swiglu) return activate(activation, gate) * up;
  const F32 limit = splat(clamp.limit), capped = gate > limit ? limit : gate;  // comparing keeps a NaN
  return times_sigmoid(capped, capped * clamp.alpha) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
}

}  // namespace ferrum::FERRUM_ISA
