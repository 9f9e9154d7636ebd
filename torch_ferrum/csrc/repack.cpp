// Packs blocks as a recipe from quant/recipe.py says. Lanes run along the weight's rows.
#include "quantized/layout.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int MAX_BLOCK_BYTES = 320;

// The rows of a recipe's two tables.
struct Value {
  Int offset, size, addend, moves;
};
struct Move {
  Int word, rotation, mask;
};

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
      const auto* move = reinterpret_cast<const Move*>(moves.data);
      const auto* value = reinterpret_cast<const Value*>(values.data);
      for (const auto* end = reinterpret_cast<const Value*>(values.at(values.shape[0])); value < end; ++value) {
        U32 bits{};
        for (const Move* last = move + value->moves; move < last; ++move) {
          const U32 word = words[move->word], left = U32{} + std::uint32_t(move->rotation);
          bits |= (word << left | word >> (-left & 31)) & std::uint32_t(move->mask);
        }
        bits = U32(Octets(bits) + Octets(U32{} + std::uint32_t(value->addend))) & exists;
        char* to = record + value->offset + row % TILE * value->size;
        if (value->size == 4) write(to, bits);
        if (value->size == 2) write(to, __builtin_convertvector(bits, U16));
        if (value->size == 1) write(to, __builtin_convertvector(bits, U8));
      }
    }
  }
}

}  // namespace

FERRUM_ENTRY(repack_uint8, repack)

}  // namespace ferrum::FERRUM_ISA
