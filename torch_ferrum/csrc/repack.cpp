// Packs blocks as a recipe from quant/recipe.py says. Lanes run along the weight's rows.
#include "quantized/layout.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int MAX_BLOCK_BYTES = 320;

// Word i of each of the strip's rows, in `words[i]`. Rows past the last repeat it.
void read_strip(U32* words, const Tensor<const char>& blocks, Int first_row, Int group) {
  const Int last = blocks.shape[0] - 1;
  each_vector<4 * LANES>(blocks.shape[2], [&](Int start, Int count) FERRUM_LAMBDA {
    F32 rows[LANES];
    unrolled_for (int row = 0; row < LANES; ++row) {
      rows[row] = read<F32>(blocks.at(std::min(first_row + row, last), group, start), count);
    }
    transpose(rows);
    std::memcpy(words + start / 4, rows, sizeof rows);
  });
}

// `blocks` is [rows, groups, bytes].
void repack(Tensor<char> records, Tensor<const char> blocks, Tensor<const Int> values, Tensor<const Int> moves) {
  using Octets = std::uint8_t __attribute__((vector_size(4 * LANES)));
  check_index("repack", "a block's size", blocks.shape[2], 1, MAX_BLOCK_BYTES);
  U32 words[MAX_BLOCK_BYTES / 4];
  for (Int row = 0; row < records.shape[0] * TILE; row += LANES) {
    const U32 exists = U32(iota() < int(std::min<Int>(blocks.shape[0] - row, LANES)));
    for (Int group = 0; group < records.shape[1]; ++group) {
      read_strip(words, blocks, row, group);
      char* record = records.at(row / TILE, group);
      const Int* move = moves.data;
      for (const Int *value = values.data, *end = values.at(values.shape[0]); value < end; value += 4) {
        U32 bits{};
        for (const Int* last = move + 3 * value[3]; move < last; move += 3) {
          const U32 word = words[move[0]], turn = U32{} + std::uint32_t(move[1]);
          bits |= (word << turn | word >> (-turn & 31)) & std::uint32_t(move[2]);
        }
        bits = U32(Octets(bits) + Octets(U32{} + std::uint32_t(value[2]))) & exists;
        char* to = record + value[0] + row % TILE * value[1];
        if (value[1] == 4) write(to, bits);
        if (value[1] == 2) write(to, __builtin_convertvector(bits, U16));
        if (value[1] == 1) write(to, __builtin_convertvector(bits, U8));
      }
    }
  }
}

}  // namespace

FERRUM_ENTRY(repack_uint8, repack)

}  // namespace ferrum::FERRUM_ISA
