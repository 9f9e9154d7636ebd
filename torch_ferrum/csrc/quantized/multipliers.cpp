// The loops of a packed product, for each kind of code. build.py compiles this file alone once more for an extension
// of the instruction set.
#if defined(__aarch64__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")  // which loads a whole tile's operands early, and runs out of registers
#endif

#include "quantized/gemm.h"
#include "quantized/product.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int PANEL_BYTES = 20480;

// Stops the compiler from keeping what it has read there before, where registers are too few for that.
template <class T>
FERRUM_INLINE const T* afresh(const T* pointer) {
  if constexpr (REGISTERS < 32) asm volatile("" : "+r"(pointer));
  return pointer;
}

// Up to MAX_ROWS rows of x times a tile from each stream. Blocks go from memory straight into registers.
template <class Codes, Int MAX_ROWS>
void stream_tiles(float* sums, const void* first_row, Int given_rows, const PackedWeight& given,
                  const Int* first_rows) {
  using Block = BlockFor<Codes>;
  constexpr int STRIPS = TILE / LANES;
  const PackedWeight weight = given;
  const Int rows = MAX_ROWS == 1 ? 1 : given_rows;
  constexpr Int PREFETCH_BYTES = LANES == TILE ? 2560 : 5120;
  // A record's scales lie at its end, but are needed at its start.
  const Int ahead = PREFETCH_BYTES + weight.record_bytes;
  const auto* x = static_cast<const typename Block::Input*>(first_row);
  Strip tiles[STREAMS];
  for (int stream = 0; stream < STREAMS; ++stream) tiles[stream] = {weight, first_rows[stream]};
  F32 totals[MAX_ROWS][STREAMS][STRIPS][1][1] = {};
  for (Int block = 0; block < weight.blocks; ++block) {
    const Place<Codes> place(weight, block);
    unrolled_for (int stream = 0; stream < STREAMS; ++stream) {
      Strip strip = tiles[stream];
      unrolled_for (int line = 0; line <= Codes::BITS; ++line) {
        prefetch(strip.tile, block * weight.block_bytes + ahead + line * CACHE_LINE);
      }
      unrolled_for (int at = 0; at < STRIPS; ++at) {
        strip.first_lane = at * LANES;
        Block decoded;
        decoded.take(weight, strip, place);
        for (Int row = 0; row < rows; ++row) {
          Block::multiply(totals[row][stream][at], afresh(x + row * weight.blocks + block), 0, &decoded);
        }
      }
    }
  }
  for (Int row = 0; row < rows; ++row) {
    unrolled_for (int at = 0; at < STREAMS * STRIPS; ++at) {
      float* to = sums + (row * STREAMS + at / STRIPS) * STREAM_COLUMNS + at % STRIPS * LANES;
      store(to, totals[row][at / STRIPS][at % STRIPS][0][0]);
    }
  }
}

// Memory that is asked for bit by bit, between the arithmetic.
struct Lookahead {
  const char* starts[PANEL_STRIPS];
  Int done, size, pace;

  FERRUM_INLINE void advance() {
    for (const Int end = std::min(done + pace, size); done < end; done += CACHE_LINE) {
      unrolled_for (int at = 0; at < PANEL_STRIPS; ++at) prefetch_later(starts[at], done);
    }
  }
};

template <class Block, int ROWS>
FERRUM_NOINLINE void multiply_rows(float* sums, const typename Block::Input* x, Int stride, const Block* panel, Int blocks,
                          bool is_first, Lookahead& given) {
  Lookahead lookahead = given;
  F32 totals[ROWS][PANEL_STRIPS];
  unrolled_for (int at = 0; at < ROWS * PANEL_STRIPS; ++at) {
    totals[at / PANEL_STRIPS][at % PANEL_STRIPS] = is_first ? F32{} : load(sums + at * LANES);
  }
  for (Int block = 0; block < blocks; ++block) {
    lookahead.advance();
    Block::multiply(totals, x + block, stride, panel + block * PANEL_STRIPS);
  }
  unrolled_for (int at = 0; at < ROWS * PANEL_STRIPS; ++at) {
    store(sums + at * LANES, totals[at / PANEL_STRIPS][at % PANEL_STRIPS]);
  }
  given.done = lookahead.done;
}

// Several rows of x times the PANEL weight rows from `first` on, which are decoded once, a stretch at a time. Those
// from `next` on follow.
template <class Codes>
void multiply_panel(float* sums, const void* first_row, Int rows, const PackedWeight& given, Int first, Int next) {
  using Block = BlockFor<Codes, TileDotFor<TOP<Codes>>>;
  constexpr Int MAX_STRETCH = PANEL_BYTES / PANEL_STRIPS / sizeof(Block);
  const PackedWeight weight = given;
  const auto* x = static_cast<const typename Block::Input*>(first_row);
  const Int stretch = ceil_div(weight.blocks, ceil_div(weight.blocks, MAX_STRETCH));
  const Int last = weight.records.shape[0] * TILE - LANES, pace = weight.block_bytes;
  const auto strip = [&](Int row, int at) { return Strip(weight, std::min(row + at * LANES, last)); };
  Block panel[MAX_STRETCH * PANEL_STRIPS];
  for (Int start = 0; start < weight.blocks; start += stretch) {
    const Int blocks = std::min(stretch, weight.blocks - start);
    const bool is_last = start + blocks == weight.blocks;
    Lookahead lookahead{{}, 0, (stretch + 1) * pace, ceil_div(pace, ceil_div(rows, TILE_ROWS)) + CACHE_LINE / 2};
    for (int at = 0; at < PANEL_STRIPS; ++at) {
      const Strip current = strip(first, at);
      for (Int block = 0; block < blocks; ++block) {
        panel[block * PANEL_STRIPS + at].take(weight, current, Place<Codes>(weight, start + block));
      }
      lookahead.starts[at] = is_last ? strip(next, at).tile : current.tile + (start + blocks) * pace;
    }
    each_even_run<TILE_ROWS>(rows, [&](Int row, auto count) FERRUM_LAMBDA {
      multiply_rows<Block, count>(sums + row * PANEL, x + row * weight.blocks + start, weight.blocks, panel, blocks,
                                  start == 0, lookahead);
    });
  }
}

Multipliers own_multipliers_for(const Format& format) {
  Multipliers found{};
  with_codes(format, [&]<class Codes>(Codes) {
    using Input = typename BlockFor<Codes>::Input;
    // With more rows, it pays to decode into memory and to multiply in tiles, which load less.
    constexpr Int ROWS = Codes::IS_FLOAT ? 1 : LANES > 4 && DotFor<TOP<Codes>>::WORDS == QUADS ? MAX_STREAMED_ROWS : 4;
    found = {.input_bytes = sizeof(Input),
             .streamed_rows = ROWS,
             .round_blocks = Input::template take<LEVEL_BIAS<Codes>>,
             .stream_row = stream_tiles<Codes, 1>,
             .stream_rows = stream_tiles<Codes, ROWS>,
             .multiply_panel = multiply_panel<Codes>};
  });
  return found;
}

}  // namespace

Multipliers extended_multipliers_for(const Format& format);

#if defined(FERRUM_IS_EXTENSION)
Multipliers extended_multipliers_for(const Format& format) { return own_multipliers_for(format); }
#elif defined(FERRUM_HAS_EXTENSION)
Multipliers multipliers_for(const Format& format) {
  return format.uses_extension ? extended_multipliers_for(format) : own_multipliers_for(format);
}
#else
Multipliers multipliers_for(const Format& format) { return own_multipliers_for(format); }
#endif

}  // namespace ferrum::FERRUM_ISA
