// Shares the work of attention among threads, with split-KV for the sequences that would otherwise hold them up.
#include <functional>

#include "attention/int8.h"
#include "attention/narrow_invariant.h"

namespace ferrum::FERRUM_ISA {
namespace {

// Splits depend on these and on the problem, never on the number of threads, which would change the sums.
constexpr Int ENOUGH_TASKS = 64, MIN_SPLIT_KEYS = 256, MOST_SEGMENT_TASKS = 8 * ENOUGH_TASKS;

// Fetching a key and its value takes about as long as using them for this many rows.
constexpr Int FETCH_ROWS = 8;

// A split's result for one row: the softmax's state, then the weighted values.
constexpr Int STATE_WORDS = sizeof(Softmax) / sizeof(float);

constexpr float NO_VALUES[MAX_HEAD_SIZE] = {};

// Takes a row's result. With one type for all takers, the passes are compiled once.
using Finish = std::function<void(Int row, Softmax, const float* weighted)>;

template <class T>
void run_pass(const TileTask<T>& task, const TileTask<T>& following, const Finish& finish) {
  const Attention<T>& attention = task.attention;
  const bool contiguous = attention.k.strides[3] == 1 && attention.v.strides[3] == 1;
  if (task.rows <= NARROW_ROWS && contiguous) {
    if (attention.scoring.invariant) return narrow_pass<InvariantNarrowStep<T>>(task, following, finish);
    return narrow_pass<NarrowStep<T>>(task, following, finish);
  }
  with_constant<OUTER_VECTORS>(ceil_div(task.rows, LANES),
                               [&](auto vectors) { WideAttention<T, vectors>{task}.run(finish); });
}

// A pass for each widened run, or else for each segment.
template <class T>
FERRUM_NOINLINE void join_passes(const TileTask<T>& task, const Finish& finish) {
  const Int size = task.attention.value_size(), stride = round_up(size, LANES), keys = task.attention.segment_keys();
  alignas(F32) float sums[OUTER_ROWS * MAX_HEAD_SIZE];
  Softmax states[OUTER_ROWS];
  std::fill_n(sums, task.rows * stride, 0.f);
  const auto add = [&](Int row, Softmax more, const float* weighted) {
    states[row].join(sums + row * stride, more, weighted, size);
  };
  const auto pass = [&](const TileTask<T>& run) { run_pass(run, run.without_keys(), std::ref(add)); };
  if (task.attention.has_int8_caches) {
    each_widened_run(task, pass);
  } else {
    for (Int start = task.origin(keys); start < task.end; start += keys) pass(task.within(start, start + keys));
  }
  for (Int row = 0; row < task.rows; ++row) finish(row, states[row], sums + row * stride);
}

template <class T>
void run_tile(const TileTask<T>& task, const TileTask<T>& following, const Finish& finish) {
  const Attention<T>& attention = task.attention;
  if (task.begin >= task.end) {
    for (Int row = 0; row < task.rows; ++row) finish(row, Softmax{}, NO_VALUES);
    return;
  }
  const Int keys = attention.segment_keys();
  const bool has_segments = attention.scoring.invariant && task.origin(keys) + keys < task.end;
  attention.has_int8_caches || has_segments ? join_passes(task, finish) : run_pass(task, following, finish);
}

// The sink joins here, once for all of a row's splits.
template <class T>
void write_row(const TileTask<T>& task, Int row, Softmax state, const float* weighted) {
  const Attention<T>& attention = task.attention;
  const float kept = attention.scoring.sinks ? state.join(Softmax::of(task.sink(row))).own : 1;
  const float scale = kept * state.normalizer();
  T* out = task.row_of(attention.out, row);
  each_vector(attention.value_size(), [&](Int at, Int count) FERRUM_LAMBDA {
    store(out + at, state.row_sum == 0 ? F32{} : load(weighted + at, count) * scale, count);
  });
  if (attention.lse) *task.row_of(attention.lse, row) = state.log_sum_exp();
}

// Numbers the tasks. Each sequence gets splits in proportion to its part of the work, so one long context among short
// ones is shared out too. The sequences that are split have at most ENOUGH_TASKS tasks between them.
template <class T>
struct Schedule {
  const Attention<T>& attention;
  const Int kv_heads = attention.k.shape[2], group = attention.group;
  const Int partial_rows = std::min<Int>(OUTER_ROWS, attention.q.shape[1] * group);
  const Int partial_size = STATE_WORDS + attention.value_size();
  Int tasks = 0, split_tasks = 0;
  double work = 0;  // in rows times keys, for one KV head

  struct Place {
    const Sequence& sequence;
    Int split, pair;  // a pair is a KV head and a tile
  };

  Int keys_per_row(const Sequence& sequence) const {
    const Int middle = sequence.queries / 2;
    return attention.scoring.newest(sequence, middle) - attention.scoring.oldest(sequence, middle);
  }

  Int first_segment(const Sequence& sequence) const {
    return attention.scoring.oldest(sequence, 0) / attention.segment_keys();
  }

  double work_of(const Sequence& sequence) const {
    return double(sequence.queries * group + sequence.tiles * FETCH_ROWS) * (keys_per_row(sequence) + 1);
  }

  explicit Schedule(const Attention<T>& attention) : attention(attention) {
    Sequence *const first = attention.sequences, *const last = first + attention.sequence_count;
    for (Sequence* sequence = first; sequence < last; ++sequence) {
      sequence->tiles = ceil_div(sequence->queries * group, OUTER_ROWS);
      work += work_of(*sequence);
    }
    for (Sequence* sequence = first; sequence < last; ++sequence) {
      const Int pairs = sequence->tiles * kv_heads;
      if (const Int most = keys_per_row(*sequence) / MIN_SPLIT_KEYS; most > 1 && attention.partials) {
        sequence->splits = std::clamp<Int>(Int(ENOUGH_TASKS * work_of(*sequence) / work) / pairs, 1, most);
      }
      if (attention.scoring.invariant && sequence->splits > 1) {
        const Int segments = ceil_div(sequence->keys, attention.segment_keys()) - first_segment(*sequence);
        sequence->splits = split_tasks + pairs * segments <= attention.most_split_tasks ? segments : 1;
      }
      sequence->first_task = tasks, sequence->first_partial = split_tasks;
      tasks += pairs * sequence->splits;
      if (sequence->splits > 1) split_tasks += pairs * sequence->splits;
    }
  }

  // Neighbouring tasks read the same keys, or keys that lie side by side.
  Place place(Int index, Int Sequence::* first = &Sequence::first_task) const {
    // A binary search without branches, which a large batch would mispredict.
    const Sequence* found = attention.sequences;
    for (Int count = attention.sequence_count; count > 1; count -= count / 2) {
      found += (found[count / 2].*first <= index) * (count / 2);
    }
    const Sequence& sequence = *found;
    const Int own = index - sequence.*first, pairs = sequence.tiles * kv_heads;
    return sequence.splits == 1 ? Place{sequence, 0, own} : Place{sequence, own / pairs, own % pairs};
  }

  Place after(const Place& place) const {
    const auto& [sequence, split, pair] = place;
    if (pair + 1 < sequence.tiles * kv_heads) return {sequence, split, pair + 1};
    return split + 1 < sequence.splits ? Place{sequence, split + 1, 0} : Place{(&sequence)[1], 0, 0};
  }

  // The last queries see the most keys, so they go first.
  TileTask<T> task(const Place& place) const {
    const auto& [sequence, split, pair] = place;
    const Int first_row = (sequence.tiles - 1 - pair % sequence.tiles) * OUTER_ROWS;
    const Int rows = std::min<Int>(OUTER_ROWS, sequence.queries * group - first_row);
    TileTask<T> task{attention, sequence, pair / sequence.tiles, first_row, rows};
    if (sequence.splits == 1) return task;
    if (attention.scoring.invariant) {
      const Int start = (first_segment(sequence) + split) * attention.segment_keys();
      return task.within(start, start + attention.segment_keys());
    }
    const Int share = round_up(ceil_div(task.end - task.begin, sequence.splits), 16);
    task.begin += split * share;
    task.end = std::min(task.end, task.begin + share);
    return task;
  }

  float* partial(const Place& place, Int row) const {
    const auto& [sequence, split, pair] = place;
    const Int first = (sequence.first_partial + pair * sequence.splits) * partial_rows;
    return attention.partials + (first + row * sequence.splits + split) * partial_size;
  }
};

template <class T>
void merge_splits(const TileTask<T>& task, Int row, const float* partials) {
  const Int size = task.attention.value_size();
  alignas(F32) float weighted[MAX_HEAD_SIZE];
  std::fill_n(weighted, round_up(size, LANES), 0.f);
  Softmax state;
  for (Int split = 0; split < task.sequence.splits; ++split, partials += STATE_WORDS + size) {
    state.join(weighted, {partials[0], partials[1]}, partials + STATE_WORDS, size);
  }
  write_row(task, row, state, weighted);
}

}  // namespace

template <class T>
void Attention<T>::reserve(Workspace& workspace, Int count, bool alike) {
  sequences = workspace.take<Sequence>(count);
  const Int rows = q.shape[1] * group, max_pairs = count * ceil_div(rows, OUTER_ROWS) * k.shape[2];
  const Int max_keys = k.shape[1] * (block_table ? block_table.shape[1] : 1);
  const Int max_splits = std::min(max_keys / MIN_SPLIT_KEYS, ENOUGH_TASKS / (alike ? max_pairs : k.shape[2]));
  if (max_splits < 2) return;
  most_split_tasks = scoring.invariant ? std::min(max_pairs * ceil_div(max_keys, segment_keys()), MOST_SEGMENT_TASKS)
                                       : std::min(max_pairs * max_splits, ENOUGH_TASKS);
  partials = workspace.take<float>(most_split_tasks * std::min<Int>(OUTER_ROWS, rows) * (STATE_WORDS + value_size()));
}

template <class T>
void Attention<T>::run() const {
  const Schedule<T> schedule(*this);
  const Int size = value_size(), elements = schedule.work * schedule.kv_heads / schedule.tasks * key_size();
  parallel(schedule.tasks, elements, [&](Int index) {
    const auto place = schedule.place(index);
    const TileTask<T> task = schedule.task(place);
    const auto finish = [&](Int row, Softmax state, const float* weighted) {
      if (task.sequence.splits == 1) return write_row(task, row, state, weighted);
      float* to = schedule.partial(place, row);
      to[0] = state.row_max, to[1] = state.row_sum;
      std::copy_n(weighted, size, to + STATE_WORDS);
    };
    const bool is_last = index + 1 == schedule.tasks;
    run_tile(task, is_last ? task.without_keys() : schedule.task(schedule.after(place)), std::ref(finish));
  });
  // The first split of each pair gathers the others.
  parallel(schedule.split_tasks, schedule.partial_rows * size, [&](Int index) {
    const auto place = schedule.place(index, &Sequence::first_partial);
    if (place.split > 0) return;
    const TileTask<T> task = schedule.task(place);
    for (Int row = 0; row < task.rows; ++row) merge_splits(task, row, schedule.partial(place, row));
  });
}

template struct Attention<float>;
template struct Attention<Float16>;
template struct Attention<BFloat16>;

}  // namespace ferrum::FERRUM_ISA
