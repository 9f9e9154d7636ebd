// Exact copies.
#include "runtime/kernel.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T>
void embedding_lookup(Tensor<T> out, Tensor<const T> table, Indices ids) {
  ids.check("embedding_lookup", "ids", 0, table.shape[0] - 1);
  const Int width = table.shape[1];
  parallel(ids.shape[0], width, [&](Int row) { copy(out.at(row), 1, table.at(ids(row)), table.strides[1], width); });
}

// Offsets and length count bytes.
void copy_slice(Tensor<const char> src, Int src_offset, Tensor<char> dst, Int dst_offset, Int length) {
  constexpr Int PIECE = 1 << 17;
  if (length == 0) return;
  const char* from = src.data + src_offset;
  char* to = dst.data + dst_offset;
  const Int distance = reinterpret_cast<Int>(to) - reinterpret_cast<Int>(from);
  if (-length < distance && distance < length) return void(std::memmove(to, from, length));
  parallel(ceil_div(length, PIECE), PIECE, [&](Int piece) {
    std::memcpy(to + piece * PIECE, from + piece * PIECE, std::min(PIECE, length - piece * PIECE));
  });
}

}  // namespace

FERRUM_KERNEL(embedding_lookup)
FERRUM_ENTRY(copy_slice_uint8, copy_slice)

}  // namespace ferrum::FERRUM_ISA
