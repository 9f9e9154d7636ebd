// Picks tokens from logits, with no sort.
//
// A token's rank packs its score and its index into 64 bits, so that one comparison orders tokens as the ops do.
#include "team.h"

// The least rank of a score above -inf.
constant constexpr ulong kLowestRank = ulong(0x00800000) << 32;
constant constexpr uint kSign = 0x80000000;

inline ulong rank_of(float score, uint token) {
  const uint bits = as_type<uint>(score), magnitude = bits & ~kSign;
  const uint ordered = magnitude > 0x7f800000 ? ~0u : bits > kSign ? ~bits : magnitude | kSign;
  return ulong(ordered) << 32 | ~token;
}

inline float score_of(ulong rank) {
  const uint ordered = uint(rank >> 32);
  return as_type<float>(ordered >= kSign ? ordered ^ kSign : ~ordered);
}

inline uint token_of(ulong rank) { return ~uint(rank); }

inline bool is_nan_rank(ulong rank) { return uint(rank >> 32) == ~0u; }

struct Search {
  long stride;
  int width, blocks, block_size;
  bool reject_nan;
};

// Both the logits and, in a second pass, the best ranks of their blocks.
template <typename T>
inline ulong rank_at(const device T* logits, uint token) {
  return rank_of(float(logits[token]), token);
}
inline ulong rank_at(const device ulong* ranks, uint at) { return ranks[at]; }

template <typename T>
kernel void find_best(constant Search& s, device ulong* out, const device T* values,
                      uint3 group [[threadgroup_position_in_grid]], uint3 size [[threads_per_threadgroup]],
                      uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const uint first = group.x * s.block_size, end = min(first + s.block_size, uint(s.width));
  values += group.y * s.stride;
  ulong best = 0;
  for (uint at = first + index; at < end; at += size.x) best = max(best, rank_at(values, at));
  best = team_max_wide(team, best);
  const ulong token = s.reject_nan && is_nan_rank(best) ? ~ulong(0) : ulong(token_of(best));
  if (index == 0) out[long(group.y) * s.blocks + group.x] = s.blocks == 1 ? token : best;
}

// Sampling takes two kernels. The first sums up chunks of tokens across the whole GPU. The second, a threadgroup to a
// row, then opens only the chunks that can matter.
constant constexpr uint kChunkTokens = 32;
constant constexpr ulong kSeedStep = 0x9E3779B97F4A7C15ul;

struct Sampling {
  long logits_stride, seen_stride, mask_stride;
  int vocabulary, chunks;
  bool has_temperature, has_top_k, wide_top_k, has_top_p, has_min_p, has_penalty, has_seen, has_mask, reject_nan;
};

struct Chunk {
  ulong best;
  ulong winner;  // with noise; like the weight, relative to the chunk's best score
  float weight;
};

template <typename T>
struct Row {
  const device T* logits;
  const device bool* seen;
  const device bool* mask;
  uint vocabulary;
  bool has_penalty, has_mask, reject_nan;
  float penalty, heat;
  ulong key;
};

template <typename T>
inline Row<T> open_row(constant Sampling& s, long row, const device T* logits, const device ulong* seeds,
                       const device float* temperature, const device float* penalty, const device bool* seen,
                       const device bool* mask) {
  ulong key = seeds[row] + kSeedStep;
  key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ul;
  key = (key ^ (key >> 27)) * 0x94D049BB133111EBul;
  return {logits + row * s.logits_stride,
          seen + row * s.seen_stride,
          mask + row * s.mask_stride,
          uint(s.vocabulary),
          s.has_penalty,
          s.has_mask,
          s.reject_nan,
          s.has_penalty ? penalty[row] : 1.0f,
          s.has_temperature ? temperature[row] : 1.0f,
          key ^ (key >> 31)};
}

// The penalized logit, or -inf for a token that may not be drawn. To reject a row, NaN stays and ranks first.
template <typename T>
inline float token_score(Row<T> row, uint token) {
  if (token >= row.vocabulary || (row.has_mask && !row.mask[token])) return -INFINITY;
  float score = float(row.logits[token]);
  if (row.has_penalty && row.seen[token]) score = score > 0 ? score / row.penalty : score * row.penalty;
  return score > -INFINITY || row.reject_nan ? score : -INFINITY;
}

inline uint scramble(uint bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
  return bits ^ (bits >> 16);
}

inline float gumbel_noise(ulong key, uint token) {
  const uint bits = scramble(scramble(token ^ uint(key)) + uint(key >> 32));
  const float u = min((float(bits) + 0.5f) / 4294967296.0f, 1 - 1 / 16777216.0f);
  // Metal has no log1p. The series takes over where 1 - u would lose u's low bits.
  const float series = u * (1 + u * (0.5f + u * (1 / 3.0f + u * (0.25f + u * 0.2f))));
  return -precise::log(u < 0.0625f ? series : -precise::log(1 - u));
}

inline float log_weight(float score, float best, float heat) {
  return score > -INFINITY ? (score - best) / heat : -INFINITY;
}

struct Contest {
  float weight;
  ulong winner;
};

// Enters the chunk's tokens that reach the rank `floor_rank`.
template <typename T>
inline void enter_chunk(thread Contest& contest, Row<T> row, uint chunk, ulong floor_rank, float best) {
  for (uint token = chunk * kChunkTokens; token < (chunk + 1) * kChunkTokens; ++token) {
    const float score = token_score(row, token);
    if (rank_of(score, token) < floor_rank) continue;
    const float relative = log_weight(score, best, row.heat);
    contest.weight += exp(relative);
    contest.winner = max(contest.winner, rank_of(relative + gumbel_noise(row.key, token), token));
  }
}

template <typename T>
kernel void summarize_chunks(constant Sampling& s, device Chunk* chunks, const device T* logits,
                             const device ulong* seeds, const device float* temperature, const device float* penalty,
                             const device bool* seen, const device bool* mask, uint2 at [[thread_position_in_grid]]) {
  const Row<T> row = open_row(s, at.y, logits, seeds, temperature, penalty, seen, mask);
  ulong best = 0;
  for (uint token = at.x * kChunkTokens; token < (at.x + 1) * kChunkTokens; ++token)
    best = max(best, rank_of(token_score(row, token), token));
  Contest contest = {0, 0};
  if (row.heat > 0) enter_chunk(contest, row, at.x, kLowestRank, score_of(best));
  device Chunk& chunk = chunks[long(at.y) * s.chunks + at.x];
  chunk.best = best;
  chunk.winner = contest.winner;
  chunk.weight = contest.weight;
}

template <typename T>
struct Draw {
  Team team;
  Row<T> row;
  const device Chunk* chunks;
  uint chunk_count;
  ulong top;
};

inline Contest decided(Team team, Contest contest) {
  return {team_sum(team, contest.weight), team_max_wide(team, contest.winner)};
}

template <typename T>
inline Contest contest_of_all(Draw<T> draw) {
  Contest contest = {0, 0};
  for (uint at = draw.team.index; at < draw.chunk_count; at += draw.team.size) {
    const device Chunk& chunk = draw.chunks[at];
    if (chunk.best < kLowestRank) continue;
    const float offset = log_weight(score_of(chunk.best), score_of(draw.top), draw.row.heat);
    contest.weight += chunk.weight * exp(offset);
    contest.winner = max(contest.winner, rank_of(offset + score_of(chunk.winner), token_of(chunk.winner)));
  }
  return decided(draw.team, contest);
}

template <typename T>
inline Contest contest_from(Draw<T> draw, ulong floor_rank) {
  Contest contest = {0, 0};
  for (uint at = draw.team.index; at < draw.chunk_count; at += draw.team.size)
    if (draw.chunks[at].best >= floor_rank) enter_chunk(contest, draw.row, at, floor_rank, score_of(draw.top));
  return decided(draw.team, contest);
}

// Raises `low` by bisection to a rank that exactly k tokens reach, or k chunks; it stays if there are fewer.
template <typename T>
inline ulong kth_rank(Draw<T> draw, uint k, ulong low, bool of_chunks) {
  for (ulong high = draw.top; low < high;) {
    const ulong middle = high - (high - low) / 2;
    ulong least_above = ~ulong(0), most_below = 0;
    uint count = 0;
    for (uint at = draw.team.index; at < draw.chunk_count; at += draw.team.size) {
      const ulong best = draw.chunks[at].best;
      const bool opens = !of_chunks && best >= middle;
      for (uint token = at * kChunkTokens; token < at * kChunkTokens + (opens ? kChunkTokens : 1); ++token) {
        const ulong rank = opens ? rank_of(token_score(draw.row, token), token) : best;
        count += uint(rank >= middle);
        if (rank >= middle) least_above = min(least_above, rank);
        if (rank < middle) most_below = max(most_below, rank);
      }
    }
    // Moving to ranks that exist skips the empty stretches between them.
    count = team_sum(draw.team, count);
    if (count == k) return middle;
    if (count > k) low = ~team_max_wide(draw.team, ~least_above);
    if (count < k) high = team_max_wide(draw.team, most_below);
  }
  return low;
}

template <typename T>
inline uint draw_filtered(Draw<T> draw, long top_k, float top_p, float min_p) {
  ulong floor_rank = kLowestRank;
  if (top_k > 0 && top_k < draw.row.vocabulary) {
    // A rank that k chunks reach is a lower bound, and cheap to find.
    if (top_k < draw.chunk_count) floor_rank = kth_rank(draw, uint(top_k), floor_rank, true);
    floor_rank = kth_rank(draw, uint(top_k), floor_rank, false);
  }
  const Contest kept = floor_rank > kLowestRank ? contest_from(draw, floor_rank) : contest_of_all(draw);
  uint token = token_of(kept.winner);
  if (min_p > 0) {
    const ulong bound = min(rank_of(score_of(draw.top) + draw.row.heat * precise::log(min_p), ~0u), draw.top);
    if (bound > floor_rank) token = token_of(contest_from(draw, bound).winner);
  }
  // Top-p by rejection: while the tokens above the winner already hold the share, their winner takes its place.
  while (top_p < 1 && token != token_of(draw.top)) {
    const Contest above = contest_from(draw, rank_of(token_score(draw.row, token), token) + 1);
    if (!(above.weight >= top_p * kept.weight)) break;
    token = token_of(above.winner);
  }
  return token;
}

template <typename T>
kernel void draw_tokens(constant Sampling& s, device long* out, const device Chunk* chunks, const device T* logits,
                        device ulong* seeds, const device float* temperature, const device int* top_k,
                        const device float* top_p, const device float* min_p, const device float* penalty,
                        device bool* seen, const device bool* mask, uint3 group [[threadgroup_position_in_grid]],
                        uint3 size [[threads_per_threadgroup]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  const long at = group.y;
  const Row<T> row = open_row(s, at, logits, seeds, temperature, penalty, seen, mask);
  chunks += at * s.chunks;
  ulong top = 0;
  for (uint chunk = index; chunk < uint(s.chunks); chunk += size.x) top = max(top, chunks[chunk].best);
  top = team_max_wide(team, top);

  long token = top >= kLowestRank && !is_nan_rank(top) ? long(token_of(top)) : -1;
  if (row.heat > 0 && abs(score_of(top)) < INFINITY) {
    const Draw<T> draw = {team, row, chunks, uint(s.chunks), top};
    const long k = s.has_top_k ? load_index(top_k, at, s.wide_top_k) : 0;
    token = draw_filtered(draw, k, s.has_top_p ? top_p[at] : 1.0f, s.has_min_p ? min_p[at] : 0.0f);
  }
  threadgroup_barrier(mem_flags::mem_device);  // every thread has read the seed and the marks
  if (index > 0) return;
  out[at] = token;
  seeds[at] += kSeedStep;
  if (s.has_seen && token >= 0) seen[at * s.seen_stride + token] = true;
}
