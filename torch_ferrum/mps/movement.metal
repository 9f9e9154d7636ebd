#include "common.h"

struct Lookup {
  long width, table_rows, table_strides[2];
  bool wide_ids, aligned;
};

template <typename T>
kernel void look_up_rows(constant Lookup& s, device T* out, const device T* table, const device int* ids,
                         uint2 at [[thread_position_in_grid]]) {
  const long column = 4 * long(at.x), count = s.width - column, id = load_index(ids, at.y, s.wide_ids);
  vec<T, 4> quad = vec<T, 4>(T(NAN));
  if (id >= 0 && id < s.table_rows) {
    table += id * s.table_strides[0] + column * s.table_strides[1];
    quad = load_quad(table, count, s.aligned, s.table_strides[1]);
  }
  store_quad(out + at.y * s.width + column, quad, count, s.aligned);
}

struct Copy {
  long src_start, dst_start;  // in bytes
  long words;
};

template <typename Word>
kernel void copy_words(constant Copy& s, const device uchar* src, device uchar* dst,
                       uint2 at [[thread_position_in_grid]], uint2 threads [[threads_per_grid]]) {
  const device Word* from = reinterpret_cast<const device Word*>(src + s.src_start);
  device Word* to = reinterpret_cast<device Word*>(dst + s.dst_start);
  for (long word = at.x; word < s.words; word += threads.x) to[word] = from[word];
}
