// Splits a QKV projection and rotates its queries and keys.
#include "rope.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void qk_norm_rope(Tensor<T> q, Tensor<T> k, Tensor<T> v, Tensor<const T> qkv, Indices positions,
                  Tensor<const float> cos_sin, Untyped q_norm, Untyped k_norm, float eps, bool interleaved, bool v_norm,
                  float q_growth, Int q_growth_step) {
  positions.check("qk_norm_rope", "positions", 0, cos_sin.shape[0] - 1);
  const Int heads = q.shape[1], kv_heads = k.shape[1], size = q.shape[2];
  const Rope rope{cos_sin, size, eps, interleaved, v_norm, q_growth, q_growth_step};
  parallel(qkv.shape[0], qkv.shape[1] * size, [&](Int token) {
    const Int position = positions(token);
    for (Int head = 0; head < heads; ++head) rope.query(q.at(token, head), qkv.at(token, head), q_norm, position);
    for (Int head = 0; head < kv_heads; ++head) {
      rope.apply(k.at(token, head), qkv.at(token, heads + head), k_norm, position);
      rope.value(v.at(token, head), qkv.at(token, qkv.shape[1] - kv_heads + head));
    }
  });
}

}  // namespace

FERRUM_KERNEL(qk_norm_rope)

}  // namespace ferrum::FERRUM_ISA
