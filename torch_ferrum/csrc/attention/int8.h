// Attention over an int8 cache. Runs of keys and values are widened in turn, and attended to as dense ones.
#pragma once

#include "attention/tile.h"
#include "kv_cache.h"

namespace ferrum::FERRUM_ISA {

template <class T>
void widen_heads(T* to, const Tensor<const T>& cache, const TileTask<T>& task, Int first, Int count) {
  const Tensor<const Code> codes{reinterpret_cast<const Code*>(cache.data), cache.rank, cache.shape, cache.strides};
  const Int block_size = codes.shape[1], size = codes.shape[3] - SCALE_BYTES;
  const auto head = [&](Int index, Int offset) {
    return codes.at(task.attention.block_table(task.sequence.table_row, index), offset, task.kv_head);
  };
  for (Int index = first / block_size, offset = first % block_size; count > 0; ++index, offset = 0) {
    const Code* from = head(index, offset);
    const Int to_later = head(std::min(index + 2, (task.end - 1) / block_size), offset) - from;
    for (; offset < block_size && count > 0; ++offset, --count, from += codes.strides[1], to += size) {
      for (Int at = 0; at < size + SCALE_BYTES; at += CACHE_LINE) prefetch(from, to_later + at);
      widen_head(to, from, size);
    }
  }
}

// Calls `body(dense task)` for each run of the task's keys.
template <class T, class Body>
FERRUM_NOINLINE void each_widened_run(const TileTask<T>& task, const Body& body) {
  alignas(CACHE_LINE) T keys[Attention<T>::WIDENED_ROOM], values[Attention<T>::WIDENED_ROOM];
  const Attention<T>& paged = task.attention;
  const Int run = paged.widened_keys();
  const Int shape[] = {1, run, paged.k.shape[2]};
  const Int key_strides[] = {0, paged.key_size(), 0, 1}, value_strides[] = {0, paged.value_size(), 0, 1};
  Attention<T> dense = paged;
  dense.k = {keys, 4, shape, key_strides}, dense.v = {values, 4, shape, value_strides}, dense.block_table = {};
  dense.has_int8_caches = false;
  for (Int start = task.origin(run); start < task.end; start += run) {
    const Int count = std::min(run, task.end - start), skipped = std::max<Int>(task.begin - start, 0);
    widen_heads(keys + skipped * paged.key_size(), paged.k, task, start + skipped, count - skipped);
    widen_heads(values + skipped * paged.value_size(), paged.v, task, start + skipped, count - skipped);
    Sequence shifted = task.sequence;
    shifted.keys -= start;  // so that the run starts at key 0
    body(TileTask<T>{dense, shifted, task.kv_head, task.first_row, task.rows, skipped, count});
  }
}

}  // namespace ferrum::FERRUM_ISA
