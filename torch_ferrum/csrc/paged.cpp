// Causal attention over a paged KV cache.
#include "attention/attention.h"
#include "kv_cache.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T, class Element>
Tensor<const T> read_only(Tensor<Element> tensor) {
  return {reinterpret_cast<const T*>(tensor.data), tensor.rank, tensor.shape, tensor.strides};
}

template <class T, class Entry>
Attention<T> over_caches(Tensor<T> out, Tensor<const T> q, Tensor<Entry> k, Tensor<Entry> v, Indices block_table,
                         float scale, Int window) {
  return {out,
          q,
          read_only<T>(k),
          read_only<T>(v),
          block_table,
          scale,
          true,
          window,
          {},
          {},
          sizeof(Entry) == sizeof(Code)};
}

// Adds a sequence, after checking its length and every block that its queries can see.
template <class T>
void add_checked(const char* op, Attention<T>& attention, Int sequence, Int first_token, Int queries, Int keys) {
  const Int block_size = attention.k.shape[1];
  check_index(op, "seq_lens", keys, 0, attention.block_table.shape[1] * block_size);
  for (Int index = attention.oldest(0, queries, keys) / block_size; queries > 0 && index * block_size < keys; ++index) {
    check_index(op, "block_table", attention.block_table(sequence, index), 0, attention.k.shape[0] - 1);
  }
  attention.add(sequence, first_token, queries, keys);
}

// `out` and `q` are [1, tokens, heads, D].
template <class T, class Entry = T>
void paged_attention(Tensor<T> out, Tensor<const T> q, Tensor<const Entry> k_cache, Tensor<const Entry> v_cache,
                     Indices block_table, Indices cu_seqlens_q, Indices seq_lens, float scale, Int window,
                     Workspace& workspace) {
  constexpr const char* OP = "paged_attention";
  const Int sequences = seq_lens.shape[0], tokens = q.shape[1];
  Attention<T> attention = over_caches(out, q, k_cache, v_cache, block_table, scale, window);
  attention.reserve(workspace, sequences);
  if (workspace.measuring) return;

  check_index(OP, "cu_seqlens_q", cu_seqlens_q(0), 0, 0);
  for (Int sequence = 0; sequence < sequences; ++sequence) {
    const Int start = cu_seqlens_q(sequence), end = cu_seqlens_q(sequence + 1);
    check_index(OP, "cu_seqlens_q", end, start, tokens);
    add_checked(OP, attention, sequence, start, end - start, seq_lens(sequence));
  }
  const Int token_size = q.shape[2] * q.shape[3];
  std::fill(out.data + cu_seqlens_q(sequences) * token_size, out.data + tokens * token_size, T{});
  attention.run();
}

// `out` is [1, sequences, heads, D].
template <class T, class Entry = T>
void decode_attention(Tensor<T> out, Tensor<const T> qkv, Tensor<const float> cos_sin, Tensor<Entry> k_cache,
                      Tensor<Entry> v_cache, Indices block_table, Indices seq_lens, Untyped q_norm, Untyped k_norm,
                      float eps, bool interleaved, float scale, Int window, Workspace& workspace) {
  constexpr const char* OP = "decode_attention";
  const Int sequences = out.shape[1], heads = out.shape[2], size = out.shape[3];
  const Int block_size = k_cache.shape[1], kv_heads = k_cache.shape[2];
  Tensor<T> q = out;
  q.data = workspace.take<T>(sequences * heads * size);
  Attention<T> attention = over_caches(out, read_only<T>(q), k_cache, v_cache, block_table, scale, window);
  attention.reserve(workspace, sequences);
  if (workspace.measuring) return;

  seq_lens.check(OP, "seq_lens", 0, std::min(cos_sin.shape[0], block_table.shape[1] * block_size));
  for (Int sequence = 0; sequence < sequences; ++sequence) {
    add_checked(OP, attention, sequence, sequence, 1, seq_lens(sequence));
  }

  const Rope rope{cos_sin, size, eps, interleaved};
  parallel(sequences, 2 * qkv.shape[1] * size, [&](Int sequence) {
    const Int position = seq_lens(sequence) - 1;
    if (position < 0) return;
    const Int block = block_table(sequence, position / block_size), offset = position % block_size;
    for (Int head = 0; head < heads; ++head) {
      rope.apply(q.at(0, sequence, head), qkv.at(sequence, head), q_norm, position);
    }
    for (Int head = 0; head < kv_heads; ++head) {
      T key[MAX_HEAD_SIZE];
      rope.apply(key, qkv.at(sequence, heads + head), k_norm, position);
      write_head(k_cache, block, offset, head, key);
      write_head(v_cache, block, offset, head, qkv.at(sequence, heads + kv_heads + head));
    }
  });
  attention.run();
}

template <class T>
constexpr auto paged_attention_int8 = paged_attention<T, Code>;
template <class T>
constexpr auto decode_attention_int8 = decode_attention<T, Code>;

}  // namespace

FERRUM_KERNEL(paged_attention)
FERRUM_KERNEL(decode_attention)
FERRUM_KERNEL(paged_attention_int8)
FERRUM_KERNEL(decode_attention_int8)

}  // namespace ferrum::FERRUM_ISA
