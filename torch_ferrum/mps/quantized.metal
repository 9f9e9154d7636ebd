// Products with, and rows of, a packed weight. quant/layout.py describes the records.
//
// A record's rows are innermost, so a thread loads four rows at once and decodes them side by side.
#include "gemm.h"

constant constexpr int kRecordRows = 16;
constant constexpr int kBlockColumns = 32;

enum class Kind { is_uint, is_int, is_fp, is_codebook };
enum class Factors { is_int8, is_e4m3, is_e8m0 };

// The 16 signed bytes of a codebook's levels.
template <int kFirst, int kSecond, int kThird, int kFourth>
struct Codebook {
  static float level(uint code) {
    const int word = code < 8 ? (code < 4 ? kFirst : kSecond) : (code < 12 ? kThird : kFourth);
    return float(int(uint(word) << (24 - 8 * (code % 4))) >> 24);
  }
};

// weight = scale * (level - middle) + offset, for four rows
struct Terms {
  float4 scale, offset;
};

// E4M3 is a half with a shorter exponent.
inline float finite_e4m3(uint code) {
  return float(as_type<half>(ushort((code & 0x80) << 8 | (code & 0x7f) << 7))) * 256;
}

inline float fp8_level(uint code) { return (code & 0x7f) == 0x7f ? NAN : finite_e4m3(code); }

// The two pairs of neighbouring columns that make up quad `t` of half a block.
inline int4 quad_columns(int t) { return 2 * t + int4(0, 1, 8, 9); }

template <Kind kKind, int kBits, int kGroup, typename Scale, int kSubgroup, Factors kFactors, typename Levels>
struct Packed {
  using Element = uchar;

  static float middle() { return kKind == Kind::is_int ? 1 << (kBits - 1) : 0; }
  static bool has_offset() { return kKind == Kind::is_uint; }

  // `row` is a multiple of 4.
  static const device uchar* record(const device uchar* weight, constant long* strides, int row, int column) {
    return weight + row / kRecordRows * strides[0] + column / kGroup * strides[1];
  }

  // Four rows of a record's field, which is a list of lines that hold a value for each row.
  template <typename V>
  static vec<V, 4> field(const device uchar* start, int line, int row) {
    return load_aligned(reinterpret_cast<const device V*>(start) + line * kRecordRows + row % kRecordRows);
  }

  static float4 factor(const device uchar* factors, int line, int row) {
    if (kFactors == Factors::is_int8) return float4(field<char>(factors, line, row));
    const int4 bytes = int4(field<uchar>(factors, line, row));
    if (kFactors == Factors::is_e8m0) return as_type<float4>(max((bytes - 1) * (1 << 23), (bytes + 1) * (1 << 21)));
    return float4(finite_e4m3(bytes.x), finite_e4m3(bytes.y), finite_e4m3(bytes.z), finite_e4m3(bytes.w));
  }

  static Terms terms(const device uchar* record, int row, int column) {
    const int count = has_offset() ? 2 : 1;
    const device uchar* scales = record + kRecordRows * kGroup * kBits / 8;
    const bool has_scales = kFactors != Factors::is_e8m0;
    const device uchar* factors = scales + (has_scales ? kRecordRows * count * sizeof(Scale) : 0);
    float4 both[2] = {};
    UNROLLED for (int term = 0; term < count; ++term) {
      both[term] = has_scales ? float4(field<Scale>(scales, term, row)) : float4(1);
      if (kSubgroup > 0) both[term] *= factor(factors, column % kGroup / max(kSubgroup, 1) * count + term, row);
    }
    return {both[0], both[1]};
  }

  // For each of four rows, quad `t` of the 16 columns from `column`: a code to a byte.
  static uint4 codes(const device uchar* record, int row, int column, int t) {
    const int h = column / 16 % 2;
    int word = column % kGroup / kBlockColumns * kBits;
    if (kBits == 8) return field<uint>(record, word + 4 * h + t, row);
    uint4 quads = 0;
    uint low = 0;
    UNROLLED for (int width = 4; width > 0; width /= 2) {
      if ((kBits & width) == 0) continue;
      const uint shift = 4 * h + t / width * width, ones = 0x01010101u * ((1u << width) - 1);
      quads |= (field<uint>(record, word + t % width, row) >> shift & ones) << low;
      word += width;
      low += width;
    }
    return quads;
  }

  static float4 levels(uint quad) {
    const uchar4 bytes = as_type<uchar4>(quad);
    if (kKind == Kind::is_uint || kKind == Kind::is_int) return float4(bytes);
    float4 values;
    UNROLLED for (int i = 0; i < 4; ++i)
      values[i] = kKind == Kind::is_codebook ? Levels::level(bytes[i]) : fp8_level(bytes[i]);
    return values;
  }

  static float4 values(uint quad, float scale, float offset) {
    const float4 scaled = (levels(quad) - middle()) * scale;
    return has_offset() ? scaled + offset : scaled;
  }

  // A thread decodes one quad of four rows.
  template <typename T, int kColumns>
  static void stage(constant Product& s, threadgroup vec<T, 4>* tile, const device uchar* weight, int first_column,
                    int k, int index) {
    static_assert(kColumns / 4 * kQuadsInK <= kTileThreads, "a tile must be decoded in one step");
    const int line = index % (kColumns / 4) * 4, quad = index / (kColumns / 4), h = quad / 4, t = quad % 4;
    if (quad >= kQuadsInK) return;
    const int row = weight_row(s, first_column, line) / 4 * 4, column = k + 16 * h;
    const device uchar* from = record(weight, s.weight_strides, row, column);
    const Terms both = terms(from, row, column);
    const uint4 quads = codes(from, row, column, t);
    UNROLLED for (int r = 0; r < 4; ++r) {
      const vec<T, 4> decoded = rounded<T>(values(quads[r], both.scale[r], both.offset[r]));
      threadgroup vec<T, 2>* pairs = reinterpret_cast<threadgroup vec<T, 2>*>(tile + (line + r) * kLineQuads + 4 * h);
      pairs[t] = decoded.xy;
      pairs[t + 4] = decoded.zw;
    }
  }
};

// Adds the products of 16 columns of four weight rows, from `column`, with `kRows` rows of x.
template <typename Weights, int kRows, typename T>
inline void add_half_block(constant Product& s, const device T* x, const device T* norm_weight,
                           const device uchar* weight, int first_row, int row, int column, thread float4* sums,
                           thread float* squares) {
  const device uchar* record = Weights::record(weight, s.weight_strides, row, column);
  const Terms terms = Weights::terms(record, row, column);
  UNROLLED for (int m = 0; m < kRows; ++m) {
    float4 values[4], products = 0;
    UNROLLED for (int i = 0; i < 4; ++i)
      values[i] = load_activations(s, x, norm_weight, first_row + m, column + 4 * i, squares[m]);
    UNROLLED for (int t = 0; t < 4; ++t) {
      const float4 low = values[t / 2], high = values[2 + t / 2];
      const float4 facing = t % 2 == 0 ? float4(low.xy, high.xy) : float4(low.zw, high.zw);
      const uint4 quads = Weights::codes(record, row, column, t);
      UNROLLED for (int r = 0; r < 4; ++r)
        products[r] += dot(Weights::levels(quads[r]), facing);
    }
    // The middle and the offset are alike for all 16 columns, so they meet only the sum of x.
    const float total = sum_of((values[0] + values[1]) + (values[2] + values[3]));
    sums[m] += terms.scale * (products - Weights::middle() * total);
    if (Weights::has_offset()) sums[m] += terms.offset * total;
  }
}

// For a few aligned rows of x. A threadgroup streams one record's rows: four lanes span them, and all the others share
// out the blocks. When gated, every second simdgroup takes the up rows.
template <typename Out, typename T, typename Weights, int kRows>
kernel void multiply_records(constant Product& s, device Out* out, const device T* x, const device uchar* weight,
                             const device T* bias, const device T* residual, const device T* norm_weight,
                             const device int* routes, uint3 group [[threadgroup_position_in_grid]],
                             uint3 size [[threads_per_threadgroup]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup float4 shared_sums[kRows][kMaxSimdgroups][4];
  threadgroup float shared_squares[kRows][kMaxSimdgroups];
  const int lane = index % kLanes, simdgroup = index / kLanes, simdgroups = size.x / kLanes, sides = s.gated ? 2 : 1;
  const int first_row = group.y * kRows, first_column = group.x * kRecordRows;
  const int row = simdgroup % sides * s.columns + first_column + lane % 4 * 4;
  const long expert = expert_of(s, routes, first_row), start = expert * s.expert_stride;
  if (expert < 0) return;
  if (s.has_bias) bias += bias_start(s, expert);
  const int x_row = first_row / s.slots_per_row;

  float4 sums[kRows] = {};
  float squares[kRows] = {};
  const int stride = simdgroups / sides * 8 * kBlockColumns;
  for (int k = (simdgroup / sides * 8 + lane / 4) * kBlockColumns; k < s.K; k += stride) {
    UNROLLED for (int h = 0; h < 2; ++h)
      add_half_block<Weights, kRows>(s, x, norm_weight, weight + start, x_row, row, k + 16 * h, sums, squares);
  }

  UNROLLED for (int m = 0; m < kRows; ++m) {
    UNROLLED for (int distance = 4; distance < kLanes; distance *= 2)
      sums[m] += simd_shuffle_xor(sums[m], ushort(distance));
    squares[m] = simd_sum(lane % 4 == 0 ? squares[m] : 0.0f);
    if (lane < 4) shared_sums[m][simdgroup][lane] = sums[m];
    if (lane == 0) shared_squares[m][simdgroup] = squares[m];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int m = index / kRecordRows, own = index % kRecordRows;
  if (m >= kRows) return;
  float value = 0, up = 0, square_sum = 0;
  for (int other = 0; other < simdgroups; other += sides) {
    const float4 values = shared_sums[m][other][own / 4], ups = shared_sums[m][other + sides - 1][own / 4];
    value += values[own % 4];
    up += ups[own % 4];
    square_sum += shared_squares[m][other];
  }
  const float scale = norm_scale(s, square_sum);
  finish(s, out, bias, residual, first_row + m, first_column + own, value * scale, up * scale);
}

struct PackedLookup {
  long table_strides[2];
  int width, table_rows;
  bool wide_ids;
};

// A thread to each quad.
template <typename T, typename Weights>
kernel void look_up_packed_rows(constant PackedLookup& s, device T* out, const device uchar* table,
                                const device int* ids, uint2 at [[thread_position_in_grid]]) {
  const long id = load_index(ids, at.y, s.wide_ids);
  const int column = at.x / 4 * 16, t = at.x % 4;
  float4 values = NAN;
  if (id >= 0 && id < s.table_rows) {
    const int r = int(id) % 4, row = int(id) - r;
    const device uchar* record = Weights::record(table, s.table_strides, row, column);
    const Terms terms = Weights::terms(record, row, column);
    values = Weights::values(Weights::codes(record, row, column, t)[r], terms.scale[r], terms.offset[r]);
  }
  out += long(at.y) * s.width + column;
  for (int i = 0; i < 4; ++i) out[quad_columns(t)[i]] = T(values[i]);
}
