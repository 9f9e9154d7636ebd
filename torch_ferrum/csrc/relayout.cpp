// Copies between two layouts of one shape, for arguments that a kernel cannot take as they lie.
#include "runtime/kernel.h"
#include "runtime/strided.h"

namespace ferrum::FERRUM_ISA {
namespace {

// A square with 16 bytes to a side, which every instruction set transposes with plain interleaves.
template <class T>
struct Square {
  static constexpr int SIDE = 16 / sizeof(T);
  typedef T Row __attribute__((vector_size(16)));

  template <int HALF, int... lane>
  static FERRUM_INLINE Row zip(Row a, Row b, std::integer_sequence<int, lane...>) {
    return __builtin_shufflevector(a, b, (HALF * SIDE / 2 + lane / 2 + lane % 2 * SIDE)...);
  }

  static FERRUM_INLINE void transpose(T* to, Int to_stride, const T* from, Int from_stride) {
    constexpr auto lanes = std::make_integer_sequence<int, SIDE>{};
    Row rows[SIDE], mixed[SIDE];
    unrolled_for (int at = 0; at < SIDE; ++at) std::memcpy(&rows[at], from + at * from_stride, sizeof(Row));
    unrolled_for (int round = 0; round < __builtin_ctz(SIDE); ++round) {
      unrolled_for (int at = 0; at < SIDE / 2; ++at) {
        mixed[2 * at] = zip<0>(rows[at], rows[at + SIDE / 2], lanes);
        mixed[2 * at + 1] = zip<1>(rows[at], rows[at + SIDE / 2], lanes);
      }
      unrolled_for (int at = 0; at < SIDE; ++at) rows[at] = mixed[at];
    }
    unrolled_for (int at = 0; at < SIDE; ++at) std::memcpy(to + at * to_stride, &rows[at], sizeof(Row));
  }
};

// `to_steps` and `from_steps` hold the strides of the rows and of the columns.
template <class T>
void copy_tile(T* to, const Int* to_steps, const T* from, const Int* from_steps, Int rows, Int columns) {
  constexpr int SIDE = Square<T>::SIDE;
  const Int to_row = to_steps[0], to_column = to_steps[1], from_row = from_steps[0], from_column = from_steps[1];
  const bool transposes = to_column == 1 && from_row == 1 && from_column != 1;
  const Int transposed_rows = transposes ? rows / SIDE * SIDE : 0, transposed_columns = columns / SIDE * SIDE;
  // Each line of the target is finished at once: rows that are a power of two apart push each other out of the cache.
  constexpr Int LINE = CACHE_LINE / sizeof(T);
  for (Int start = 0; start < transposed_columns; start += LINE) {
    for (Int row = 0; row < transposed_rows; row += SIDE) {
      for (Int column = start; column < std::min(start + LINE, transposed_columns); column += SIDE) {
        Square<T>::transpose(to + row * to_row + column, to_row, from + row + column * from_column, from_column);
      }
    }
  }
  for (Int row = 0; row < rows; ++row) {
    const Int done = row < transposed_rows ? transposed_columns : 0;
    if (done == columns) continue;
    copy(to + row * to_row + done * to_column, to_column, from + row * from_row + done * from_column, from_column,
         columns - done);
  }
}

// The target's smallest stride is the last, and the source's is one of the last two.
template <class T>
void relayout(Tensor<T> target, Tensor<const T> source) {
  constexpr Int HEIGHT = 2 * CACHE_LINE / sizeof(T), TRANSPOSED_WIDTH = 256;
  const Int outer = target.rank - 2, rows = target.shape[outer], columns = target.shape[outer + 1];
  const Int width = source.strides[outer + 1] == 1 ? TASK_ELEMENTS : TRANSPOSED_WIDTH;
  const Int down = ceil_div(rows, HEIGHT), across = ceil_div(columns, width);
  Int tiles = down * across;
  for (Int axis = 0; axis < outer; ++axis) tiles *= target.shape[axis];
  parallel(tiles, std::min(rows, HEIGHT) * std::min(columns, width), [&](Int tile) {
    const Int row = tile % down * HEIGHT, column = tile / down % across * width;
    const auto corner = [&](const auto& tensor) {
      Int offset = row * tensor.strides[outer] + column * tensor.strides[outer + 1];
      for (Int axis = outer - 1, matrix = tile / down / across; axis >= 0; matrix /= tensor.shape[axis--]) {
        offset += matrix % tensor.shape[axis] * tensor.strides[axis];
      }
      return tensor.data + offset;
    };
    copy_tile(corner(target), target.strides + outer, corner(source), source.strides + outer,
              std::min(HEIGHT, rows - row), std::min(width, columns - column));
  });
}

}  // namespace

FERRUM_ENTRY(relayout_int8, relayout<std::int8_t>)
FERRUM_ENTRY(relayout_int16, relayout<std::int16_t>)
FERRUM_ENTRY(relayout_int32, relayout<std::int32_t>)
FERRUM_ENTRY(relayout_int64, relayout<std::int64_t>)

}  // namespace ferrum::FERRUM_ISA
