// Caches the latents of MLA. Its `head_gemm` is with the other products.
#include "rope.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void latent_append(Tensor<T> out, Tensor<const T> q, Tensor<const T> q_rope, Tensor<const T> latents, Indices positions,
                   Tensor<const float> cos_sin, Untyped norm_weight, Tensor<T> cache, Indices slots, float eps,
                   bool interleaved) {
  const Int heads = q.shape[1], rank = q.shape[2], block_size = cache.shape[1];
  positions.check("latent_append", "positions", 0, cos_sin.shape[0] - 1);
  slots.check("latent_append", "slots", -1, cache.shape[0] * block_size - 1);
  const Rope rope{cos_sin, q_rope.shape[2], eps, interleaved, false, 0, 1};
  parallel(q.shape[0], heads * rank, [&](Int token) {
    const Int position = positions(token), slot = slots(token);
    for (Int head = 0; head < heads; ++head) {
      std::copy_n(q.at(token, head), rank, out.at(token, head));
      rope.apply(out.at(token, head) + rank, q_rope.at(token, head), {}, position);
    }
    if (slot < 0) return;
    T* entry = cache.at(slot / block_size, slot % block_size);
    const NormedRow<T> latent(latents.at(token), norm_weight, rank, eps);
    each_vector(rank, [&](Int at, Int count) FERRUM_LAMBDA { store(entry + at, latent(at, count), count); });
    rope.apply(entry + rank, latents.at(token) + rank, {}, position);
  });
}

}  // namespace

FERRUM_KERNEL(latent_append)

}  // namespace ferrum::FERRUM_ISA
