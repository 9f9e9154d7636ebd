// What every way of running gemm shares: the norm before the product, and the steps after it.
#pragma once

#include "activation.h"
#include "gemm/product.h"
#include "norm.h"

namespace ferrum::FERRUM_ISA {

// As in __init__.py. `widened_tiles` multiplies bfloat16 as float32. `invariant` sums as passes.h says.
enum class Method { streamed, transposed, tiles, widened_tiles, amx, invariant };

template <class T>
struct Prologue {
  Tensor<const T> x;
  NormWeight<T> norm_weight;
  float eps;
  const Int* chosen = nullptr;  // the rows of x to multiply, if not all in order

  NormedRow<T> row(Int index) const { return {x.at(chosen ? chosen[index] : index), norm_weight, x.shape[1], eps}; }

  Prologue from_row(Int first) const {
    Prologue rest = *this;
    chosen ? void(rest.chosen += first) : void(rest.x.data = x.at(first));
    return rest;
  }
};

// A vector of a row's words.
template <class Format, class T>
FERRUM_INLINE F32 words_of(const NormedRow<T>& row, Int start, Int count) {
  return row.weight ? Format::encode(row, start, count) : Format::words(row.x + start, count);
}

template <class T>
struct Epilogue {
  Tensor<T> out;
  Tensor<const T> bias, residual;
  Activation activation;
  bool gated;  // activation(gate) * up, as in SwiGLU
  Clamp clamp{};

  // Each output column takes the products with this many weight rows, `out.shape[1]` apart.
  int parts() const { return gated ? 2 : 1; }

  // For an output of `shape`, which must outlive the result.
  Epilogue from_row(Int first, const Int* shape) const {
    Epilogue rest = *this;
    rest.out = {out.at(first), 2, shape, out.strides};
    if (residual) rest.residual.data = residual.at(first);
    return rest;
  }

  // For a block under a cache line wide. Another core has often used these lines last, which makes them slow to get.
  void prefetch_block(Int rows, Int first_column, Int columns) const {
    for (Int row = 0; row < rows; ++row) {
      prefetch(out.at(row, first_column), (columns - 1) * sizeof(T));
      if (residual) prefetch(residual.at(row, first_column), (columns - 1) * sizeof(T));
    }
  }

  void prefetch_row(Int row, Int first_column, Int columns) const {
    for (Int at = first_column; at < first_column + columns; at += CACHE_LINE / sizeof(T)) {
      prefetch_later(out.at(row, at));
      if (residual) prefetch_later(residual.at(row, at));
    }
  }

  // Finishes a block of the output. Its sums are at `sums[row * row_stride + part * part_stride + column]`.
  template <class Sum>
  FERRUM_NOINLINE void finish(Int first_row, Int rows, Int first_column, Int columns, const Sum* sums, Int row_stride,
                     Int part_stride) const {
    for (Int row = first_row; row < first_row + rows; ++row, sums += row_stride) {
      T* to = out.at(row, first_column);
      const T* added = residual ? residual.at(row, first_column) : nullptr;
      each_vector(columns, [&](Int at, Int count) FERRUM_LAMBDA {
        const auto part = [&](int index) FERRUM_LAMBDA {
          const F32 value = load(sums + index * part_stride + at, count);
          return bias ? value + load(bias.data + index * out.shape[1] + first_column + at, count) : value;
        };
        const F32 value = gated ? apply_gate(activation, clamp, part(0), part(1)) : activate(activation, part(0));
        store(to + at, added ? value + load(added + at, count) : value, count);
      });
    }
  }
};

// The arguments of `parallel`.
struct Tasks {
  Int count, elements;
};

// A product runs in two rounds of tasks, which lets several products share the rounds. `pack` lays x out in memory of
// `packed_bytes`, and `multiply` reads it there. How the output is cut into tasks changes no sum.
template <class Product>
void run_product(const Product& product, Workspace& workspace) {
  char* packed = workspace.take<char>(product.packed_bytes());
  if (workspace.measuring) return;
  const Tasks packs = product.packs(), blocks = product.blocks();
  parallel(packs.count, packs.elements, [&](Int task) { product.pack(packed, task); });
  parallel(blocks.count, blocks.elements, [&](Int task) { product.multiply(packed, task); });
}

}  // namespace ferrum::FERRUM_ISA
