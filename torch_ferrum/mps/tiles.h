// Multiplies two tiles in threadgroup memory, each made of lines that run along K.
//
// Four simdgroups take a quarter of the result each.
#include "fragments.h"

constant constexpr int kTileThreads = 128;
constant constexpr int kTileK = 32;
constant constexpr int kQuadsInK = kTileK / 4;
constant constexpr int kStepLines = kTileThreads / kQuadsInK;
constant constexpr int kLineQuads = kQuadsInK + 2;  // the padding spreads lines over the memory banks

template <int kRows, int kColumns>
struct TileSums {
  Fragment<float> parts[kRows / 16][kColumns / 16];
};

// The first column and row of a thread's quarter.
template <int kRows, int kColumns>
inline int2 tile_corner(int index) {
  return int2(index / kLanes % 2 * kColumns / 2, index / kLanes / 2 * kRows / 2);
}

template <int kRows, int kColumns>
inline void clear_sums(thread TileSums<kRows, kColumns>& sums) {
  UNROLLED for (int m = 0; m < kRows / 16; ++m) {
    UNROLLED for (int n = 0; n < kColumns / 16; ++n)
      sums.parts[m][n] = zero_fragment();
  }
}

// The line of a tile that a thread fills in a step.
inline int staged_line(int step, int index) { return step * kStepLines + index / kQuadsInK; }

// Fills a tile from a matrix that has `K` elements left in each row. `starts` has the thread's row for each step.
template <int kLines, typename T>
inline void stage_rows(threadgroup vec<T, 4>* tile, const device T* matrix, const thread long* starts, int K,
                       bool aligned, int index) {
  const int quad = index % kQuadsInK;
  UNROLLED for (int step = 0; step < kLines / kStepLines; ++step)
    tile[staged_line(step, index) * kLineQuads + quad] =
        load_quad(matrix + starts[step] + 4 * quad, K - 4 * quad, aligned);
}

template <typename T, int kRows, int kColumns>
inline void add_products(thread TileSums<kRows, kColumns>& sums, const threadgroup vec<T, 4>* left,
                         const threadgroup vec<T, 4>* right, int index) {
  constexpr int kStride = 4 * kLineQuads;
  const int2 corner = tile_corner<kRows, kColumns>(index);
  const threadgroup T* rows = reinterpret_cast<const threadgroup T*>(left) + corner.y * kStride;
  const threadgroup T* columns = reinterpret_cast<const threadgroup T*>(right) + corner.x * kStride;
  UNROLLED for (int k = 0; k < kTileK; k += 8) {
    Fragment<T> a[kRows / 16], b;
    UNROLLED for (int m = 0; m < kRows / 16; ++m)
      simdgroup_load(a[m], rows + 8 * m * kStride + k, kStride);
    UNROLLED for (int n = 0; n < kColumns / 16; ++n) {
      simdgroup_load(b, columns + 8 * n * kStride + k, kStride, ulong2(0), true);
      UNROLLED for (int m = 0; m < kRows / 16; ++m)
        simdgroup_multiply_accumulate(sums.parts[m][n], a[m], b, sums.parts[m][n]);
    }
  }
}
