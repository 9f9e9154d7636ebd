"""Asks L2 for the first keys and values of Hopper's kernel for decoding, as memory is idle until that has started.

It happens before the wait for the kernel before. In a step's first layer, the schedule may then hold anything.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.attention.claims import Cache, source_of
from torch_ferrum.triton.attention.gather import RUN
from torch_ferrum.triton.attention.schedule import ITEM_COUNT, load_item
from torch_ferrum.triton.attention.tiles import Source, locate
from torch_ferrum.triton.common.language import Block, Const, Count, Pointer, prefetch
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.kv_cache import cache_entry


@gluon.jit
def _prefetch_keys(source: Source, start: Block, end: Block, TILE: Const) -> None:
    """Each thread asks for a run, or for one key if a run's keys lie apart."""
    k, v, k_strides, v_strides, head, _, _, _, _ = source
    step = gl.where((k_strides[1] == TILE.d) & (v_strides[1] == TILE.dv), RUN, 1)
    position = start // step * step + threads(32 * gl.num_warps()) * step
    block, offset, exists = locate(source, position, position < end, TILE.page, True)
    keys = gl.minimum(end - position, step)
    prefetch(cache_entry(k, k_strides, block, offset, head, 0), exists, keys * TILE.d)
    prefetch(cache_entry(v, v_strides, block, offset, head, 0), exists, keys * TILE.dv)


@gluon.jit
def prefetch_claims(
    schedule: Pointer, cache: Cache, claims: Count, keys: Count, sequences: Count, capacity: Count, TILE: Const
) -> None:
    """All programs together ask for the first `keys` of the first `claims`, for which the schedule must have room."""
    for claim in range(gl.program_id(0), claims, gl.num_programs(0)):
        index = claim // TILE.head_tiles
        count, item = gl.load(schedule + ITEM_COUNT, volatile=True), load_item(schedule, index, True)
        has_row = (index < count) & (item.sequence >= 0) & (item.sequence < sequences)
        if has_row & (item.start >= 0) & (item.start < item.end) & (item.end <= capacity):
            end = gl.minimum(item.end, item.start + keys)
            _prefetch_keys(source_of(cache, item, claim, TILE), item.start, end, TILE)
