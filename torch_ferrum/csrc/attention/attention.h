// Flash-style attention, for dense, packed and paged keys and values.
#pragma once

#include "attention/softmax.h"
#include "gemm/product.h"
#include "rope.h"

namespace ferrum::FERRUM_ISA {

constexpr int MAX_KEY_SIZE = 576;  // values have at most MAX_HEAD_SIZE

// A sequence's rows are its queries times the heads of a GQA group. A tile is a run of them.
struct Sequence {
  Int batch;  // in q and out; also in k and v, unless they are paged
  Int first_token, queries;
  Int first_key, keys;
  Int table_row = 0;

  // Set by `Attention::run`. A task is one split of the keys, for one tile and one KV head.
  Int tiles = 0, splits = 1;
  Int first_task = 0, first_partial = 0;
};

// How the product of a query and a key becomes a logit.
struct Scoring {
  float scale;
  float softcap;          // 0 for none
  Int window, lookahead;  // a query at position p sees the keys above p - window, up to p + lookahead
  bool invariant;         // whether a row's sums must follow its keys' positions alone
  Untyped sinks;          // [heads], of float or T
  Untyped mask{};         // [batch, tokens, heads, keys], of bool or T

  // The sequence's query with this index sees the keys from `oldest` up to but not including `newest`.
  Int oldest(const Sequence& sequence, Int query) const {
    return std::max<Int>(sequence.keys - sequence.queries + query + 1 - window, 0);
  }
  Int newest(const Sequence& sequence, Int query) const {
    return std::min(std::max<Int>(sequence.keys - sequence.queries + query + 1 + lookahead, 0), sequence.keys);
  }

  // Applies the soft cap, in place, to whole vectors of scores that still lack this factor.
  FERRUM_NOINLINE void cap(float* scores, Int count, float factor) const {
    const float limit = softcap, inverse = 1 / limit;
    for (Int at = 0; at < count; at += LANES) store(scores + at, limit * tanh(load(scores + at) * factor * inverse));
  }
};

template <class T>
struct Attention {
  Tensor<T> out;         // [batch, tokens, heads, Dv]
  Tensor<float> lse;     // [batch, tokens, heads], if wanted
  Tensor<const T> q;     // [batch, tokens, heads, D]
  Tensor<const T> k, v;  // [blocks or batch, block_size or keys, kv_heads, D or Dv]
  Scoring scoring;
  Indices block_table{};
  bool has_int8_caches = false;  // then k and v describe bytes, not T
  Int group = q.shape[2] / k.shape[2];

  // Set by `reserve` and `add`.
  Sequence* sequences = nullptr;
  Int sequence_count = 0;
  float* partials = nullptr;  // the results of splits, if there is room for any
  Int most_split_tasks = 0;

  Int key_size() const { return q.shape[3]; }
  Int value_size() const { return out.shape[3]; }

  // The keys of an int8 cache that are widened at once.
  static constexpr Int WIDENED_ROOM = std::max<Int>(32768 / sizeof(T), 16 * MAX_KEY_SIZE);
  Int widened_keys() const { return WIDENED_ROOM / key_size() / 16 * 16; }

  // If invariant, each such run of keys has a softmax of its own, whether or not it is a split. They join in order.
  Int segment_keys() const { return has_int8_caches ? widened_keys() : 512; }

  // Takes the memory for this many sequences. `alike` says that all have the same lengths.
  void reserve(Workspace& workspace, Int count, bool alike);
  void add(const Sequence& sequence) {
    if (sequence.queries > 0) sequences[sequence_count++] = sequence;
  }

  // Adds `sequence(index, first token, queries)` for each span of `cu_seqlens_q`, and the padding as one with no keys.
  template <class Make>
  void add_packed(const char* op, Indices cu_seqlens_q, const Make& sequence) {
    const Int count = cu_seqlens_q.shape[0] - 1, tokens = q.shape[1];
    check_index(op, "cu_seqlens_q", cu_seqlens_q(0), 0, 0);
    for (Int index = 0; index < count; ++index) {
      const Int start = cu_seqlens_q(index), end = cu_seqlens_q(index + 1);
      check_index(op, "cu_seqlens_q", end, start, tokens);
      add(sequence(index, start, end - start));
    }
    add({0, cu_seqlens_q(count), tokens - cu_seqlens_q(count), 0, 0});
  }

  void run() const;
};

}  // namespace ferrum::FERRUM_ISA
