// Reads packed weights, as quant/layout.py describes them. Lanes run along the weight's rows.
#pragma once

#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {

constexpr int TILE = 16, BLOCK = 32, QUADS = 8;

using Bytes = std::int8_t __attribute__((vector_size(4 * LANES)));

// The column, within its block, of a byte of a quad.
constexpr int quad_column(int quad, int byte) { return quad / 4 * 16 + quad % 4 * 2 + byte / 2 * 8 + byte % 2; }

enum class Kind : Int { signed_codes, unsigned_codes, fp8, codebook };
enum class Factors : Int { int8, e4m3, e8m0 };
using Levels = std::int8_t __attribute__((vector_size(16)));
using UnsignedLevels = std::uint8_t __attribute__((vector_size(16)));

// From `layout_fields` in __init__.py. A `group` of 0 stands for floats.
struct Format {
  Kind kind;
  Int bits, group, scale_bits, subgroup;
  Factors factors;
  Int levels[2];
  Int uses_extension;  // of the instruction set, as in build.py
};

struct PackedWeight {
  Tensor<const char> records;
  Format format;

  const Int group = format.group, scale_bits = format.scale_bits, subgroup = format.subgroup;
  const Levels levels = read<Levels>(format.levels);
  const Int group_blocks = group / BLOCK, blocks = records.shape[1] * group_blocks;
  const Int record_bytes = records.shape[2], tile_bytes = records.shape[1] * record_bytes;
  const Int block_bytes = ceil_div(record_bytes, group_blocks);  // on average
};

FERRUM_INLINE Bytes look_up(Levels levels, Bytes codes) {
#if defined(__AVX512F__)
  return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(levels)), __m512i(codes)));
#elif defined(__AVX2__)
  return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(levels)), __m256i(codes)));
#elif defined(__aarch64__)
  return Bytes(vqtbl1q_s8(int8x16_t(levels), uint8x16_t(codes)));
#else
  for (int at = 0; at < 16; ++at) codes[at] = levels[codes[at]];
  return codes;
#endif
}

FERRUM_INLINE I32 unsigned_bytes(const char* from) {
  const U8 bytes = read<U8>(from);
#if defined(__AVX512F__)
  return I32(_mm512_cvtepu8_epi32(__m128i(bytes)));
#elif defined(__AVX2__)
  return I32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Int(bytes))));
#else
  return __builtin_convertvector(bytes, I32);
#endif
}

// From E4M3's seven low bits, put where float32 has its own. Its subnormals continue the line of its lowest binade.
// This way no float32 subnormal slows the arithmetic.
FERRUM_INLINE F32 e4m3_magnitude(I32 bits) {
  const F32 normal = F32(bits + (120 << 23));
  return min(normal, 2 * normal - 0x1p-6f);
}

// How to read one kind of code. Its quads hold levels less SHIFT, which makes all of them fit a signed byte.
template <int WIDTH, Kind KIND = Kind::signed_codes, bool HALVES = WIDTH == 2 || WIDTH == 3 || WIDTH == 6,
          Factors FACTOR_TYPE = Factors::int8>
struct Codes {
  static constexpr int BITS = WIDTH, MIDDLE = 1 << (BITS - 1);
  static constexpr bool IS_FLOAT = KIND == Kind::fp8, HAS_OFFSETS = KIND == Kind::unsigned_codes;
  static constexpr int SHIFT = HAS_OFFSETS && BITS == 8 ? MIDDLE : 0;
  static constexpr bool HAS_HALVES = HALVES;
  static constexpr Factors FACTORS = FACTOR_TYPE;
  // The range of a quad's bytes. The narrower it is, the more products add up in 16 bits.
  static constexpr int REACH = KIND != Kind::codebook                  ? MIDDLE
                               : BITS == 2 || FACTORS != Factors::int8 ? 16
                               : BITS == 3                             ? 64
                                                                       : 128;
  static constexpr int LOWEST = HAS_OFFSETS ? -SHIFT : -REACH, HIGHEST = LOWEST + 2 * REACH - 1;

  static bool reads(const Format& format) {
    const auto* levels = reinterpret_cast<const std::int8_t*>(format.levels);
    return format.kind == KIND && format.bits == BITS && (format.subgroup == 16) == HALVES &&
           format.factors == FACTORS &&
           (KIND != Kind::codebook ||
            std::all_of(levels, levels + 16, [](int level) { return level >= LOWEST && level <= HIGHEST; }));
  }

  // BIAS is 0, or -LOWEST for unsigned bytes.
  template <int BIAS = 0>
  static FERRUM_INLINE U32 quad(const PackedWeight& weight, const char* block, int index) {
    const auto word = [&](int at) FERRUM_LAMBDA { return read<U32>(block + 4 * TILE * at); };
    if constexpr (BITS == 8) return IS_FLOAT || BIAS == MIDDLE ? word(index) : word(index) ^ 0x80808080;
    U32 codes{};
    unrolled_for (int plane = 2; plane >= 0; --plane) {
      const int width = 1 << plane, low = BITS & ~(2 * width - 1), shift = index / width * width - low;
      if (!(BITS & width)) continue;
      const U32 bits = in_register(word(low + index % width));
      codes |= (shift >= 0 ? bits >> shift : bits << -shift) & 0x01010101u * ((1 << width) - 1) << low;
    }
    if constexpr (KIND == Kind::codebook)
      return U32(look_up(Levels(UnsignedLevels(weight.levels) + std::uint8_t(BIAS)), Bytes(codes)));
    return U32(Bytes(codes) + std::int8_t(LOWEST + BIAS));
  }

  static FERRUM_INLINE F32 level(U32 quad, int byte) {
    const I32 top = I32(quad << (24 - 8 * byte));
    if constexpr (!IS_FLOAT) return __builtin_convertvector(top >> 24, F32);
    return F32(U32(e4m3_magnitude(top >> 4 & 0x07F00000)) | (U32(top) & 0x80000000));
  }
};

// weight = scale * level + offset, in each half of a block.
struct Terms {
  F32 scale[2], offset[2];
};

// Calls `body` with the codes that read `format`.
template <class Body>
void with_codes(const Format& format, const Body& body) {
  constexpr Kind UNSIGNED = Kind::unsigned_codes, CODEBOOK = Kind::codebook;
  using All =
      std::tuple<Codes<2, UNSIGNED>, Codes<3>, Codes<4>, Codes<4, UNSIGNED>, Codes<5>, Codes<5, UNSIGNED>, Codes<6>,
                 Codes<6, Kind::signed_codes, false>, Codes<8>, Codes<8, UNSIGNED>, Codes<8, Kind::fp8>,
                 Codes<2, CODEBOOK, false>, Codes<3, CODEBOOK, false>, Codes<3, CODEBOOK, true>, Codes<4, CODEBOOK>,
                 Codes<4, CODEBOOK, false, Factors::e8m0>, Codes<4, CODEBOOK, true, Factors::e4m3>>;
  const auto take = [&](auto codes) { return codes.reads(format) && (body(codes), true); };
  if (!std::apply([&](auto... each) { return (take(each) || ...); }, All{})) bad_signature();
}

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
    if constexpr (Codes::FACTORS == Factors::e8m0) {
      terms.scale[0] = terms.scale[1] = factor(strip.at(factors, 1));
      return terms;
    }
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
  static FERRUM_INLINE F32 factor(const char* from) {
    if constexpr (Codes::FACTORS == Factors::int8) return load(reinterpret_cast<const std::int8_t*>(from));
    const I32 byte = unsigned_bytes(from);
    if constexpr (Codes::FACTORS == Factors::e4m3) return e4m3_magnitude(byte << 20);
    const I32 normal = (byte - 1) << 23, subnormal = (byte + 1) << 21;
    return F32(normal > subnormal ? normal : subnormal);
  }
};

}  // namespace ferrum::FERRUM_ISA
