"""The delta rule, token by token. A program holds some columns of one head's state."""

import triton
import triton.language as tl

from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    load_float,
    prefetch_lines,
    prefetch_vector,
)
from torch_ferrum.triton.recurrent.batch import Counts, accepted_end, find_state, find_tile, likely_slot
from torch_ferrum.triton.recurrent.gates import inverse_length, log_decay


@triton.jit
def _run_token(memory: Block, query: Block, key: Block, value: Block, decay: Block, b: Block) -> tuple[Block, Block]:
    """The next state and the output."""
    key, memory = key * inverse_length(key), memory * tl.exp(decay)
    written = activate(b, "sigmoid") * (value - tl.sum(memory * key[:, None], 0))
    memory += key[:, None] * written[None, :]
    return memory, tl.sum(memory * query[:, None], 0) * inverse_length(query)


@triton.jit
def _load_token(inputs: Extents, strides: Extents, masks: Extents, token: Block, wanted: Block) -> tuple[Block, ...]:
    """The arguments of `_run_token`."""
    q, k, v, a, b, a_log, dt_bias = inputs
    has_d, has_column = masks[0] & wanted, masks[1] & wanted
    query, key = load_float(q + token * strides[0], has_d), load_float(k + token * strides[1], has_d)
    value = load_float(v + token * strides[2], has_column)
    decay = log_decay(a + token * strides[3], a_log, dt_bias, wanted)
    return query, key, value, decay, load_float(b + token * strides[4], wanted)


@triton.jit
def delta_by_token(
    out: Pointer,
    prompts: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    a: Pointer,
    b: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    state: Pointer,
    slots: Pointer,
    seq_lens: Pointer,
    cu_seqlens: Pointer,
    accepted: Pointer,
    tokens: Count,
    sequences: Count,
    slot_count: Count,
    heads: Count,
    gqa_group: Count,
    key_size: Extent,
    value_size: Extent,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    a_stride: Extent,
    b_stride: Extent,
    state_strides: Extents,
    scale: Real,
    STEPWISE: Const,
    KEYS: Const,
    VALUES: Const,
    PDL: Const,
) -> None:
    """After `solve_chunks` has listed the `prompts`, it takes only the other sequences, while their scan runs."""
    let_next_kernel_start(PDL)
    across, counts = tl.cast(tl.cdiv(value_size, VALUES), tl.int32), Counts(tokens, sequences, slot_count)
    sequence, head = tl.program_id(0) // across // heads, tl.program_id(0) // across % heads
    d, left = tl.arange(0, KEYS), tl.program_id(0) % across * VALUES
    state += head * state_strides[1]
    if prompts is None:
        if PDL:
            guess = likely_slot(slots, tl.minimum(sequence, sequences - 1), slot_count)
            for line in tl.static_range(0, VALUES, 32):
                early = state + guess * state_strides[0] + d * state_strides[2] + left + line
                prefetch_lines(early, (d < key_size) & (left + line < value_size) & (slot_count > 0))
            prefetch_vector(a_log + head, 1, d)
            prefetch_vector(dt_bias + head, 1, d)
        await_earlier_kernels(PDL)
        _, _, start, end, sound = find_tile(cu_seqlens, sequence, counts, 1)
    else:
        if tl.program_id(0) == tl.num_programs(0) - 1:  # so that this kernel does not end before the scan
            await_earlier_kernels(PDL)
        sound = tl.atomic_add(prompts, 0, sem="acquire") >= 0  # in place of the wait, this drops stale lines of L1
    if cu_seqlens is not None:
        start = tl.load(cu_seqlens + sequence).to(tl.int64)
        end = tl.load(cu_seqlens + sequence + 1, sequence < sequences, tokens).to(tl.int64)
        if STEPWISE:  # one more sequence fills the padding, or all rows if the boundaries are unsound
            start, end = tl.where(sound, start, 0), tl.where(sound | (sequence == sequences), end, 0)
    slot, runs, has_past, filler = find_state(slots, seq_lens, sequence, end - start, sound, counts)
    column = left + tl.arange(0, VALUES)
    has_d, has_column = d < key_size, column < value_size
    q, k = q + head // gqa_group * q_strides[1] + d, k + head // gqa_group * k_strides[1] + d
    v, out = v + head * v_strides[1] + column, out + head * value_size + column
    state += slot * state_strides[0] + d[:, None] * state_strides[2] + column[None, :]
    in_state, out_stride = has_d[:, None] & has_column[None, :], heads * value_size
    inputs, masks = (q, k, v, a + head, b + head, a_log + head, dt_bias + head), (has_d, has_column)
    strides = (q_strides[0], k_strides[0], v_strides[0], a_stride, b_stride)

    if STEPWISE:
        stop, held = accepted_end(accepted, sequence, start, end, runs), tl.load(state, in_state & has_past, 0.0)
        query, key, value, decay, gate = _load_token(inputs, strides, masks, start, runs)
        for at in range(start, end):
            upcoming = _load_token(inputs, strides, masks, at + 1, runs & (at + 1 < end))
            held, result = _run_token(held, query, key, value, decay, gate)
            tl.store(out + at * out_stride, tl.where(runs, result * scale, filler), has_column)
            if runs & (at + 1 == stop):
                tl.store(state, held, in_state)
            query, key, value, decay, gate = upcoming
    elif cu_seqlens is None or runs & (end - start == 1):
        query, key, value, decay, gate = _load_token(inputs, strides, masks, start, sound)
        after, result = _run_token(tl.load(state, in_state & has_past, 0.0), query, key, value, decay, gate)
        tl.store(state, after, in_state & runs)
        tl.store(out + start * out_stride, tl.where(runs, result * scale, filler), has_column)
