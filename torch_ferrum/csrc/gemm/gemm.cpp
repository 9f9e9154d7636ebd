// Matrix products, with the neighbouring steps of a transformer layer fused in.
#include "gemm/tiled.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void gemm(Tensor<T> out, Tensor<const T> x, Tensor<const T> weight, Tensor<const T> bias, Tensor<const T> residual,
          Untyped norm_weight, Activation activation, bool gated, float eps, Method method, Int block_rows,
          Workspace& workspace) {
  const Prologue<T> prologue{x, norm_weight, eps};
  const Epilogue<T> epilogue{out, bias, residual, activation, gated};
  const Int threads = thread_count();
  const auto run = [&](const auto& product) { run_product(product, workspace); };
  switch (method) {
    case Method::streamed: return with_streamed_gemm(prologue, weight, epilogue, threads, run);
    case Method::transposed: return gemm_transposed(prologue, weight, epilogue, workspace);
    default: return with_tiled_gemm(method, prologue, weight, epilogue, block_rows, threads, run);
  }
}

// One product after another, in the same workspace.
template <class T>
void head_gemm(Tensor<T> out, Tensor<const T> x, Tensor<const T> weight, Method method, Int block_rows,
               Workspace& workspace) {
  for (Int head = 0; head < weight.shape[0]; ++head) {
    const auto own = [&]<class Element>(Tensor<Element> all) {
      return Tensor<Element>{all.at(head), 2, all.shape + 1, all.strides + 1};
    };
    workspace.used = 0;
    gemm<T>(own(out), own(x), own(weight), {}, {}, {}, Activation::none, false, 0, method, block_rows, workspace);
    if (workspace.measuring) return;
  }
}

// The steps that follow a product from another library.
template <class T>
void gemm_epilogue(Tensor<T> out, Tensor<const T> product, Tensor<const T> residual, Activation activation,
                   bool gated) {
  const Epilogue<T> epilogue{out, {}, residual, activation, gated};
  parallel_pieces(out.shape[0], out.shape[1], [&](Int row, Int start, Int length) {
    epilogue.finish(row, 1, start, length, product.at(row, start), 0, out.shape[1]);
  });
}

}  // namespace

FERRUM_KERNEL(gemm)
FERRUM_KERNEL(head_gemm)
FERRUM_KERNEL(gemm_epilogue)

}  // namespace ferrum::FERRUM_ISA
