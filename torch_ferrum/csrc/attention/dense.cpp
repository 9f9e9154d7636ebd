// Attention over dense or packed keys and values, and the merge of two results. Tensors are [batch, tokens, heads,
// ...].
#include "attention/attention.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void flash_attention(Tensor<T> out, Tensor<float> lse, Tensor<const T> q, Tensor<const T> k, Tensor<const T> v,
                     Untyped mask, Untyped sinks, float scale, float softcap, Int window, Int lookahead, bool invariant,
                     Workspace& workspace) {
  Attention<T> attention{out, lse, q, k, v, {scale, softcap, window, lookahead, invariant, sinks, mask}};
  attention.reserve(workspace, q.shape[0], true);
  if (workspace.measuring) return;
  for (Int batch = 0; batch < q.shape[0]; ++batch) attention.add({batch, 0, q.shape[1], 0, k.shape[1]});
  attention.run();
}

template <class T>
void varlen_attention(Tensor<T> out, Tensor<float> lse, Tensor<const T> q, Tensor<const T> k, Tensor<const T> v,
                      Indices cu_seqlens_q, Indices cu_seqlens_k, Untyped sinks, float scale, float softcap, Int window,
                      Int lookahead, bool invariant, Workspace& workspace) {
  constexpr const char* OP = "varlen_attention";
  Attention<T> attention{out, lse, q, k, v, {scale, softcap, window, lookahead, invariant, sinks}};
  attention.reserve(workspace, cu_seqlens_q.shape[0], false);
  if (workspace.measuring) return;
  attention.add_packed(OP, cu_seqlens_q, [&](Int index, Int first_token, Int queries) {
    const Int start = cu_seqlens_k(index), end = cu_seqlens_k(index + 1);
    check_index(OP, "cu_seqlens_k", start, 0, k.shape[1]);
    check_index(OP, "cu_seqlens_k", end, start, k.shape[1]);
    return Sequence{0, first_token, queries, start, end - start};
  });
  attention.run();
}

// For x from 1 to 2, by the series of 2 atanh((x - 1) / (x + 1)).
FERRUM_INLINE F32 log_near_one(F32 x) {
  const F32 t = (x - 1) / (x + 1);
  return t * polynomial(t * t, 2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f);
}

template <class T>
void merge_attention(Tensor<T> out, Tensor<float> lse, Tensor<const T> out_a, Tensor<const float> lse_a,
                     Tensor<const T> out_b, Tensor<const float> lse_b) {
  const Int tokens = out.shape[1], heads = out.shape[2], size = out.shape[3];
  parallel(out.shape[0] * tokens, 3 * heads * size, [&](Int index) {
    const Int batch = index / tokens, token = index % tokens;
    for (Int first = 0; first < heads; first += LANES) {  // lanes run along the heads
      const Int count = std::min<Int>(LANES, heads - first);
      const F32 a = gather(lse_a.at(batch, token, first), lse_a.strides[2], count);
      const F32 b = gather(lse_b.at(batch, token, first), lse_b.strides[2], count);
      const F32 highest = max(max(a, b), splat(Softmax{}.row_max));
      const F32 weight_a = exp_of_negative(a - highest), weight_b = exp_of_negative(b - highest);
      const F32 total = weight_a + weight_b, normalizer = total == 0 ? F32{} : 1 / total;
      scatter(lse.at(batch, token, first), lse.strides[2], total == 0 ? splat(-INF) : highest + log_near_one(total),
              count);
      const F32 shares_a = weight_a * normalizer, shares_b = weight_b * normalizer;
      for (Int lane = 0; lane < count; ++lane) {
        const T *from_a = out_a.at(batch, token, first + lane), *from_b = out_b.at(batch, token, first + lane);
        T* to = out.at(batch, token, first + lane);
        const bool has_a = a[lane] != -INF, has_b = b[lane] != -INF;  // a side without keys may hold anything
        const float share_a = shares_a[lane], share_b = shares_b[lane];
        each_vector(size, [&](Int at, Int length) FERRUM_LAMBDA {
          const F32 part_a = has_a ? load(from_a + at, length) * share_a : F32{};
          store(to + at, has_b ? fused(load(from_b + at, length), splat(share_b), part_a) : part_a, length);
        });
      }
    }
  });
}

}  // namespace

FERRUM_KERNEL(flash_attention)
FERRUM_KERNEL(varlen_attention)
FERRUM_KERNEL(merge_attention)

}  // namespace ferrum::FERRUM_ISA
