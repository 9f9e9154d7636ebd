"""How Hopper's persistent programs take their work from a `schedule`.

A claim is an item's index times the head tiles, plus one of those. One warp claims for its whole program.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from torch_ferrum.triton.attention.pipeline import Stages, acquire, await_full, release, stage_of
from torch_ferrum.triton.attention.rows import kv_head_of
from torch_ferrum.triton.attention.schedule import CLAIMED_COUNT, Item
from torch_ferrum.triton.attention.tiles import Source
from torch_ferrum.triton.common.hopper import barriers
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer
from torch_ferrum.triton.runtime.internals import sync_warps


class Queue(NamedTuple):
    schedule: Pointer
    claims: Stages


class Cache(NamedTuple):
    """A `Source` for any sequence and head."""

    k: Pointer
    v: Pointer
    k_strides: Extents
    v_strides: Extents
    table: Pointer | None
    table_stride: Count
    blocks: Count


@gluon.jit
def source_of(cache: Cache, item: Item, claim: Block, TILE: Const) -> Source:
    k, v, k_strides, v_strides, table, table_stride, blocks = cache
    head = kv_head_of(claim % TILE.head_tiles, TILE)
    return Source(k, v, k_strides, v_strides, head, item.sequence, table, table_stride, blocks)


@gluon.constexpr_function
def _everywhere(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def allocate_queue(schedule: Pointer, READERS: Const) -> Queue:
    claims = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Queue(schedule, Stages(claims, barriers(2, 1), barriers(2, READERS)))


@gluon.jit
def make_claim(queue: Queue, lap: Block, dealt: Block, requests: Block) -> Block:
    """`dealt` claims go to programs unasked. The last of all `requests` readies the schedule for another launch."""
    stage = acquire(queue.claims, lap)
    earlier = gl.atomic_add(queue.schedule + CLAIMED_COUNT, 1, sem="relaxed")
    gl.store(queue.schedule + CLAIMED_COUNT, 0, earlier == requests - 1)
    queue.claims.buffers.index(stage).store(gl.full((1,), dealt + earlier, gl.int32, _everywhere(gl.num_warps())))
    sync_warps()
    mbarrier.arrive(queue.claims.full.index(stage))
    return dealt + earlier


@gluon.jit
def read_claim(queue: Queue, lap: Block) -> Block:
    await_full(queue.claims, lap)
    claim = gl.max(queue.claims.buffers.index(stage_of(queue.claims, lap)[0]).load(_everywhere(gl.num_warps())), 0)
    release(queue.claims, lap)
    return claim
