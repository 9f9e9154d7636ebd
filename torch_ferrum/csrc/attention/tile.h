// One tile of query rows against a range of keys: what its two ways of running share.
#pragma once

#include "attention/attention.h"

namespace ferrum::FERRUM_ISA {

template <class T>
struct TileTask {
  const Attention<T>& attention;
  const Sequence& sequence;
  Int kv_head, first_row, rows;
  Int begin = oldest(0), end = newest(rows - 1);

  Int query_of(Int row) const { return (first_row + row) / attention.group; }
  Int head_of(Int row) const { return kv_head * attention.group + (first_row + row) % attention.group; }
  Int oldest(Int row) const { return attention.scoring.oldest(sequence, query_of(row)); }
  Int newest(Int row) const { return attention.scoring.newest(sequence, query_of(row)); }
  TileTask without_keys() const { return {attention, sequence, kv_head, first_row, rows, 0, 0}; }
  TileTask within(Int low, Int high) const {
    return {attention, sequence, kv_head, first_row, rows, std::max(begin, low), std::min(end, high)};
  }

  // Where the first block of `size` keys starts.
  Int origin(Int size) const { return attention.scoring.invariant ? begin / size * size : begin; }

  template <class Element>
  Element* row_of(const Tensor<Element>& tensor, Int row) const {
    return tensor.at(sequence.batch, sequence.first_token + query_of(row), head_of(row));
  }

  // What the mask adds to a row's scores for `count` keys.
  F32 mask(Int row, Int first_key, Int count) const {
    const Untyped& mask = attention.scoring.mask;
    if (mask.itemsize == sizeof(T)) return load(row_of(mask.as<T>(), row) + first_key, count);
    return load(row_of(mask.as<bool>(), row) + first_key, count) ? F32{} : splat(-INF);
  }

  float sink(Int row) const {
    const Untyped& sinks = attention.scoring.sinks;
    return sinks.itemsize == sizeof(T) ? load(sinks.as<T>().at(head_of(row)), 1)[0]
                                       : *sinks.as<float>().at(head_of(row));
  }
};

template <class T>
FERRUM_INLINE void prefetch_head(const T* head, Int size) {
  for (Int at = 0; at < size; at += CACHE_LINE / sizeof(T)) prefetch_later(head + at);
}

// The addresses of up to SIZE of a task's keys and values. Spare places repeat the nearest, so no other slot is read.
template <class T, Int SIZE>
struct KeyBlock {
  using Addresses = std::uintptr_t __attribute__((vector_size(sizeof(F32))));
  static constexpr int AT_ONCE = sizeof(Addresses) / sizeof(T*);

  Int start, count;
  const T *keys[SIZE + AT_ONCE], *values[SIZE + AT_ONCE];

  // Writes whole vectors, so up to AT_ONCE - 1 places more than `count`.
  static FERRUM_INLINE void list(const T** to, const T* first, Int step, Int count) {
    Addresses lanes;
    unrolled_for (int lane = 0; lane < AT_ONCE; ++lane) lanes[lane] = lane;
    const std::uintptr_t bytes = step * sizeof(T);
    Addresses addresses = reinterpret_cast<std::uintptr_t>(first) + lanes * bytes;
    for (Int at = 0; at < count; at += AT_ONCE, addresses += AT_ONCE * bytes) write(to + at, addresses);
  }

  void locate(const TileTask<T>& task, Int first) {
    const auto& [k, v, table] = std::tie(task.attention.k, task.attention.v, task.attention.block_table);
    const Int block_size = k.shape[1], key_step = k.strides[1], value_step = v.strides[1];
    const Int wanted = std::min(SIZE, task.end - first), skipped = std::max<Int>(task.begin - first, 0);
    const Int slot = task.sequence.first_key + first + skipped;
    for (Int at = skipped, index = slot / block_size, offset = slot % block_size; at < wanted; ++index, offset = 0) {
      const Int page = table ? table(task.sequence.table_row, index) : task.sequence.batch;
      const Int run = std::min(block_size - offset, wanted - at);
      list(keys + at, k.at(page, offset, task.kv_head), key_step, run);
      list(values + at, v.at(page, offset, task.kv_head), value_step, run);
      at += run;
    }
    std::fill_n(keys, skipped, keys[skipped]), std::fill_n(values, skipped, values[skipped]);
    std::fill(keys + wanted, keys + SIZE, keys[wanted - 1]);
    std::fill(values + wanted, values + SIZE, values[wanted - 1]);
    start = first, count = wanted;
  }

  // A key's place in the block, or the nearer end.
  int place_of(Int key) const { return std::clamp<Int>(key - start, 0, count); }
};

}  // namespace ferrum::FERRUM_ISA
