// What the attention kernels share: finding a tile's queries and keys, and turning scores into logits.
//
// Dense keys count as a cache with one block for each sequence. No length, offset or block number is trusted.
#include "kv_cache.h"
#include "rope.h"
#include "softmax.h"

constant constexpr int kAttentionThreads = 128;

struct Attention {
  Cache k_cache, v_cache;
  Rope rope;
  Output output;
  long q_strides[3], mask_strides[3], out_strides[3];  // sequence, token, head; the output's count rows
  long table_stride, blocks;
  int sequences, group, size, block_size;
  int window, lookahead;  // a query at position p sees the keys above p - window, up to p + lookahead
  int tokens;             // of all sequences if `ragged`, else of each
  int capacity;           // the longest possible sequence
  float scale, softcap;   // 0 for no cap
  bool paged, ragged, rotates, aligned, wide_table, wide_starts, wide_lengths;
  bool has_mask, mask_is_bool;
};

// A sequence's queries are cut into tiles of rows.
struct Tile {
  int sequence, first_token, end_token;  // the sequence's
  long first_row;
  int first_key, length;
  bool sound;
};

inline long token_start(constant Attention& s, const device int* starts, int sequence) {
  if (sequence > s.sequences) return s.tokens;
  return clamp(load_index(starts, sequence, s.wide_starts), long(-1), long(s.tokens) + 1);
}

// Unless tiles are single rows, each sequence may end in a partial one.
inline long first_tile(long start, int sequence, int rows, int rows_per_token) {
  return start * rows_per_token / rows + (rows > 1 ? sequence : 0);
}

// The padding counts as a last sequence. If the offsets are out of order, it takes all the tokens.
inline Tile ragged_tile(constant Attention& s, const device int* starts, int tile, int rows, int rows_per_token,
                        int lane) {
  // In plain decoding, token i belongs to sequence i.
  if (rows == 1 && tile < s.sequences && token_start(s, starts, tile) == tile &&
      token_start(s, starts, tile + 1) == tile + 1)
    return {tile, tile, tile + 1, 0, 0, 0, true};
  int begun = 0, faults = 0;
  for (int sequence = lane; sequence <= s.sequences; sequence += kLanes) {
    const long start = token_start(s, starts, sequence);
    begun += int(first_tile(start, sequence, rows, rows_per_token) <= tile);
    faults += int(start > token_start(s, starts, sequence + 1) || (sequence == 0 && start != 0));
  }
  if (simd_sum(faults) > 0) return {s.sequences, 0, s.tokens, long(tile) * rows, 0, 0, false};
  const int sequence = simd_sum(begun) - 1;
  const long start = token_start(s, starts, sequence), end = token_start(s, starts, sequence + 1);
  return {sequence, int(start), int(end), (tile - first_tile(start, sequence, rows, rows_per_token)) * rows,
          0,        0,          true};
}

// `lengths` are the boundaries of the keys if those are packed. All lanes of a simdgroup must call.
inline Tile find_tile(constant Attention& s, const device int* starts, const device int* lengths, int number, int rows,
                      int rows_per_token, int lane) {
  Tile tile;
  if (s.ragged) {
    tile = ragged_tile(s, starts, number, rows, rows_per_token, lane);
  } else {
    const int each = int((long(s.tokens) * rows_per_token + rows - 1) / rows);
    tile = {number / each, 0, s.tokens, long(number % each) * rows, 0, 0, true};
  }
  if (tile.sequence < s.sequences) {
    const bool packed = s.ragged && !s.paged;
    const long start = packed ? load_index(lengths, tile.sequence, s.wide_lengths) : 0;
    const long end = s.paged || packed ? load_index(lengths, tile.sequence + packed, s.wide_lengths) : long(s.capacity);
    tile.sound = start >= 0 && start <= end && end <= s.capacity;
    tile.first_key = tile.sound ? int(start) : 0;
    tile.length = tile.sound ? int(end - start) : 0;
  }
  return tile;
}

struct Keys {
  int start, end;
};

inline Keys visible_keys(constant Attention& s, Tile tile, int token) {
  const long after = tile.length - (tile.end_token - 1 - token);  // the query's position, plus 1
  return {int(max(after - s.window, long(0))), int(clamp(after + s.lookahead, long(0), long(tile.length)))};
}

inline Keys split_keys(constant Attention& s, Keys keys, int split, int multiple) {
  const int unit = s.output.splits * multiple, each = (keys.end - keys.start + unit - 1) / unit * multiple;
  return {keys.start + split * each, min(keys.start + (split + 1) * each, keys.end)};
}

inline Slot find_slot(constant Attention& s, const device int* table, Tile tile, int position) {
  if (!s.paged) return {tile.sequence, tile.first_key + position, true};
  const long block = load_index(table, tile.sequence * s.table_stride + position / s.block_size, s.wide_table);
  const bool exists = block >= 0 && block < s.blocks;
  return {exists ? block : 0, position % s.block_size, exists};
}

inline long query_offset(constant long* strides, Tile tile, int token, int head) {
  return tile.sequence * strides[0] + token * strides[1] + head * strides[2];
}

// From the product of a query and a key that it may see. `at` counts the mask's elements.
template <typename T>
inline float logit(constant Attention& s, const device T* mask, long at, float product) {
  const float scaled = product * s.scale, score = s.softcap == 0 ? scaled : s.softcap * safe_tanh(scaled / s.softcap);
  if (!s.has_mask) return score;
  if (s.mask_is_bool) return reinterpret_cast<const device bool*>(mask)[at] ? score : -INFINITY;
  const float added = float(mask[at]);
  return added == -INFINITY ? added : score + added;
}
