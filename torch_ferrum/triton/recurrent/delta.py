"""The gated delta rule. A program holds some columns of one head's state, and takes them through a sequence."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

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
from torch_ferrum.triton.recurrent.batch import Counts, count_tiles, find_state, find_tile, likely_slot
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
    if PDL and cu_seqlens is None:
        early = state + likely_slot(slots, sequence, slot_count) * state_strides[0] + d * state_strides[2] + left
        prefetch_lines(early, (d < key_size) & (slot_count > 0))
        prefetch_vector(a_log + head, 1, d)
        prefetch_vector(dt_bias + head, 1, d)
    await_earlier_kernels(PDL)
    _, _, start, end, sound = find_tile(cu_seqlens, sequence, counts, 1)
    if cu_seqlens is not None:
        start, end = tl.load(cu_seqlens + sequence).to(tl.int64), tl.load(cu_seqlens + sequence + 1).to(tl.int64)
    slot, runs, has_past, filler = find_state(slots, seq_lens, sequence, end - start, sound, counts)
    column = left + tl.arange(0, VALUES)
    has_d, has_column = d < key_size, column < value_size
    q, k = q + head // gqa_group * q_strides[1] + d, k + head // gqa_group * k_strides[1] + d
    v, out = v + head * v_strides[1] + column, out + head * value_size + column
    state += slot * state_strides[0] + d[:, None] * state_strides[2] + column[None, :]
    in_state, out_stride = has_d[:, None] & has_column[None, :], heads * value_size

    if cu_seqlens is None or runs & (end - start == 1):
        query, key = load_float(q + start * q_strides[0], has_d), load_float(k + start * k_strides[0], has_d)
        value = load_float(v + start * v_strides[0], has_column)
        decay = log_decay(a + start * a_stride + head, a_log + head, dt_bias + head, sound)
        gate = load_float(b + start * b_stride + head, sound)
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
) -> Launch:
    (tokens, heads, value_size), (_, key_heads, key_size) = v.shape, q.shape
    keys = max(bucket(key_size), 16)
    chunk, columns = _CHUNK if keys <= 128 else _CHUNK // 2, 16 if cu_seqlens else 32
    settings: dict[str, Any] = {
        **{"tokens": tokens, "sequences": slots.numel, "slot_count": state.shape[0]},
        **{"heads": heads, "gqa_group": heads // key_heads, "key_size": key_size, "value_size": value_size},
        **{"q_strides": q.strides[:2], "k_strides": k.strides[:2], "v_strides": v.strides[:2]},
        **{"a_stride": a.strides[0], "b_stride": b.strides[0], "state_strides": state.strides[:3]},
        **{"scale": key_size**-0.5, "CHUNK": chunk, "KEYS": keys, "VALUES": columns},
    }
    programs, batch = slots.numel * heads * triton.cdiv(value_size, columns), (slots, seq_lens, cu_seqlens)
    inputs = (q, k, v, a, b, a_log, dt_bias, state, *batch)
    if cu_seqlens is None:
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
        a, b, a_log, dt_bias, _, *batch = rest
        solve(out, *workspaces, q, k, a, b, a_log, dt_bias, *batch)
        scan(out, *workspaces, q, k, v, *rest)

    return run
