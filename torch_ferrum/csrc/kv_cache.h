// Writes to a paged KV cache.
#pragma once

#include "kernel.h"
#include "strided.h"

namespace ferrum::FERRUM_ISA {

template <class T>
void write_head(const Tensor<T>& cache, Int block, Int offset, Int head, const T* values) {
  copy(cache.at(block, offset, head), cache.strides[3], values, 1, cache.shape[3]);
}

}  // namespace ferrum::FERRUM_ISA
