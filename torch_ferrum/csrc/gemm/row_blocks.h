// gemm under batch invariance: any number of rows, each with the sums that it would have alone.
#pragma once

#include "gemm/few_rows.h"

namespace ferrum::FERRUM_ISA {

// A task takes each block of rows past the same part of the weight, which stays in the cache meanwhile.
template <class T, class Out>
struct RowBlockGemm {
  using Block = StreamedGemm<FormatFor<T>, LANES, 4, T, Out>;

  const Prologue<T>& prologue;
  Tensor<const T> weight;
  const Epilogue<Out>& epilogue;
  Int threads;

  // A block's rows of x stay in the first-level cache.
  static constexpr Int BLOCK_BYTES = 24 << 10, TILE_ROWS = Block::MAX_VECTORS;
  const Int row_bytes = std::max<Int>(padded_words<FormatFor<T>>(weight.shape[1]), 1) * sizeof(float);
  const Int height = std::clamp(BLOCK_BYTES / row_bytes, TILE_ROWS, MAX_FEW_ROWS) / TILE_ROWS * TILE_ROWS;
  const Int rows = epilogue.out.shape[0], count = ceil_div(rows, height);
  const Block whole{prologue, weight, epilogue, threads};

  Int packed_bytes() const { return whole.packed_bytes(); }
  Tasks packs() const { return {count, whole.packs().elements * height}; }
  Tasks blocks() const { return {whole.tasks, whole.blocks().elements * ceil_div(rows, TILE_ROWS)}; }

  void pack(void* memory, Int index) const {
    with_block(index, [&](const Block& block, Int start) {
      for (Int row = 0; row < block.rows; ++row) block.pack(static_cast<float*>(memory) + start, row);
    });
  }

  void multiply(const void* memory, Int task) const {
    for (Int index = 0; index < count; ++index) {
      with_block(index, [&](const Block& block, Int start) {
        block.multiply(static_cast<const float*>(memory) + start, task);
      });
    }
  }

  // Calls `body(block, its first packed word)`.
  template <class Body>
  void with_block(Int index, const Body& body) const {
    const Int first = index * rows / count, shape[] = {(index + 1) * rows / count - first, epilogue.out.shape[1]};
    const Prologue<T> before = prologue.from_row(first);
    const Epilogue<Out> after = epilogue.from_row(first, shape);
    body(Block{before, weight, after, threads}, first * padded_words<FormatFor<T>>(whole.K));
  }
};

template <class T, class Out, class Body>
void with_row_block_gemm(const Prologue<T>& prologue, Tensor<const T> weight, const Epilogue<Out>& epilogue,
                         Int threads, const Body& body) {
  if (epilogue.out.shape[0] == 1) return with_streamed_gemm(prologue, weight, epilogue, threads, body);
  body(RowBlockGemm<T, Out>{prologue, weight, epilogue, threads});
}

}  // namespace ferrum::FERRUM_ISA
