"""What the kernels for decoding do with a token: rotate its heads, attend, and cache its key and value."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.triton.attention.rows import Output, Rows, load_queries, store_partial, store_result, store_values
from torch_ferrum.triton.attention.schedule import Item
from torch_ferrum.triton.attention.softmax import Scoring, empty_state, modified, poisoned_unless, with_key
from torch_ferrum.triton.attention.tiles import Source, locate
from torch_ferrum.triton.common.language import INF, Block, Const, Count, Extent, Extents, Pointer, Real
from torch_ferrum.triton.kv_cache import as_cached, cache_entry, store_heads
from torch_ferrum.triton.rope import grown, load_pairs, load_turn, normed_values, rotated


class Rope(NamedTuple):
    """What `decode_attention` does to a new token's heads. Without `cos_sin`, the queries are taken as they are."""

    cos_sin: Pointer
    positions: Count
    q_norm: Pointer
    k_norm: Pointer
    eps: Real
    q_growth: Real
    q_growth_step: Count


@dataclass(frozen=True)
class RopeShape:
    """The part of `Rope` that a kernel is compiled for. See `RopeOptions`."""

    rotary_dim: int
    interleaved: bool
    kv_parts: int
    """0 if the token brings no key and value."""
    v_norm: bool


class Share(NamedTuple):
    """One split of a token's keys."""

    token: Block
    length: Block
    """Of its sequence, up to and with the token."""
    start: Block
    end: Block
    seeds: Block
    """Whether the token's own key falls to this split."""
    sound: Block
    splits: Block
    slot: Block


@triton.jit
def share_of(item: Item, SEEDS: Const) -> Share:
    """With SEEDS, the token's own key is not read from the cache."""
    length = item.position + 1
    end, seeds = tl.minimum(item.end, length - SEEDS), (item.end == length) & (item.start < length)
    return Share(item.token, length, item.start, end, seeds, item.sound, item.splits, item.slot)


@triton.jit
def newest_of(source: Source, length: Block, rope: Rope, d: Block, ROPE: Const, TILE: Const) -> Extents:
    """The turn of a sequence's last token, and where `locate` finds it."""
    position = tl.maximum(length - 1, 0)
    turn = load_turn(rope.cos_sin, position, rope.positions, d, ROPE.rotary_dim, ROPE.interleaved)
    return turn, locate(source, position, length > 0, TILE.page)


@triton.jit
def _append(source: Source, page: Block, offset: Block, k: Block, v: Block, wanted: Block, d: Block, D: Const) -> None:
    k_cache, v_cache, k_strides, v_strides, head, _, _, _, _ = source
    store_heads(cache_entry(k_cache, k_strides, page, offset, head, 0), k_strides[3], k, wanted, d, D)
    store_heads(cache_entry(v_cache, v_strides, page, offset, head, 0), v_strides[3], v, wanted, d, D)


@triton.jit
def load_token(
    q: Pointer, stride: Extent, rope: Rope, rows: Rows, kv_head: Block, d: Block, ROPE: Const, TILE: Const
) -> Extents:
    """From the token's heads at `q`: its queries and, if it brings them, its key and value."""
    D: Const = TILE.d
    if rope.cos_sin is None:
        heads: Extents = (load_queries(q + rows.head * stride, rows.live, d, TILE),)
    else:
        queries = q + rows.head[:, None] * stride
        heads = (load_pairs(queries, rows.live[:, None], d, rope.q_norm, D, ROPE.rotary_dim, ROPE.interleaved),)
    if ROPE.kv_parts > 0:
        own = q + (TILE.heads + kv_head) * stride
        key = load_pairs(own, d < D, d, rope.k_norm, D, ROPE.rotary_dim, ROPE.interleaved)
        heads += (key, tl.load(own + (ROPE.kv_parts - 1) * TILE.kv_heads * stride + d, d < D, 0.0))
    return heads


@triton.jit
def attend_token(
    output: Output,
    partial: Pointer,
    heads: Extents,
    newest: Extents,
    rope: Rope,
    source: Source,
    share: Share,
    loaded: Extents,
    rows: Rows,
    d: Block,
    dv: Block,
    scoring: Scoring,
    ATTEND: Const,
    EVENLY: Const,
    ROPE: Const,
    TILE: Const,
) -> None:
    """Takes what `load_token` and `newest_of` give. A new key and value seed one split's softmax, and then are cached.

    In an invariant tile they are cached first, and take their place in its last block of keys. Without ATTEND, `out`
    then gets the rotated queries, for another kernel to attend with. If split EVENLY, every result is partial or none.
    """
    APPENDS: Const = ROPE.kv_parts > 0
    SEEDS: Const = APPENDS and not TILE.invariant
    D: Const = TILE.d
    token, length, start, end, seeds, sound, splits, slot = share
    state, block = empty_state(rows.step, dv), heads[0]
    if rope.cos_sin is not None:
        turn, place_of_newest = newest
        _, _, is_in_table = turn
        page, offset, exists = place_of_newest
        turned = rotated(heads[0], turn, d, rope.eps, D, ROPE.rotary_dim, ROPE.interleaved, TILE.invariant)
        turned = grown(turned, tl.maximum(length - 1, 0), rope.q_growth, rope.q_growth_step)
        block = ((turned * TILE.sign).to(output.out.dtype.element_ty),)
        sound &= (length == 0) | (exists & is_in_table)
    if APPENDS:
        _, k, v = heads
        k = rotated(k, turn, d, rope.eps, D, ROPE.rotary_dim, ROPE.interleaved, TILE.invariant).to(v.dtype)
        v = normed_values(v, rope.eps, D, ROPE.v_norm, TILE.invariant)
    if SEEDS:
        score, factor = modified(tl.sum(block[0].to(tl.float32) * as_cached(k, source.k).to(tl.float32), 1), scoring)
        value = tl.where(seeds, as_cached(v, source.v).to(tl.float32), 0.0)
        state = with_key(state, tl.where(seeds, score, -INF), factor, value)
    elif APPENDS:
        _append(source, page, offset, k, v, seeds & sound, d, D)
        tl.debug_barrier()
    if ATTEND is None:
        store_values(output.out, block[0], token, rows, d, TILE.heads, D)
    else:
        state = ATTEND(block, poisoned_unless(sound, state), source, start, end, loaded, scoring, TILE)
        if partial is not None and (EVENLY or splits > 1):
            store_partial(partial, state, slot, splits, rows, dv, TILE)
        else:
            store_result(output, state, token, rows, dv, TILE.heads, TILE.dv)
    if SEEDS:
        _append(source, page, offset, k, v, seeds & sound, d, D)
