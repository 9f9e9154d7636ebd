// Layers that carry a state from one token to the next.
#include "activation.h"
#include "recurrent/delta.h"

namespace ferrum::FERRUM_ISA {
namespace {

constexpr Int MAX_TAPS = 16;  // as in ops/recurrent.py
constexpr Int CHANNELS = 256, TASK_SEQUENCES = 64, RUN_TOKENS = 32;

// A task owns a block of channels over whole sequences, so no other reads the state that it replaces.
template <class T>
void causal_conv1d(Tensor<T> out, Tensor<const T> x, Tensor<const T> weight, Tensor<T> state, Indices slots,
                   Indices seq_lens, Indices cu_seqlens, Indices accepted, Activation activation) {
  const Batch batch{slots, seq_lens, cu_seqlens, accepted};
  batch.check_and_pad("causal_conv1d", out, state.shape[0]);
  const Int channels = x.shape[1], taps = weight.shape[1], kept = taps - 1;
  const Int blocks = ceil_div(channels, CHANNELS), runs = ceil_div(batch.size(), TASK_SEQUENCES);
  const Int elements = std::min(channels, CHANNELS) * taps * (1 + x.shape[0] / std::max<Int>(runs, 1));
  parallel(runs * blocks, elements, [&](Int task) {
    const Int first = task % blocks * CHANNELS, width = std::min(CHANNELS, channels - first), run = task / blocks;
    static constexpr T ZEROS[CHANNELS] = {};
    alignas(F32) float factors[MAX_TAPS][CHANNELS];
    for (Int tap = 0; tap < taps; ++tap) {
      T dense[CHANNELS];
      const T* from = weight.at(first) + tap;
      for (Int channel = 0; channel < width; ++channel) dense[channel] = from[channel * taps];
      each_vector(width, [&](Int at, Int count) FERRUM_LAMBDA { store(factors[tap] + at, load(dense + at, count)); });
    }

    for (Int index = run * TASK_SEQUENCES; index < std::min((run + 1) * TASK_SEQUENCES, batch.size()); ++index) {
      const Sequence sequence = batch[index];
      if (sequence.is_padding) continue;
      const T *window[MAX_TAPS], *latest[MAX_TAPS];
      for (Int tap = 0; tap < kept; ++tap)
        window[tap] = sequence.is_fresh ? ZEROS : state.at(sequence.slot, tap) + first;
      for (Int token = sequence.start; token < sequence.end; ++token) {
        window[kept] = x.at(token) + first;
        T* to = out.at(token) + first;
        const Int x_ahead = 2 * x.strides[0] * sizeof(T), out_ahead = 2 * out.strides[0] * sizeof(T);
        each_vector(width, [&, activation](Int at, Int count) FERRUM_LAMBDA {
          prefetch(window[kept] + at, x_ahead);
          prefetch(to + at, out_ahead);
          F32 total{};
          for (Int tap = 0; tap < taps; ++tap) total += load(factors[tap] + at) * load(window[tap] + at, count);
          store(to + at, activate(activation, total), count);
        });
        std::copy(window + 1, window + taps, window);
        if (token + 1 == sequence.stop) std::copy_n(window, kept, latest);
      }
      if (sequence.stop == sequence.start) continue;
      for (Int tap = 0; tap < kept; ++tap) std::copy_n(latest[tap], width, state.at(sequence.slot, tap) + first);
    }
  });
}

template <class T>
void gated_delta_rule(Tensor<T> out, Tensor<const T> q, Tensor<const T> k, Tensor<const T> v, Tensor<const T> a,
                      Tensor<const T> b, Tensor<const float> a_log, Tensor<const float> dt_bias, Tensor<float> state,
                      Indices slots, Indices seq_lens, Indices cu_seqlens, Indices accepted) {
  const Batch batch{slots, seq_lens, cu_seqlens, accepted};
  batch.check_and_pad("gated_delta_rule", out, state.shape[0]);
  if (batch.size() == 0) return;
  const Int heads = v.shape[1], group = heads / q.shape[1], size = q.shape[2], width = v.shape[2];
  // A head's slices share the work on each token, so they part only to give every thread a task.
  const Int slices = ceil_div(width, SLICE), parts = std::min(slices, ceil_div(thread_count(), heads));
  const Int elements = size * width / parts * ceil_div(q.shape[0], batch.size());
  parallel(batch.size() * heads * parts, elements, [&](Int task) {
    const Sequence sequence = batch[task / parts / heads];
    if (sequence.is_padding) return;
    const Int head = task / parts % heads, part = task % parts;
    const float rate = std::exp(*a_log.at(head));
    float* memory = state.at(sequence.slot, head);
    DeltaToken tokens[RUN_TOKENS];
    const auto take = [&](Int start, Int count) {
      for (Int token = start; token < start + count; ++token) {
        const float time = load(a.at(token, head), 1)[0] + *dt_bias.at(head), strength = load(b.at(token, head), 1)[0];
        tokens[token - start].take(q.at(token, head / group), k.at(token, head / group), size, rate, time, strength);
      }
    };
    alignas(CACHE_LINE) float spare[MAX_KEY_SIZE * SLICE];  // a slice after tokens that the state does not take in
    const auto run = [&](Int slice, Int start, Int count) {
      const Int first = slice * SLICE;
      const float* upcoming = head + 1 < heads ? state.at(sequence.slot, head + 1, first * size / width) : memory;
      const auto advance = [&](Int columns) FERRUM_LAMBDA {
        const auto before = [&](Int token) FERRUM_LAMBDA {
          const bool is_spare = token > sequence.stop;
          return Columns<float>{is_spare ? spare : memory + first, is_spare ? SLICE : state.strides[2], columns};
        };
        advance_slice<T>({out.at(start, head) + first, out.strides[0], columns},
                         {v.at(start, head) + first, v.strides[0], columns}, before(start), before(start + count),
                         sequence.is_fresh && start == sequence.start, tokens, count, size, upcoming);
      };
      width - first >= SLICE ? advance(SLICE) : advance(width - first);
    };

    const Int first_slice = part * slices / parts, end_slice = (part + 1) * slices / parts;
    for (Int start = sequence.start; start < sequence.stop; start += RUN_TOKENS) {
      const Int count = std::min(RUN_TOKENS, sequence.stop - start);
      take(start, count);
      for (Int slice = first_slice; slice < end_slice; ++slice) run(slice, start, count);
    }
    for (Int slice = first_slice; slice < end_slice; ++slice) {
      for (Int start = sequence.stop; start < sequence.end; start += RUN_TOKENS) {
        const Int count = std::min(RUN_TOKENS, sequence.end - start);
        if (slice == first_slice || sequence.end - sequence.stop > RUN_TOKENS) take(start, count);
        run(slice, start, count);
      }
    }
  });
}

}  // namespace

FERRUM_KERNEL(causal_conv1d)
FERRUM_KERNEL(gated_delta_rule)

}  // namespace ferrum::FERRUM_ISA
