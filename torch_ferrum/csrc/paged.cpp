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
Attention<T> over_caches(Tensor<T> out, Tensor<float> lse, Tensor<const T> q, Tensor<Entry> k, Tensor<Entry> v,
                         Indices block_table, Scoring scoring) {
  return {out, lse, q, read_only<T>(k), read_only<T>(v), scoring, block_table, sizeof(Entry) == sizeof(Code)};
}

// Checks the sequence's length, and every block that its queries can see.
template <class T>
Sequence checked(const char* op, const Attention<T>& attention, Int table_row, Int first_token, Int queries, Int keys) {
  const Int block_size = attention.k.shape[1];
  check_index(op, "seq_lens", keys, 0, attention.block_table.shape[1] * block_size);
  const Sequence sequence{0, first_token, queries, 0, keys, table_row};
  const Int oldest = attention.scoring.oldest(sequence, 0);
  for (Int index = oldest / block_size; queries > 0 && index * block_size < keys; ++index) {
    check_index(op, "block_table", attention.block_table(table_row, index), 0, attention.k.shape[0] - 1);
  }
  return sequence;
}

// `out`, `lse` and `q` are [1, tokens, heads, ...].
template <class T, class Entry = T>
void paged_attention(Tensor<T> out, Tensor<float> lse, Tensor<const T> q, Tensor<const Entry> k_cache,
                     Tensor<const Entry> v_cache, Indices block_table, Indices cu_seqlens_q, Indices seq_lens,
                     Untyped sinks, float scale, float softcap, Int window, Int lookahead, bool invariant,
                     Workspace& workspace) {
  constexpr const char* OP = "paged_attention";
  const Scoring scoring{scale, softcap, window, lookahead, invariant, sinks};
  Attention<T> attention = over_caches(out, lse, q, k_cache, v_cache, block_table, scoring);
  attention.reserve(workspace, cu_seqlens_q.shape[0], false);
  if (workspace.measuring) return;
  attention.add_packed(OP, cu_seqlens_q, [&](Int index, Int first_token, Int queries) {
    return checked(OP, attention, index, first_token, queries, seq_lens(index));
  });
  attention.run();
}

// `out` is [1, sequences, heads, D].
template <class T, class Entry = T>
void decode_attention(Tensor<T> out, Tensor<const T> qkv, Tensor<const float> cos_sin, Tensor<Entry> k_cache,
                      Tensor<Entry> v_cache, Indices block_table, Indices seq_lens, Untyped q_norm, Untyped k_norm,
                      Untyped sinks, float eps, bool interleaved, bool v_norm, float q_growth, Int q_growth_step,
                      float scale, float softcap, Int window, Int lookahead, bool invariant, Workspace& workspace) {
  constexpr const char* OP = "decode_attention";
  const Int sequences = out.shape[1], heads = out.shape[2], size = out.shape[3];
  const Int block_size = k_cache.shape[1], new_heads = qkv.shape[1] > heads ? k_cache.shape[2] : 0;
  Tensor<T> q = out;
  q.data = workspace.take<T>(sequences * heads * size);
  const Scoring scoring{scale, softcap, window, lookahead, invariant, sinks};
  Attention<T> attention = over_caches(out, {}, read_only<T>(q), k_cache, v_cache, block_table, scoring);
  attention.reserve(workspace, sequences, false);
  if (workspace.measuring) return;

  seq_lens.check(OP, "seq_lens", 0, std::min(cos_sin.shape[0], block_table.shape[1] * block_size));
  for (Int sequence = 0; sequence < sequences; ++sequence) {
    attention.add(checked(OP, attention, sequence, sequence, 1, seq_lens(sequence)));
  }

  const Rope rope{cos_sin, size, eps, interleaved, v_norm, q_growth, q_growth_step};
  parallel(sequences, 2 * qkv.shape[1] * size, [&](Int sequence) {
    const Int position = seq_lens(sequence) - 1;
    if (position < 0) return;
    const Int block = block_table(sequence, position / block_size), offset = position % block_size;
    for (Int head = 0; head < heads; ++head) {
      rope.query(q.at(0, sequence, head), qkv.at(sequence, head), q_norm, position);
    }
    for (Int head = 0; head < new_heads; ++head) {
      T entry[MAX_HEAD_SIZE];
      rope.apply(entry, qkv.at(sequence, heads + head), k_norm, position);
      write_head(k_cache, block, offset, head, entry);
      rope.value(entry, qkv.at(sequence, qkv.shape[1] - new_heads + head));
      write_head(v_cache, block, offset, head, entry);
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
