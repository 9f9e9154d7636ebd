// Products with packed weights, and lookups in them.
#include "quantized/gemm.h"
#include "quantized/product.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void quantized_gemm(Tensor<T> out, Tensor<const T> x, Tensor<const char> records, Tensor<const T> bias,
                    Tensor<const T> residual, Untyped norm_weight, Format format, Activation activation, bool gated,
                    float eps, Int block_rows, Workspace& workspace) {
  const Prologue<T> prologue{x, norm_weight, eps};
  const Epilogue<T> epilogue{out, bias, residual, activation, gated};
  const PackedWeight weight{records, format};
  run_product(QuantizedGemm<T>{prologue, weight, epilogue, multipliers_for(format), block_rows, thread_count()},
              workspace);
}

template <class Codes>
void decode_row_block(float* to, const PackedWeight& weight, Int row, Int block) {
  FloatBlock decoded;
  decoded.take(weight, Strip(weight, row - row % LANES), Place<Codes>(weight, block));
  for (int column = 0; column < BLOCK; ++column) to[column] = decoded.values[column][row % LANES];
}

template <class T>
void quantized_embedding_lookup(Tensor<T> out, Tensor<const char> records, Indices ids, Format format, Int table_rows) {
  ids.check("quantized_embedding_lookup", "ids", 0, table_rows - 1);
  const PackedWeight table{records, format};
  decltype(&decode_row_block<Codes<4>>) decode = nullptr;
  with_codes(format, [&]<class Codes>(Codes) { decode = decode_row_block<Codes>; });
  parallel(ids.shape[0], TILE * out.shape[1], [&](Int row) {
    for (Int block = 0; block < table.blocks; ++block) {
      float values[BLOCK];
      decode(values, table, ids(row), block);
      for (int at = 0; at < BLOCK; at += LANES) store(out.at(row, block * BLOCK + at), load(values + at));
    }
  });
}

}  // namespace

FERRUM_KERNEL(quantized_gemm)
FERRUM_KERNEL(quantized_embedding_lookup)

}  // namespace ferrum::FERRUM_ISA
