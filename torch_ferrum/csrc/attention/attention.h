// Flash-style attention, for dense and for paged keys and values.
#pragma once

#include "gemm/product.h"
#include "rope.h"

namespace ferrum::FERRUM_ISA {

// The rows of a sequence are its queries times the heads that share a KV head. A tile is a run of them.
struct Tile {
  Int sequence;
  Int first_token;  // the sequence's first query, in q
  Int queries, keys;
  Int first_row, rows;
};

template <class T>
struct Attention {
  Tensor<T> out;         // [batch, tokens, heads, D]; paged sequences all lie in batch 0
  Tensor<const T> q;     // likewise
  Tensor<const T> k, v;  // [blocks, block_size, kv_heads, D]
  Indices block_table;   // if absent, sequence s is block s and batch s
  float scale;
  bool causal;
  Int window;                    // 0 for none
  Tensor<const bool> visible{};  // a mask [batch, tokens, heads, keys], of one kind or the other
  Tensor<const T> offsets{};
  bool has_int8_caches = false;  // then k and v describe bytes, not T

  // Set by `reserve` and `add`.
  Tile* tiles = nullptr;
  Int tile_count = 0, max_splits = 1;
  float* partials = nullptr;

  Int group() const { return q.shape[2] / k.shape[2]; }

  // The keys from `oldest` up to but not including `newest` are visible to the sequence's query with this index.
  Int newest(Int query, Int queries, Int keys) const {
    return causal ? std::max<Int>(keys - queries + query + 1, 0) : keys;
  }
  Int oldest(Int query, Int queries, Int keys) const {
    return window ? std::max<Int>(newest(query, queries, keys) - window, 0) : 0;
  }

  // Takes the memory for this many sequences, which hold at most all of q's tokens between them.
  void reserve(Workspace& workspace, Int sequences);
  void add(Int sequence, Int first_token, Int queries, Int keys);
  void run() const;
};

}  // namespace ferrum::FERRUM_ISA
