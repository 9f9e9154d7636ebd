// Multiplies each expert's rows by its matrix. All experts share one round of tasks to pack and one to multiply.
#pragma once

#include <span>

#include "gemm/tiled.h"
#include "quantized/gemm.h"

namespace ferrum::FERRUM_ISA {

// The rows that go to one expert, among all rows in the order of their experts.
struct Group {
  Int expert, first_row, rows;
  Int packed_start, first_pack, first_block;  // in the product under way
};

// A matrix for each expert.
struct Stack {
  Untyped matrices;
  Format format;

  template <class T>
  Tensor<const T> matrix(Int expert) const {
    const Tensor<const T> all = matrices.as<T>();
    return {all.at(expert), all.rank - 1, all.shape + 1, all.strides + 1};
  }

  Int matrix_rows() const { return matrices.shape[1] * (format.group ? TILE : 1); }
};

// As in gemm.py.
struct Tiling {
  Method method;
  Int block_rows, few_rows;
};

// No product packs x in more than float32, whole vectors of rows and whole vectors in a row.
inline Int most_packed_bytes(Int rows, Int groups, Int K) {
  return (rows + groups * (LANES - 1)) * padded_words<Singles>(K) * sizeof(float) + groups * CACHE_LINE;
}

template <class T, class Out>
struct GroupedProduct {
  Prologue<T> prologue;
  Stack stack;
  Epilogue<Out> epilogue;
  Tiling tiling;
  std::span<Group> groups;

  const Int threads = ceil_div(thread_count(), groups.size());
  const Multipliers multipliers = stack.format.group ? multipliers_for(stack.format) : Multipliers{};

  void run(char* packed) const {
    Int bytes = 0;
    Tasks packs{}, blocks{};  // with the elements of all tasks
    for (Group& group : groups) {
      group.packed_start = bytes, group.first_pack = packs.count, group.first_block = blocks.count;
      with_product(group, [&](const auto& product) {
        bytes += round_up(product.packed_bytes(), CACHE_LINE);
        add(packs, product.packs());
        add(blocks, product.blocks());
      });
    }
    each_task(packs, &Group::first_pack, packed, [](const auto& product, char* x, Int task) { product.pack(x, task); });
    each_task(blocks, &Group::first_block, packed,
              [](const auto& product, char* x, Int task) { product.multiply(x, task); });
  }

 private:
  static void add(Tasks& total, Tasks more) {
    total = {total.count + more.count, total.elements + more.count * more.elements};
  }

  template <class Step>
  void each_task(Tasks total, Int Group::* first_task, char* packed, const Step& step) const {
    parallel(total.count, total.elements / total.count, [&](Int task) {
      const auto has_begun = [&](const Group& group) { return group.*first_task <= task; };
      const Group& group = std::partition_point(groups.begin(), groups.end(), has_begun)[-1];
      with_product(group,
                   [&](const auto& product) { step(product, packed + group.packed_start, task - group.*first_task); });
    });
  }

  template <class Body>
  void with_product(const Group& group, const Body& body) const {
    const Int shape[] = {group.rows, epilogue.out.shape[1]};
    const Prologue<T> before = prologue.from_row(group.first_row);
    Epilogue<Out> after = epilogue.from_row(group.first_row, shape);
    if (after.bias) after.bias.data = after.bias.at(group.expert);

    if (stack.format.group) {
      const PackedWeight weight{stack.matrix<char>(group.expert), stack.format};
      return body(QuantizedGemm<T, Out>{before, weight, after, multipliers, MAX_BLOCK_ROWS, threads});
    }
    const Tensor<const T> weight = stack.matrix<T>(group.expert);
    if (group.rows <= tiling.few_rows) return with_streamed_gemm(before, weight, after, threads, body);
    with_tiled_gemm(tiling.method, before, weight, after, tiling.block_rows, threads, body);
  }
};

}  // namespace ferrum::FERRUM_ISA
