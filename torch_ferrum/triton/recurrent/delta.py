"""The gated delta rule. A program holds some columns of one head's state, and takes them through a sequence."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import (
    COMPILED,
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
from torch_ferrum.triton.recurrent.batch import Counts, accepted_end, count_tiles, find_state, find_tile, likely_slot
from torch_ferrum.triton.recurrent.chunks import FACTORS, MATRICES, run_chunk, solve_chunks
from torch_ferrum.triton.recurrent.gates import inverse_length, log_decay
from torch_ferrum.triton.runtime.launcher import Kernel

_CHUNK = 32
"""With 64 tokens or columns, Triton would use Hopper's wgmma. The ptxas of Triton 3.6 loses that instruction's
descriptors in a kernel with this many products."""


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
def _delta_rule(
    out: Pointer,
    matrices: Pointer,
    factors: Pointer,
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
    CHUNK: Const,
    KEYS: Const,
    VALUES: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    across, counts = tl.cast(tl.cdiv(value_size, VALUES), tl.int32), Counts(tokens, sequences, slot_count)
    sequence, head = tl.program_id(0) // across // heads, tl.program_id(0) // across % heads
    d, left = tl.arange(0, KEYS), tl.program_id(0) % across * VALUES
    state += head * state_strides[1]
    if PDL and (cu_seqlens is None or STEPWISE):
        guess = likely_slot(slots, tl.minimum(sequence, sequences - 1), slot_count)
        early = state + guess * state_strides[0] + d * state_strides[2] + left
        prefetch_lines(early, (d < key_size) & (slot_count > 0))
        prefetch_vector(a_log + head, 1, d)
        prefetch_vector(dt_bias + head, 1, d)
    await_earlier_kernels(PDL)
    _, _, start, end, sound = find_tile(cu_seqlens, sequence, counts, 1)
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
    elif runs:
        memory = tl.load(state, in_state & has_past, 0.0).trans()
        factors += head.to(tl.int64) * FACTORS * tokens
        for first in range(start, end, CHUNK):
            token = first + tl.arange(0, CHUNK)[:, None]
            in_keys, in_values = (token < end) & has_d[None, :], (token < end) & has_column[None, :]
            queries = tl.load(q[None, :] + token * q_strides[0], in_keys, 0.0)
            keys = tl.load(k[None, :] + token * k_strides[0], in_keys, 0.0)
            values = tl.load(v[None, :] + token * v_strides[0], in_values, 0.0)
            rows = matrices + ((first + tl.arange(0, CHUNK)[None, :]) * heads + head) * (MATRICES * CHUNK)
            memory, results = run_chunk(memory, (queries, keys, values), rows, factors, first, end, tokens)
            tl.store(out[None, :] + token * out_stride, results, in_values)
        tl.store(state, memory.trans(), in_state)


def gated_delta_rule(
    out: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    a: Spec,
    b: Spec,
    a_log: Spec,
    dt_bias: Spec,
    state: Spec,
    slots: Spec,
    seq_lens: Spec,
    cu_seqlens: Spec | None,
    accepted: Spec | None,
) -> Launch:
    (tokens, heads, value_size), (_, key_heads, key_size) = v.shape, q.shape
    keys = max(bucket(key_size), 16)
    # Drafts are too short for chunks. Token by token, they also get the very sums of decoding.
    is_stepwise = slots.numel > 0 and (accepted is not None or is_batch_invariant())
    in_chunks = cu_seqlens is not None and not is_stepwise
    chunk, columns = _CHUNK if keys <= 128 else _CHUNK // 2, 16 if in_chunks else 32
    settings: dict[str, Any] = {
        **{"tokens": tokens, "sequences": slots.numel, "slot_count": state.shape[0]},
        **{"heads": heads, "gqa_group": heads // key_heads, "key_size": key_size, "value_size": value_size},
        **{"q_strides": q.strides[:2], "k_strides": k.strides[:2], "v_strides": v.strides[:2]},
        **{"a_stride": a.strides[0], "b_stride": b.strides[0], "state_strides": state.strides[:3]},
        **{"scale": key_size**-0.5, "STEPWISE": is_stepwise, "CHUNK": chunk, "KEYS": keys, "VALUES": columns},
    }
    spans, batch = slots.numel + (is_stepwise and cu_seqlens is not None), (slots, seq_lens, cu_seqlens)
    programs = spans * heads * triton.cdiv(value_size, columns)
    inputs = (q, k, v, a, b, a_log, dt_bias, state, *batch, accepted)
    if not in_chunks:
        step = Kernel(_delta_rule, programs, out, None, None, *inputs, **settings)
        return lambda out, *tensors: step(out, None, None, *tensors)

    in_two_parts = q.dtype != torch.float32 and COMPILED.value  # the interpreter multiplies bfloat16 wrongly
    part = torch.bfloat16 if in_two_parts else torch.float32
    matrices = Spec.dense((tokens, heads, MATRICES.value, chunk), part, q.device)
    factors = Spec.dense((heads, FACTORS.value, tokens), torch.float32, q.device)
    chunks = count_tiles(tokens, slots, chunk) * heads
    solved = (out, matrices, factors, q, k, a, b, a_log, dt_bias, *batch)
    solve = Kernel(solve_chunks, chunks, *solved, num_warps=1 if q.dtype == torch.bfloat16 else 4, **settings)
    scan = Kernel(_delta_rule, programs, out, matrices, factors, *inputs, num_stages=1 + in_two_parts, **settings)

    def run(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> None:
        workspaces = (matrices.empty(), factors.empty())
        a, b, a_log, dt_bias, _, *batch, _ = rest
        solve(out, *workspaces, q, k, a, b, a_log, dt_bias, *batch)
        scan(out, *workspaces, q, k, v, *rest)

    return run
