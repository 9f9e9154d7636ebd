// The activation functions. Metal has no erf, and its tanh can overflow to NaN.
#include "common.h"

// In the order of activation.py.
enum Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu, kSigmoid, kClampedSwiGLU };

inline float times_sigmoid(float x, float gate) {
  const float small = exp(-abs(gate));
  return (gate < 0 ? x * small : x) / (1 + small);
}

// The tail of Phi is the Gaussian times a polynomial in t, fitted to a relative error of 6e-8.
constant constexpr float kTailFit[] = {0.0266283967f, -0.15718236f, 0.305112706f,  -0.216033917f, 0.208832562f,
                                       0.0299073894f, 0.10452466f,  0.0984064577f, 0.0998040835f};

inline float exact_gelu(float x) {
  const float t = 1 / (1 + 0.25f * abs(x));
  float fit = 0;
  UNROLLED for (int i = 0; i < 9; ++i)
    fit = fma(fit, t, kTailFit[i]);
  const float tail = exp(-0.5f * x * x) * t * fit;
  return x * (x < 0 ? tail : 1 - tail);
}

inline float activate(int activation, float x) {
  switch (activation) {
    case kRelu: return x < 0 ? 0.0f : x;  // `max` would hide a NaN
    case kGelu: return exact_gelu(x);
    case kGeluTanh: return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    case kSilu: return times_sigmoid(x, x);
    case kSigmoid: return times_sigmoid(1.0f, x);
    default: return x;
  }
}

// The settings of kClampedSwiGLU, which is only a gate.
struct Clamp {
  float alpha, limit;
};

inline float apply_gate(int activation, constant Clamp& clamping, float gate, float up) {
  if (activation != kClampedSwiGLU) return activate(activation, gate) * up;
  const float limit = clamping.limit, capped = gate > limit ? limit : gate;  // comparing keeps a NaN
  return times_sigmoid(capped, capped * clamping.alpha) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
}

inline float4 activate_quad(int activation, float4 values) {
  for (int i = 0; i < 4; ++i) values[i] = activate(activation, values[i]);
  return values;
}
