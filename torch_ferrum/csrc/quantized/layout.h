// Reads packed weights, as quant/layout.py describes them. Lanes run along the weight's rows.
#pragma once

#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {

constexpr int TILE = 16, BLOCK = 32, QUADS = 8;

using Bytes = std::int8_t __attribute__((vector_size(4 * LANES)));

// The column, within its block, of a byte of a quad.
constexpr int quad_column(int quad, int byte) { return quad / 4 * 16 + quad % 4 * 2 + byte / 2 * 8 + byte % 2; }

enum class Kind { signed_codes, unsigned_codes, iq4, fp8 };

FERRUM_INLINE Bytes iq4_levels(Bytes codes) {
  using Table = std::int8_t __attribute__((vector_size(16)));
  constexpr Table LEVELS = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
#if defined(__AVX512F__)
  return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(LEVELS)), __m512i(codes)));
#elif defined(__AVX2__)
  return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(LEVELS)), __m256i(codes)));
#elif defined(__aarch64__)
  return Bytes(vqtbl1q_s8(int8x16_t(LEVELS), uint8x16_t(codes)));
#else
  for (int at = 0; at < 16; ++at) codes[at] = LEVELS[codes[at]];
  return codes;
#endif
}

// How to read one kind of code. Its quads hold levels less SHIFT, which makes all of them fit a signed byte.
template <int WIDTH, Kind KIND = Kind::signed_codes>
struct Codes {
  static constexpr int BITS = WIDTH, MIDDLE = 1 << (BITS - 1);
  static constexpr bool IS_FLOAT = KIND == Kind::fp8, HAS_OFFSETS = KIND == Kind::unsigned_codes;
  static constexpr int SHIFT = HAS_OFFSETS && BITS == 8 ? MIDDLE : 0;
  static constexpr bool HAS_HALVES = BITS == 2 || BITS == 3 || BITS == 6;
  static constexpr bool IS_NARROW = LANES == 8 && BITS < 8 && KIND != Kind::iq4;  // only AVX2 gains from knowing

  static FERRUM_INLINE U32 quad(const char* block, int index) {
    const auto word = [&](int at) FERRUM_LAMBDA { return read<U32>(block + 4 * TILE * at); };
    if constexpr (BITS == 8) return IS_FLOAT ? word(index) : word(index) ^ 0x80808080;
    U32 codes{};
    unrolled_for (int plane = 2; plane >= 0; --plane) {
      const int width = 1 << plane, low = BITS & ~(2 * width - 1), shift = index / width * width - low;
      if (!(BITS & width)) continue;
      const U32 bits = word(low + index % width);
      codes |= (shift >= 0 ? bits >> shift : bits << -shift) & 0x01010101u * ((1 << width) - 1) << low;
    }
    if constexpr (KIND == Kind::iq4) return U32(iq4_levels(Bytes(codes)));
    return HAS_OFFSETS ? codes : U32(Bytes(codes) - std::int8_t(MIDDLE));
  }

  static FERRUM_INLINE F32 level(U32 quad, int byte) {
    const I32 top = I32(quad << (24 - 8 * byte));
    if constexpr (!IS_FLOAT) return __builtin_convertvector(top >> 24, F32);
    // E4M3's subnormals continue the line of its lowest binade. This way no float32 subnormal slows the arithmetic.
    const F32 normal = F32((top >> 4 & 0x07F00000) + (120 << 23));
    return F32(U32(min(normal, 2 * normal - 0x1p-6f)) | (U32(top) & 0x80000000));
  }
};

// weight = scale * level + offset, in each half of a block.
struct Terms {
  F32 scale[2], offset[2];
};

// Calls `body` with the codes at `index` of CODES in quant/layout.py.
template <class Body>
void with_codes(Int index, const Body& body) {
  constexpr Kind UNSIGNED = Kind::unsigned_codes;
  using All = std::tuple<Codes<2, UNSIGNED>, Codes<3>, Codes<4>, Codes<4, UNSIGNED>, Codes<5>, Codes<5, UNSIGNED>,
                         Codes<6>, Codes<8>, Codes<8, UNSIGNED>, Codes<4, Kind::iq4>, Codes<8, Kind::fp8>>;
  with_constant<std::tuple_size_v<All>>(index + 1, [&](auto place) { body(std::get<place - 1>(All{})); });
}

struct PackedWeight {
  Tensor<const char> records;
  Int group, scale_bits, subgroup;

  const Int group_blocks = group / BLOCK, blocks = records.shape[1] * group_blocks;
  const Int record_bytes = records.shape[2], tile_bytes = records.shape[1] * record_bytes;
  const Int block_bytes = ceil_div(record_bytes, group_blocks);  // on average
};

// LANES rows of a weight, from a multiple of LANES on.
struct Strip {
  const char* tile;
  Int first_lane;

  Strip() = default;
  Strip(const PackedWeight& weight, Int row)
      : tile(weight.records.data + row / TILE * weight.tile_bytes), first_lane(row % TILE) {}

  // The strip's part of a run of TILE values, `offset` bytes into the tile.
  FERRUM_INLINE const char* at(Int offset, Int itemsize) const {
    return tile + offset + (LANES == TILE ? 0 : first_lane * itemsize);
  }
};

// Where a block lies in every tile.
template <class Codes>
struct Place {
  static constexpr Int TERMS = 1 + Codes::HAS_OFFSETS, HALVES = 1 + Codes::HAS_HALVES;
  static constexpr Int CODE_BYTES = 4 * TILE * Codes::BITS, FACTOR_BYTES = HALVES * TERMS * TILE;
  Int codes, scales, factors;

  FERRUM_INLINE Place(const PackedWeight& weight, Int block) {
    const Int record = (block >> __builtin_ctzll(weight.group_blocks)) * weight.record_bytes;
    const Int index = block & (weight.group_blocks - 1);
    codes = record + index * CODE_BYTES;
    scales = record + weight.group_blocks * CODE_BYTES;
    factors = scales + TILE * TERMS * weight.scale_bits / 8 + index * FACTOR_BYTES;
  }

  FERRUM_INLINE Terms terms(const PackedWeight& weight, const Strip& strip) const {
    Terms terms{};
    unrolled_for (int term = 0; term < TERMS; ++term) {
      F32(&halves)[2] = term ? terms.offset : terms.scale;
      halves[0] = halves[1] = weight.scale_bits == 16 ? from_float16(read<U16>(strip.at(scales + 2 * TILE * term, 2)))
                                                      : read<F32>(strip.at(scales + 4 * TILE * term, 4));
      if (!Codes::HAS_HALVES && !weight.subgroup) continue;
      halves[0] *= factor(strip.at(factors + term * TILE, 1));
      halves[1] = Codes::HAS_HALVES ? halves[1] * factor(strip.at(factors + (TERMS + term) * TILE, 1)) : halves[0];
    }
    return terms;
  }

 private:
  static FERRUM_INLINE F32 factor(const char* from) { return load(reinterpret_cast<const std::int8_t*>(from)); }
};

}  // namespace ferrum::FERRUM_ISA
