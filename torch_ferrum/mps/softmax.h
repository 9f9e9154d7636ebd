// The end of a row's online softmax: its sink, its output and its log-sum-exp.
#include "common.h"

// A row max starts here. Being finite, it gives a hidden key the weight 0 and never NaN.
constant constexpr float kLowest = -FLT_MAX;

// One element of a row, before the division by `row_sum`.
struct Weighted {
  float value, row_max, row_sum;
};

// A value with one logit, such as a sink or the result over other keys.
inline Weighted with_logit(float value, float logit) {
  if (logit == -INFINITY) return {0.0f, kLowest, 0.0f};
  return {value, logit, 1.0f};
}

inline Weighted joined(Weighted a, Weighted b) {
  const float highest = max(a.row_max, b.row_max);
  const float share_a = fast::exp(a.row_max - highest), share_b = fast::exp(b.row_max - highest);
  return {a.value * share_a + b.value * share_b, highest, a.row_sum * share_a + b.row_sum * share_b};
}

// The output is dense rows of `size`, with heads inside tokens.
struct Output {
  int size, heads, splits;
  bool has_lse, has_sinks, float_sinks;
};

template <typename T>
inline void store_output(constant Output& s, device T* out, device float* lse, const device T* sinks, long row, int d,
                         Weighted sums) {
  if (s.has_sinks) {
    const long head = row % s.heads;
    const float sink = s.float_sinks ? reinterpret_cast<const device float*>(sinks)[head] : float(sinks[head]);
    sums = joined(sums, with_logit(0.0f, sink));
  }
  out[row * s.size + d] = T(sums.row_sum == 0 ? 0.0f : sums.value / sums.row_sum);
  if (s.has_lse && d == 0) lse[row] = sums.row_sum == 0 ? -INFINITY : sums.row_max + log(sums.row_sum);
}

// Writes an element of the output, or of one split's row, which its row max and row sum follow.
template <typename T>
inline void store_result(constant Output& s, device T* out, device float* lse, device float* partial,
                         const device T* sinks, long row, int split, int d, Weighted sums) {
  if (d >= s.size) return;
  if (s.splits == 1) return store_output(s, out, lse, sinks, row, d, sums);
  partial += (row * s.splits + split) * (s.size + 2);
  partial[d] = sums.value;
  if (d == 0) {
    partial[s.size] = sums.row_max;
    partial[s.size + 1] = sums.row_sum;
  }
}
