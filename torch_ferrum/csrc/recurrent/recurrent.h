// The sequences of a call to a layer with a state, as ops/recurrent.py describes them.
#pragma once

#include "runtime/kernel.h"

namespace ferrum::FERRUM_ISA {

struct Sequence {
  Int start, stop, end, slot;  // the state takes in the tokens before `stop`
  bool is_padding, is_fresh;   // a fresh one starts from a state of zeros
};

struct Batch {
  Indices slots, seq_lens, cu_seqlens, accepted;

  Int size() const { return slots.shape[0]; }
  Int boundary(Int index) const { return cu_seqlens ? cu_seqlens(index) : index; }

  Sequence operator[](Int index) const {
    const Int start = boundary(index), end = boundary(index + 1), length = seq_lens(index);
    const Int stop = accepted ? start + std::clamp<Int>(accepted(index), 0, end - start) : end;
    return {start, stop, end, slots(index), length <= 0 || start == end, length <= end - start};
  }

  // Checks every boundary and every slot in use. Then zeroes the rows of the dense `out` that no sequence writes.
  template <class T>
  void check_and_pad(const char* op, Tensor<T> out, Int slot_count) const {
    const Int tokens = out.shape[0];
    check_index(op, "cu_seqlens", boundary(0), 0, 0);
    for (Int index = 0; index < size(); ++index) {
      check_index(op, "cu_seqlens", boundary(index + 1), boundary(index), tokens);
      if (!(*this)[index].is_padding) check_index(op, "slots", slots(index), 0, slot_count - 1);
    }
    Int written = 0;
    for (Int index = 0; index < size(); ++index) {
      const Sequence sequence = (*this)[index];
      if (sequence.is_padding) continue;
      std::fill(out.at(written), out.at(sequence.start), T{});
      written = sequence.end;
    }
    std::fill(out.at(written), out.at(tokens), T{});
  }
};

}  // namespace ferrum::FERRUM_ISA
