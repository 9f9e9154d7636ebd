"""The delta rule over a chunk of tokens, as matrix products.

Within a chunk, what each token writes depends on the writes before it through a triangular system. `solve_chunks`
inverts those of all chunks at once, as they do not involve the state. `scan_chunks` then takes each state through.
"""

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
    widened,
)
from torch_ferrum.triton.recurrent.batch import Counts, find_prompt, find_state, find_tile, list_prompts
from torch_ferrum.triton.recurrent.gates import inverse_length, log_decay

MATRICES, FACTORS = tl.constexpr(4), tl.constexpr(4)
"""For each token and head, the workspaces hold a row of two matrices in up to two parts each, and four numbers."""


@triton.jit
def in_parts(x: Block, PART: Const) -> tuple[Block, ...]:
    """Numbers that tensor cores take, whose sum keeps at least 16 bits of x. Keys that are alike need that many."""
    high = x.to(PART)
    if tl.float32 == PART or x.dtype == PART:
        return (high,)
    else:
        return high, (x.to(tl.float32) - widened(high)).to(PART)


@triton.jit
def _product(left: Extents, right: Extents, total: Block = None) -> Block:
    """Of two matrices in parts."""
    if len(left) > 1:
        total = tl.dot(left[1], right[0], total)
    if len(right) > 1:
        total = tl.dot(left[0], right[1], total)
    return tl.dot(left[0], right[0], total, input_precision="tf32x3")


@triton.jit
def _invert(lower: Block, PART: Const) -> Block:
    """The inverse of the identity plus a strictly lower triangle, by joining diagonal blocks of doubling size."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse, size = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)), 2
    while size < lower.shape[0]:
        link, blocks = tl.where((i ^ j >= size) & (i ^ j < 2 * size), -lower, 0.0), in_parts(inverse, PART)
        inverse = _product(in_parts(_product(blocks, in_parts(link, PART)), PART), blocks, inverse)
        size *= 2
    return inverse


@triton.jit
def _store_parts(rows: Pointer, matrix: Block, wanted: Block) -> None:
    parts = in_parts(matrix, rows.dtype.element_ty)
    for at in tl.static_range(len(parts)):
        tl.store(rows + at * matrix.shape[1], parts[at], wanted)


@triton.jit
def _load_parts(rows: Pointer, wanted: Block) -> tuple[Block, ...]:
    if rows.dtype.element_ty == tl.float32:
        return (tl.load(rows, wanted, 0.0),)
    else:
        return tl.load(rows, wanted, 0.0), tl.load(rows + rows.shape[0], wanted, 0.0)


@triton.jit
def solve_chunks(
    out: Pointer,
    prompts: Pointer,
    matrices: Pointer,
    factors: Pointer,
    q: Pointer,
    k: Pointer,
    a: Pointer,
    b: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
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
    a_stride: Extent,
    b_stride: Extent,
    scale: Real,
    CHUNK: Const,
    KEYS: Const,
    PDL: Const,
) -> None:
    """Also lists the prompts, and gives padding its zeros and bad sequences their NaN."""
    await_earlier_kernels(PDL)  # started early, the next kernel's few programs would crowd onto the first idle SMs
    PART: Const = matrices.dtype.element_ty
    head, counts = tl.program_id(0) % heads, Counts(tokens, sequences, slot_count)
    sequence, first, start, end, sound = find_tile(cu_seqlens, tl.program_id(0) // heads, counts, CHUNK)
    _, runs, _, filler = find_state(slots, seq_lens, sequence, end - start, sound, counts)
    if tl.program_id(0) == 0:
        list_prompts(prompts, cu_seqlens, sequences, sound)
    i, j, d = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, KEYS)[None, :]
    token = first + tl.arange(0, CHUNK)
    live, row = token < end, token * heads + head
    if not runs:
        for column in range(0, value_size, CHUNK):
            tl.store(out + row[:, None] * value_size + column + j, filler, live[:, None] & (column + j < value_size))
    elif (end - start > 1) & (first < end):
        inside = live[:, None] & (d < key_size)
        queries = tl.load(q + token[:, None] * q_strides[0] + head // gqa_group * q_strides[1] + d, inside, 0.0)
        keys = tl.load(k + token[:, None] * k_strides[0] + head // gqa_group * k_strides[1] + d, inside, 0.0)
        q_scale, k_scale = inverse_length(queries) * scale, inverse_length(keys)
        beta = activate(load_float(b + token * b_stride + head, live), "sigmoid")
        # After a token that forgets much, float32 would lose the small steps that follow.
        steps = log_decay(a + token * a_stride + head, a_log + head, dt_bias + head, live).to(tl.float64)
        elapsed = tl.cumsum(steps)
        reach = tl.where(i >= j, tl.exp((elapsed[:, None] - elapsed[None, :]).to(tl.float32)) * k_scale[None, :], 0.0)

        columns, rows = in_parts(keys.trans(), PART), matrices + row[:, None] * (MATRICES * CHUNK) + j
        overlap = _product(in_parts(keys, PART), columns) * reach * (beta * k_scale)[:, None]
        scores = _product(in_parts(queries, PART), columns) * reach * q_scale[:, None]
        _store_parts(rows + 2 * CHUNK, tl.where(i >= j, scores, 0.0), live[:, None])
        _store_parts(rows, _invert(tl.where(i > j, overlap, 0.0), PART) * beta[None, :], live[:, None])
        left, own = tl.exp(elapsed.to(tl.float32)), factors + head.to(tl.int64) * FACTORS * tokens + token
        tl.store(own, left * k_scale, live)
        tl.store(own + tokens, left * q_scale, live)
        tl.store(own + 2 * tokens, tl.exp((tl.sum(steps) - elapsed).to(tl.float32)) * k_scale, live)
        tl.store(own + 3 * tokens, left, live)


@triton.jit
def _load_blocks(start: Pointer, step: Extent, d: Block, size: Extent, wanted: Block, KEYS: Const) -> tuple[Block, ...]:
    """A matrix in blocks along its keys' elements. `d` numbers those of the first."""
    blocks = ()
    for first in tl.static_range(0, KEYS, d.numel):
        blocks += (tl.load(start + first * step, wanted & (first + d < size), 0.0),)
    return blocks


@triton.jit
def _run_chunk(
    memory: Extents, inputs: Extents, rows: Pointer, factors: Pointer, count: Block, tokens: Count
) -> tuple[Extents, Block]:
    """The next state and the outputs.

    The state is transposed and in square blocks. Triton then gives each warp whole rows of every product, so that a
    result stays in registers as the next one's left operand.
    """
    queries, keys, values = inputs
    PART: Const = rows.dtype.element_ty
    CHUNK: Const = values.shape[0]
    token = tl.arange(0, CHUNK)[None, :]
    rows += tl.arange(0, CHUNK)[:, None]
    live = token < count
    recalled = tl.zeros((values.shape[1], CHUNK), tl.float32)
    read = tl.zeros_like(recalled)
    for at in tl.static_range(len(memory)):
        held = in_parts(memory[at], PART)
        recalled = _product(held, in_parts(keys[at].trans(), PART), recalled)
        read = _product(held, in_parts(queries[at].trans(), PART), read)

    missing = values.trans().to(tl.float32) - recalled * tl.load(factors + token, live, 0.0)
    written = _product(in_parts(missing, PART), _load_parts(rows, live))
    read *= tl.load(factors + tokens + token, live, 0.0)
    read = _product(in_parts(written, PART), _load_parts(rows + 2 * CHUNK, live), read)
    lasting = in_parts(written * tl.load(factors + 2 * tokens + token, live, 0.0), PART)
    decay, after = tl.load(factors + 3 * tokens + count - 1), ()
    for at in tl.static_range(len(memory)):
        after += (_product(lasting, in_parts(keys[at], PART), memory[at] * decay),)
    return after, read.trans()


@triton.jit
def scan_chunks(
    out: Pointer,
    prompts: Pointer,
    matrices: Pointer,
    factors: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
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
    state_strides: Extents,
    CHUNK: Const,
    KEYS: Const,
    VALUES: Const,
    BLOCK: Const,
    STAGES: Const,
    PDL: Const,
) -> None:
    """A program holds some columns of one head's state, for its share of the prompts."""
    await_earlier_kernels(PDL)
    let_next_kernel_start(PDL)  # only now, so that the next need not wait at all
    across, counts = tl.cast(tl.cdiv(value_size, VALUES), tl.int32), Counts(tokens, sequences, slot_count)
    head = tl.program_id(0) // across
    token, d = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    column = tl.program_id(0) % across * VALUES + tl.arange(0, VALUES)
    q += head // gqa_group * q_strides[1] + token * q_strides[0] + d
    k += head // gqa_group * k_strides[1] + token * k_strides[0] + d
    v += head * v_strides[1] + token * v_strides[0] + column[None, :]
    out += (token * heads + head) * value_size + column[None, :]
    state += head * state_strides[1] + d * state_strides[2] + column[:, None]
    factors += head.to(tl.int64) * FACTORS * tokens
    for index in range(tl.program_id(1), tl.load(prompts), tl.num_programs(1)):
        start, end, slot, runs, has_past = find_prompt(prompts, index, slots, seq_lens, cu_seqlens, counts)
        if runs:
            own, in_state = state + slot * state_strides[0], (column < value_size)[:, None]
            memory = _load_blocks(own, state_strides[2], d, key_size, in_state & has_past, KEYS)
            for first in tl.range(start, end, CHUNK, num_stages=STAGES):
                count = tl.minimum(end - first, CHUNK).to(tl.int32)
                in_values = (token < count) & (column < value_size)[None, :]
                queries = _load_blocks(q + first * q_strides[0], 1, d, key_size, token < count, KEYS)
                keys = _load_blocks(k + first * k_strides[0], 1, d, key_size, token < count, KEYS)
                values = tl.load(v + first * v_strides[0], in_values, 0.0)
                rows = matrices + ((first + tl.arange(0, CHUNK)[None, :]) * heads + head) * (MATRICES * CHUNK)
                memory, results = _run_chunk(memory, (queries, keys, values), rows, factors + first, count, tokens)
                tl.store(out + first * heads * value_size, results, in_values)
            for at in tl.static_range(len(memory)):
                tl.store(own + at * BLOCK * state_strides[2], memory[at], in_state & (at * BLOCK + d < key_size))
