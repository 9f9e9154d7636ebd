"""`scan_chunks` on Hopper, in Gluon, for bfloat16 and keys of 128. A warpgroup holds 64 columns of one head's state.

A sequence's chunks form one chain, so what counts is the time of a single step. `wgmma` reads the keys and matrices
straight from shared memory, and each product runs while the operands of the next are prepared.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from torch_ferrum.triton.common.hopper import accumulator
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.recurrent.batch import Counts, find_prompt
from torch_ferrum.triton.recurrent.chunks import FACTORS, MATRICES, in_parts
from torch_ferrum.triton.runtime.internals import cp_async, sync_warps

CHUNK, KEYS, VALUES = gl.constexpr(32), gl.constexpr(128), gl.constexpr(64)
_STAGES = gl.constexpr(3)


class _Inputs(NamedTuple):
    """For each: its buffers, one head's row of the first token, and the stride between tokens."""

    q: Extents
    k: Extents
    v: Extents
    matrices: Extents


@gluon.constexpr_function
def _row_layout(width: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def _buffers(COUNT: Const, WIDTH: Const) -> Pointer:
    LAYOUT: Const = gl.NVMMASharedLayout(min(2 * WIDTH, 128), 16, 2)
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT * _STAGES, CHUNK, WIDTH], LAYOUT)


@gluon.jit
def _rows(start: Pointer, stride: Extent, first: Block, end: Block, WIDTH: Const) -> tuple[Pointer, Block]:
    """A chunk's pointers, and which of its tokens exist."""
    token = gl.arange(0, CHUNK, gl.SliceLayout(1, _row_layout(WIDTH)))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, _row_layout(WIDTH)))[None, :]
    return start + first * stride + (token * stride + column), token < gl.minimum(end - first, CHUNK).to(gl.int32)


@gluon.jit
def _fetch(inputs: _Inputs, stage: Block, first: Block, end: Block) -> None:
    """Tokens past the end become zeros."""
    for at in gl.static_range(len(inputs)):
        buffers, start, stride = inputs[at]
        pointers, live = _rows(start, stride, first, end, buffers.shape[2])
        for part in gl.static_range(buffers.shape[0] // _STAGES):
            cp_async(buffers.index(part * _STAGES + stage), pointers + part * buffers.shape[2], live)
    async_copy.commit_group()


@gluon.jit
def _load_factors(factors: Pointer, first: Block, end: Block, tokens: Count) -> tuple[Block, ...]:
    """Three for each token, and the decay over the whole chunk."""
    token, count = gl.arange(0, CHUNK, gl.SliceLayout(0, accumulator(CHUNK))), gl.minimum(end - first, CHUNK)
    loaded = ()
    for at in gl.static_range(FACTORS - 1):
        loaded += (gl.load(factors + first + at * tokens + token, token < count.to(gl.int32), 0.0),)
    return loaded + (gl.load(factors + first + (FACTORS - 1) * tokens + count - 1, count > 0, 0.0),)


@gluon.jit
def _operand(x: Block, COLUMNS: Const) -> tuple[Block, Block]:
    """The parts of a result, as the left operand of a product with that many columns."""
    LAYOUT: Const = gl.DotOperandLayout(0, accumulator(COLUMNS), 2)
    high, low = in_parts(x, gl.bfloat16)
    return gl.convert_layout(high, LAYOUT, assert_trivial=True), gl.convert_layout(low, LAYOUT, assert_trivial=True)


@gluon.jit
def _start_product(left: Extents, right: Pointer, total: Block, ADDS: Const = True) -> Block:
    total = warpgroup_mma(left[1], right, total, use_acc=ADDS, is_async=True)
    return warpgroup_mma(left[0], right, total, is_async=True)


@gluon.jit
def _start_with_matrix(left: Extents, matrices: Pointer, at: Block, total: Block, ADDS: Const) -> Block:
    total = warpgroup_mma(left[0], matrices.index(at + _STAGES).permute((1, 0)), total, use_acc=ADDS, is_async=True)
    return _start_product(left, matrices.index(at).permute((1, 0)), total)


@gluon.jit
def scan_chunks_hopper(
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
    value_size: Extent,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    state_strides: Extents,
    STATE_ROW: Const,
    PDL: Const,
) -> None:
    """`STATE_ROW` is the third stride of the state. Were it no constant, each element would need its own address."""
    await_earlier_kernels(PDL)
    let_next_kernel_start(PDL)
    across, counts = (value_size // VALUES).to(gl.int32), Counts(tokens, sequences, slot_count)
    head, left = gl.program_id(0) // across, gl.program_id(0) % across * VALUES
    ROW: Const = MATRICES * CHUNK
    inputs = _Inputs(
        (_buffers(1, KEYS), q + head // gqa_group * q_strides[1], q_strides[0]),
        (_buffers(1, KEYS), k + head // gqa_group * k_strides[1], k_strides[0]),
        (_buffers(1, VALUES), v + head * v_strides[1] + left, v_strides[0]),
        (_buffers(MATRICES, CHUNK), matrices + head * ROW, heads * ROW),
    )
    out, factors = out + head * value_size + left, factors + head.to(gl.int64) * FACTORS * tokens
    column = left + gl.arange(0, VALUES, gl.SliceLayout(1, accumulator(KEYS)))[:, None]
    d = gl.arange(0, KEYS, gl.SliceLayout(0, accumulator(KEYS)))[None, :]
    for index in range(gl.program_id(1), gl.load(prompts), gl.num_programs(1)):
        start, end, slot, runs, has_past = find_prompt(prompts, index, slots, seq_lens, cu_seqlens, counts)
        if runs:
            for ahead in gl.static_range(_STAGES - 1):
                _fetch(inputs, ahead, start + ahead * CHUNK, end)
            own = state + slot * state_strides[0] + head * state_strides[1] + column + d.to(gl.int64) * STATE_ROW
            memory = gl.load(own, has_past, 0.0)
            memory = _scan(memory, inputs, factors, out, heads * value_size, start, end, tokens)
            gl.store(own, memory)
            async_copy.wait_group(0)
            sync_warps()


@gluon.jit
def _scan(
    memory: Block,
    inputs: _Inputs,
    factors: Pointer,
    out: Pointer,
    out_stride: Extent,
    start: Block,
    end: Block,
    tokens: Count,
) -> Block:
    """The steps of `chunks._run_chunk`. A wait names the operands in registers, which must stay until then."""
    stage, upcoming = 0, _load_factors(factors, start, end, tokens)
    for first in range(start, end, CHUNK):
        key_factor, query_factor, lasting_factor, decay = upcoming
        keys, matrices, held = inputs.k[0].index(stage), inputs.matrices[0], _operand(memory, CHUNK)
        async_copy.wait_group(_STAGES - 2)
        fence_async_shared()
        sync_warps()
        nothing = gl.zeros((VALUES, CHUNK), gl.float32, accumulator(CHUNK))
        recalled = _start_product(held, keys.permute((1, 0)), nothing, False)
        read = _start_product(held, inputs.q[0].index(stage).permute((1, 0)), nothing, False)
        _fetch(inputs, (stage + _STAGES - 1) % _STAGES, first + (_STAGES - 1) * CHUNK, end)
        values = inputs.v[0].index(stage).permute((1, 0)).load(accumulator(CHUNK))
        memory *= decay

        recalled, read, _, _ = warpgroup_mma_wait(0, (recalled, read, held[0], held[1]))
        missing = _operand(values.to(gl.float32) - recalled * key_factor[None, :], CHUNK)
        written = _start_with_matrix(missing, matrices, stage, nothing, False)
        read *= query_factor[None, :]

        written, _, _ = warpgroup_mma_wait(0, (written, missing[0], missing[1]))
        parts = _operand(written, CHUNK)
        read = _start_with_matrix(parts, matrices, stage + 2 * _STAGES, read, True)
        lasting = _operand(written * lasting_factor[None, :], KEYS)
        upcoming = _load_factors(factors, first + CHUNK, end, tokens)

        read, _, _ = warpgroup_mma_wait(0, (read, parts[0], parts[1]))
        updated = _start_product(lasting, keys, memory)
        pointers, live = _rows(out, out_stride, first, end, VALUES)
        gl.store(pointers, gl.convert_layout(read.to(gl.bfloat16).permute(1, 0), _row_layout(VALUES)), live)
        memory, _, _ = warpgroup_mma_wait(0, (updated, lasting[0], lasting[1]))
        stage = (stage + 1) % _STAGES
    return memory
