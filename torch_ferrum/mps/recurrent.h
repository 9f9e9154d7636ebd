// The sequences of a call to a layer with a state, as ops/recurrent.py describes them.
//
// Only the sequences before the first bad boundary run, so no two share a token. The rows after them become NaN.
#include "team.h"

struct Batch {
  long slot_count;
  int tokens, sequences;
  bool has_boundaries, has_accepted, wide_slots, wide_lengths, wide_boundaries, wide_accepted;
};

struct BatchBuffers {
  const device int* slots;
  const device int* lengths;
  const device int* boundaries;
  const device int* accepted;
  const device int* sound;  // how many boundaries come before the first bad one
};

// A run of tokens. Unless it `runs`, its rows get `filler`. The state takes in those before `stop`.
struct Span {
  int start, stop, end;
  long slot;
  bool runs, is_fresh;
  float filler;
};

inline int sound_boundaries(constant Batch& s, BatchBuffers batch) {
  return s.has_boundaries ? batch.sound[0] : s.sequences + 1;
}

inline int boundary(constant Batch& s, BatchBuffers batch, int index) {
  return s.has_boundaries ? int(load_index(batch.boundaries, index, s.wide_boundaries)) : index;
}

// The span that ends at boundary `index`. So 0 gives the tokens before all sequences, and `sequences + 1` those after.
inline Span find_span(constant Batch& s, BatchBuffers batch, int index) {
  const int sound = sound_boundaries(s, batch);
  Span span = {0, 0, 0, 0, false, false, 0.0f};
  if (index > sound) return span;
  span.start = index > 0 ? boundary(s, batch, index - 1) : 0;
  span.end = index < sound ? boundary(s, batch, index) : s.tokens;
  if (index == sound && sound <= s.sequences) span.filler = NAN;
  if (index == 0 || index == sound || span.start == span.end) return span;

  const long length = load_index(batch.lengths, index - 1, s.wide_lengths);
  if (length <= 0) return span;
  span.slot = load_index(batch.slots, index - 1, s.wide_slots);
  span.runs = span.slot >= 0 && span.slot < s.slot_count;
  const long count = span.end - span.start;
  const long accepted = s.has_accepted ? load_index(batch.accepted, index - 1, s.wide_accepted) : count;
  span.stop = span.start + int(max(min(accepted, count), 0L));
  span.is_fresh = length <= count;
  span.filler = NAN;
  return span;
}

inline Span span_of_token(constant Batch& s, BatchBuffers batch, int token) {
  if (!s.has_boundaries) return find_span(s, batch, token + 1);
  int low = 0, high = sound_boundaries(s, batch);
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (boundary(s, batch, middle) <= token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return find_span(s, batch, low);
}

// One threadgroup.
template <typename Index>
kernel void count_sound_boundaries(constant Batch& s, device int* sound, const device Index* boundaries,
                                   uint3 size [[threads_per_threadgroup]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint scratch[kMaxSimdgroups];
  const Team team = {scratch, index, size.x};
  int from_first_bad = 0;
  for (long at = index; at <= s.sequences && from_first_bad == 0; at += size.x) {
    const long least = at > 0 ? long(boundaries[at - 1]) : 0;
    const long most = at > 0 ? long(s.tokens) : 0;
    if (boundaries[at] < least || boundaries[at] > most) from_first_bad = int(s.sequences + 1 - at);
  }
  from_first_bad = team_max(team, from_first_bad);
  if (index == 0) sound[0] = s.sequences + 1 - from_first_bad;
}
