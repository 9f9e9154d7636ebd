"""Dense attention for 16-bit floats on Hopper, in Gluon, after FlashAttention-3 (Shah et al., 2024).

One warp copies keys and values into a ring. Two teams of four warps own 64 queries each. A block's softmax runs
during the product with the values of the block before. Programs are persistent.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.attention.choices import Tile, Work
from torch_ferrum.triton.attention.online_softmax import fold, hide, normalized
from torch_ferrum.triton.common.hopper import barriers, sync_warps, tma_load, tma_store
from torch_ferrum.triton.common.language import INF, Block, Const, Count, Extents, Pointer, Real, begin
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor

TEAMS, ROWS = gl.constexpr(2), gl.constexpr(64)


def plan(work: Work, tile: Tile, tensors: tuple[Spec, ...], causal: bool) -> Launch:
    """`tensors` are the output, q, k and v."""
    batch, heads, queries, size = tensors[1].shape
    works = batch * heads * triton.cdiv(queries, tile.rows)
    blocks = zip(tensors, (ROWS.value, ROWS.value, tile.keys, tile.keys), strict=True)
    return Kernel(
        _flash_attention,
        min(works, hardware(work.out.device).sm_count),
        *(TmaDescriptor(spec, [1, 1, rows, max(bucket(size), 64)]) for spec, rows in blocks),
        works=works,
        CAUSAL=causal,
        STAGES=tile.stages,
        **work.arguments(tile),
    )


@gluon.jit
def _work(job: Extents, lap: Block) -> Block:
    """Work is sorted by length, so dealing it back and forth evens out the programs' loads."""
    return lap * gl.num_programs(0) + gl.where(
        lap % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0)
    )


@gluon.jit
def _laps(job: Extents) -> Block:
    whole = job[4] // gl.num_programs(0)
    return whole + (_work(job, whole) < job[4])


@gluon.jit
def _locate(job: Extents, lap: Block, CAUSAL: Const) -> tuple[Block, ...]:
    """The sequence, head and first query of a lap's work, and the start and end of its keys: at least one block."""
    _, q, k, _, _, window = job
    batch, heads, queries, _ = q.shape
    work, keys = _work(job, lap), k.shape[2]
    first = (gl.cdiv(queries, TEAMS * ROWS) - 1 - work // (batch * heads)) * TEAMS * ROWS
    start, end = gl.to_tensor(0), keys
    if CAUSAL:
        start = gl.maximum(keys - queries + first + 1, window) - window
        end = gl.minimum(gl.maximum(keys - queries + first + TEAMS * ROWS, 1), keys)
    return work // heads % batch, work % heads, first, start, end


@gluon.jit
def _stage(ring: Extents, count: Block) -> tuple[Block, Block]:
    """Where a ring's `count`-th block goes, and the phase of that stage's barriers. Unsigned division is cheaper."""
    lap = (count.to(gl.uint32) // ring[0].shape[0]).to(gl.int32)
    return count - lap * ring[0].shape[0], lap & 1


@gluon.jit
def _put(ring: Extents, count: Block, source: Pointer, corner: Extents) -> None:
    """Copies a ring's `count`-th block, once the stage's readers are done."""
    buffers, full, empty = ring
    stage, phase = _stage(ring, count)
    mbarrier.wait(empty.index(stage), phase ^ 1)
    mbarrier.expect(full.index(stage), source.block_type.nbytes)
    tma_load(source, corner, full.index(stage), buffers.index(stage))


@gluon.jit
def _await(ring: Extents, count: Block, wanted: Block) -> None:
    stage, phase = _stage(ring, count)
    mbarrier.wait(ring[1].index(stage), phase, pred=wanted)


@gluon.jit
def _block(ring: Extents, count: Block) -> Pointer:
    return ring[0].index(_stage(ring, count)[0]).reshape([ring[0].shape[3], ring[0].shape[4]])


@gluon.jit
def _take(ring: Extents, count: Block) -> Pointer:
    _await(ring, count, True)
    return _block(ring, count)


@gluon.jit
def _release(ring: Extents, count: Block) -> None:
    sync_warps()
    mbarrier.arrive(ring[2].index(_stage(ring, count)[0]))


@gluon.jit
def _copy(job: Extents, rings: Extents, CAUSAL: Const) -> None:
    q, k, v = job[1:4]
    count = gl.to_tensor(0)
    for lap in range(_laps(job)):
        sequence, head, first, start, end = _locate(job, lap, CAUSAL)
        kv_head = head // (q.shape[1] // k.shape[1])
        # Keys run one block ahead of values, as they are used.
        _put(rings[1], count, k, [sequence, kv_head, start, 0])
        for team in gl.static_range(TEAMS):
            _put(rings[0], lap * TEAMS + team, q, [sequence, head, first + team * ROWS, 0])
        for position in range(start, end, k.block_shape[2]):
            if position + k.block_shape[2] < end:
                _put(rings[1], count + 1, k, [sequence, kv_head, position + k.block_shape[2], 0])
            _put(rings[2], count, v, [sequence, kv_head, position, 0])
            count += 1


@gluon.jit
def _visible(scores: Block, position: Block, oldest: Block, keys: Count, window: Count, CAUSAL: Const) -> Block:
    """`oldest` is the position of the first row's query."""
    layout: Const = scores.type.layout
    newest, at_edge = None, position + scores.shape[1] > keys
    if CAUSAL:
        newest = oldest + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        at_edge = (position + scores.shape[1] > oldest + 1) | (oldest + ROWS - position > window)
    if at_edge:
        scores = hide(scores, position + gl.arange(0, scores.shape[1], gl.SliceLayout(0, layout)), keys, newest, window)
    return scores


@gluon.jit
def _attend(
    job: Extents,
    rings: Extents,
    leaving: Pointer,
    scale: Real,
    CAUSAL: Const,
    TEAM: Const,
) -> None:
    out, q, k, _, _, window = job
    BLOCK_N: Const = k.block_shape[2]
    BLOCK_D: Const = k.block_shape[3]
    SCORES: Const = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    VALUES: Const = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_D, 16])
    WEIGHTS: Const = gl.DotOperandLayout(0, VALUES, 2)
    unset = gl.zeros((ROWS, BLOCK_N), gl.float32, SCORES)
    count = gl.to_tensor(0)
    for lap in range(_laps(job)):
        sequence, head, first, start, end = _locate(job, lap, CAUSAL)
        first += TEAM * ROWS
        oldest = k.shape[2] - q.shape[2] + first
        queries = _take(rings[0], lap * TEAMS + TEAM)
        scores = hopper.warpgroup_mma(
            queries, _take(rings[1], count).permute((1, 0)), unset, use_acc=False, is_async=True
        )
        scores = hopper.warpgroup_mma_wait(0, deps=(scores,))
        _release(rings[1], count)
        peak = gl.full((ROWS,), -INF, gl.float32, gl.SliceLayout(1, SCORES))
        scores = _visible(scores, start, oldest, k.shape[2], window, CAUSAL)
        scores, decay, peak, total = fold(scores, peak, gl.zeros_like(peak), scale)
        weights = gl.convert_layout(scores.to(q.dtype), WEIGHTS)
        values = gl.zeros((ROWS, BLOCK_D), gl.float32, VALUES)
        _await(rings[1], count + 1, start + BLOCK_N < end)

        for position in range(start + BLOCK_N, end, BLOCK_N):
            keys = _block(rings[1], count + 1).permute((1, 0))
            scoring = hopper.warpgroup_mma(queries, keys, unset, use_acc=False, is_async=True)
            values *= gl.convert_layout(decay, gl.SliceLayout(1, VALUES))[:, None]
            summing = hopper.warpgroup_mma(weights, _take(rings[2], count), values, is_async=True)
            scores = hopper.warpgroup_mma_wait(1, deps=(scoring,))
            _release(rings[1], count + 1)
            scores = _visible(scores, position, oldest, k.shape[2], window, CAUSAL)
            scores, decay, peak, total = fold(scores, peak, total, scale)
            # This wait is a branch. Without one here, ptxas puts the softmax behind the wait for the product.
            _await(rings[1], count + 2, position + BLOCK_N < end)
            values, weights = hopper.warpgroup_mma_wait(0, deps=(summing, weights))
            _release(rings[2], count)
            weights = gl.convert_layout(scores.to(q.dtype), WEIGHTS)
            count += 1

        _release(rings[0], lap * TEAMS + TEAM)
        values *= gl.convert_layout(decay, gl.SliceLayout(1, VALUES))[:, None]
        summing = hopper.warpgroup_mma(weights, _take(rings[2], count), values, is_async=True)
        values, weights = hopper.warpgroup_mma_wait(0, deps=(summing, weights))
        _release(rings[2], count)
        count += 1
        result = normalized(values, gl.convert_layout(total, gl.SliceLayout(1, VALUES)))
        tma_store(out, [sequence, head, first, 0], result, leaving.index(TEAM), 0)
    tma.store_wait(0)


@gluon.jit
def _ring(source: Pointer, STAGES: Const, READERS: Const) -> tuple[Pointer, Pointer, Pointer]:
    shape: Const = [STAGES, 1, 1, source.block_shape[2], source.block_shape[3]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout), barriers(STAGES, 1), barriers(STAGES, READERS)


@gluon.jit
def _flash_attention(
    out: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    works: Count,
    window: Count,
    scale: Real,
    CAUSAL: Const,
    STAGES: Const,
    PDL: Const,
) -> None:
    job = (out, q, k, v, works, window)
    rings = _ring(q, TEAMS, 1), _ring(k, STAGES, TEAMS), _ring(v, STAGES, TEAMS)
    leaving = gl.allocate_shared_memory(out.dtype, [TEAMS, 1, 1, ROWS, out.block_shape[3]], out.layout)
    hopper.fence_async_shared()
    begin(PDL)
    gl.warp_specialize(
        [
            (_attend, (job, rings, leaving, scale, CAUSAL, 0)),
            (_attend, (job, rings, leaving, scale, CAUSAL, 1)),
            (_copy, (job, rings, CAUSAL)),
        ],
        [4, 1],
        [232, 40],
    )
