// Intel's matrix unit. A tile register holds 16 rows of 16 words, and one instruction multiplies two of them.
#pragma once

#include "gemm/product.h"

#if defined(__AVX512BF16__) && defined(__linux__)
#define FERRUM_AMX
#include <sys/syscall.h>
#include <unistd.h>

namespace ferrum::FERRUM_ISA {

// Pairs in outer tiles of 32 x 32. Registers 0 to 3 hold the sums, 4 and 5 the columns, and 6 and 7 the rows.
struct Matrices {
  static constexpr int COLUMNS = 32, VECTORS = 2, PANEL_WORDS = 256;

  // Sets up this thread's registers while it lives. Other libraries give them other shapes.
  struct Unit {
    Unit() {
      constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
      [[maybe_unused]] static const long granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
      alignas(64) static constexpr struct {
        std::uint8_t palette = 1, reserved[15] = {};
        std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
      } shapes;
      asm volatile("ldtilecfg %0" ::"m"(shapes));
    }
    ~Unit() { asm volatile("tilerelease"); }
  };

  // Like `outer_tile`, but adds to `sums[column * stride + row]`. The words are padded with zeros to whole vectors.
  template <int COUNT, class Hook>
  static FERRUM_INLINE void add_tile(float* sums, Int stride, bool is_first, const float* rows, const float* columns,
                             Int column_stride, Int words, const Hook& each_line) {
    const auto each_sum = [&](const auto& body) FERRUM_LAMBDA {
      body(Constant<0>{}, sums), body(Constant<1>{}, sums + LANES * stride);
      if (COUNT > 1) body(Constant<2>{}, sums + LANES), body(Constant<3>{}, sums + LANES * stride + LANES);
    };
    each_sum([&](auto tile, float* from) FERRUM_LAMBDA { is_first ? clear<tile>() : fetch<tile>(from, stride); });
    for (Int word = 0; word < words; word += LANES, rows += LANES * COUNT * LANES) {
      fetch<4>(columns + word, column_stride), stream<6>(rows, COUNT * LANES), multiply<0, 4, 6>();
      fetch<5>(columns + LANES * column_stride + word, column_stride), multiply<1, 5, 6>();
      if (COUNT > 1) stream<7>(rows + LANES, COUNT * LANES), multiply<2, 4, 7>(), multiply<3, 5, 7>();
      each_line(word);
    }
    each_sum([&](auto tile, float* to) FERRUM_LAMBDA { put<tile>(to, stride); });
  }

 private:
  template <int TILE>
  static FERRUM_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(TILE));
  }

  template <int TILE>
  static FERRUM_INLINE void fetch(const float* from, Int stride) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" ::"i"(TILE), "r"(from), "r"(stride) : "memory");
  }

  // For what should not push the panel out of the first-level cache.
  template <int TILE>
  static FERRUM_INLINE void stream(const float* from, Int stride) {
    asm volatile("tileloaddt1 (%1,%2,4), %%tmm%c0" ::"i"(TILE), "r"(from), "r"(stride) : "memory");
  }

  template <int TILE>
  static FERRUM_INLINE void put(float* to, Int stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(TILE), "r"(to), "r"(stride) : "memory");
  }

  template <int SUM, int LEFT, int RIGHT>
  static FERRUM_INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUM), "i"(LEFT), "i"(RIGHT));
  }
};

}  // namespace ferrum::FERRUM_ISA
#endif
