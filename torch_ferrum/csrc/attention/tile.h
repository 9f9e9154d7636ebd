// One tile of query rows against a range of keys: what its two ways of running share.
#pragma once

#include "activation.h"
#include "attention/attention.h"

namespace ferrum::FERRUM_ISA {

// The state of a row's running softmax. The row's output is its weighted values divided by `total`.
struct Softmax {
  float top = -__FLT_MAX__;  // finite, so that no difference is -inf minus -inf
  float total = 0;
};

template <class T>
struct TileTask {
  const Attention<T>& attention;
  const Tile& tile;
  Int kv_head;
  Int begin = oldest(0), end = newest(tile.rows - 1);

  template <class Element>
  Element* row_of(const Tensor<Element>& tensor, Int row) const {
    const Int index = tile.first_row + row, group = attention.group(),
              batch = attention.block_table ? 0 : tile.sequence;
    return tensor.at(batch, tile.first_token + index / group, kv_head * group + index % group);
  }

  bool has_mask() const { return attention.visible || attention.offsets; }

  // What the mask adds to a row's scores for `count` keys.
  F32 mask(Int row, Int first_key, Int count) const {
    if (attention.offsets) return load(row_of(attention.offsets, row) + first_key, count);
    return load(row_of(attention.visible, row) + first_key, count) ? F32{} : splat(-INF);
  }

  Int query_of(Int row) const { return (tile.first_row + row) / attention.group(); }
  Int oldest(Int row) const { return attention.oldest(query_of(row), tile.queries, tile.keys); }
  Int newest(Int row) const { return attention.newest(query_of(row), tile.queries, tile.keys); }
};

// The addresses of up to SIZE of a task's keys and values. The spare places repeat the last, so no other slot is read.
template <class T, Int SIZE>
struct KeyBlock {
  Int start, count;
  const T *keys[SIZE], *values[SIZE];

  KeyBlock() = default;
  KeyBlock(const TileTask<T>& task, Int start) { locate(task, start); }

  void locate(const TileTask<T>& task, Int first) {
    const auto& [k, v, table] = std::tie(task.attention.k, task.attention.v, task.attention.block_table);
    const Int block_size = k.shape[1], key_step = k.strides[1], value_step = v.strides[1];
    const Int wanted = std::min(SIZE, task.end - first);
    for (Int at = 0, index = first / block_size, offset = first % block_size; at < wanted; ++index, offset = 0) {
      const Int page = table ? table(task.tile.sequence, index) : task.tile.sequence;
      const T *page_keys = k.at(page, 0, task.kv_head), *page_values = v.at(page, 0, task.kv_head);
      for (; offset < block_size && at < wanted; ++offset, ++at) {
        keys[at] = page_keys + offset * key_step;
        values[at] = page_values + offset * value_step;
      }
    }
    std::fill(keys + wanted, keys + SIZE, keys[wanted - 1]);
    std::fill(values + wanted, values + SIZE, values[wanted - 1]);
    start = first, count = wanted;
  }

  // A key's place in the block, or the nearer end.
  int place_of(Int key) const { return std::clamp<Int>(key - start, 0, count); }
};

}  // namespace ferrum::FERRUM_ISA
