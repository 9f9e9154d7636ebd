// Attention over dense or packed keys and values, and the merge of two results. Tensors are [batch, tokens, heads,
// ...].
#include "attention/attention.h"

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

template <class T>
void merge_attention(Tensor<T> out, Tensor<float> lse, Tensor<const T> out_a, Tensor<const float> lse_a,
                     Tensor<const T> out_b, Tensor<const float> lse_b) {
  const Int tokens = out.shape[1], heads = out.shape[2], size = out.shape[3];
  parallel(out.shape[0] * tokens, 3 * heads * size, [&](Int index) {
    for (Int head = 0, batch = index / tokens, token = index % tokens; head < heads; ++head) {
      const auto row = [&](const auto& tensor) { return tensor.at(batch, token, head); };
      const Softmax a = Softmax::of(*row(lse_a)), b = Softmax::of(*row(lse_b));
      Softmax both = a;
      const Softmax::Rescaling factor = both.join(b);
      const float share_a = factor.own * both.normalizer(), share_b = factor.other * both.normalizer();
      const T *from_a = row(out_a), *from_b = row(out_b);
      T* to = row(out);
      each_vector(size, [&](Int at, Int count) FERRUM_LAMBDA {
        const F32 part_a = a.row_sum == 0 ? F32{} : load(from_a + at, count) * share_a;
        store(to + at, b.row_sum == 0 ? part_a : part_a + load(from_b + at, count) * share_b, count);
      });
      *row(lse) = both.log_sum_exp();
    }
  });
}

}  // namespace

FERRUM_KERNEL(flash_attention)
FERRUM_KERNEL(varlen_attention)
FERRUM_KERNEL(merge_attention)

}  // namespace ferrum::FERRUM_ISA
