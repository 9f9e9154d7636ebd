"""Divides a ragged batch into work items, on the device, so that a captured launch serves any batch.

An item is a tile of one sequence's queries with a range of its keys. Sequences that would hold the others up get
split-KV, and items are listed from the longest to the shortest, the order in which the SMs should take them. The
schedule's kernel has a program for each tile, which works out its own place in the list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.triton.attention.softmax import Band, visible_keys
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.common.sequences import find_sequence, first_tile

# The schedule is an array of int32: these counts, the arrivals, a row of NaN, the items, and the tokens to merge.
ITEM_COUNT, CLAIMED_COUNT, MERGE_COUNT, WORKER_COUNT = (tl.constexpr(at) for at in range(4))
ARRIVALS = tl.constexpr(32)
"""For a kernel that merges its own splits, counts of those that have ended. See `arrivals_of`."""
NAN_ROW = tl.constexpr(ARRIVALS.value + 1024)
"""What a kernel may read in place of a block that does not exist. It is NaN in each dtype."""
ITEMS, ITEM_WORDS, MERGE_WORDS = tl.constexpr(NAN_ROW.value + 512), tl.constexpr(16), tl.constexpr(4)

MAX_SPLITS = tl.constexpr(128)
MAX_WAVES = tl.constexpr(4)
"""Split items number at most this many times the workers."""
SPLIT_UNIT = tl.constexpr(128)
"""Keys. Splits are multiples of it, and costs are counted in it."""
ALL, DECODES, PREFILLS = (tl.constexpr(kind) for kind in ("all", "decodes", "prefills"))
"""The sequences that a schedule lists. Decodes have one query, and prefills are the rest, with the padding."""
_HEAD_START = tl.constexpr(3.0)
"""Prefills get this many times their share of the SMs. Busy memory slows them, and only decodes can fill idle SMs."""
_ITEM_COST, _PARTIAL_COST, _MERGE_COST = tl.constexpr(1.0), tl.constexpr(0.75), tl.constexpr(1.5)


class Item(NamedTuple):
    sequence: Block
    """Its row of the block table or, for packed keys, the index of its first key."""
    token: Block
    tokens: Block
    position: Block
    """Of the first token, among the sequence's keys."""
    start: Block
    end: Block
    splits: Block
    slot: Block
    """Of the first token's partial result, if there are several splits."""
    sound: Block
    split: Block


class Merge(NamedTuple):
    token: Block
    splits: Block
    slot: Block


def words(most_items: int, most_merges: int) -> int:
    return ITEMS.value + most_items * ITEM_WORDS.value + most_merges * MERGE_WORDS.value


@triton.jit
def load_item(schedule: Pointer, index: Block, EARLY: Const = False) -> Item:
    """EARLY reads past L1, before the wait for the schedule. The item may then hold anything."""
    at = schedule + ITEMS + index.to(tl.int64) * ITEM_WORDS
    fields: Extents = ()
    for field in tl.static_range(10):
        fields += (tl.load(at + field, volatile=EARLY),)
    sequence, token, tokens, position, start, end, splits, slot, sound, split = fields
    return Item(sequence, token, tokens, position, start, end, splits, slot, sound != 0, split)


@triton.jit
def arrivals_of(schedule: Pointer, item: Item, head_tile: Block, HEAD_TILES: Const) -> Pointer:
    """For an item of one token. Such a token has two slots or more, so MAX_WAVES / 2 counts a program are enough."""
    return schedule + ARRIVALS + (item.slot - item.split) // 2 * HEAD_TILES + head_tile


@triton.jit
def load_merge(schedule: Pointer, most_items: Count, index: Block) -> Merge:
    """Reads past L1, so it may come before the wait for the kernel that follows the schedule's."""
    at = _merges(schedule, most_items) + index * MERGE_WORDS
    return Merge(tl.load(at, volatile=True), tl.load(at + 1, volatile=True), tl.load(at + 2, volatile=True))


@triton.jit
def _merges(schedule: Pointer, most_items: Count) -> Pointer:
    return schedule + ITEMS + tl.cast(most_items, tl.int64) * ITEM_WORDS


@triton.jit
def _store_records(starts: Pointer, record: Extents, wanted: Block) -> None:
    for field in tl.static_range(len(record)):
        tl.store(starts + field, record[field], wanted)


class _Bounds(NamedTuple):
    """Of sequences' queries and keys, as the caller gave them. The padding is one more sequence, with no keys."""

    token: Block
    token_end: Block
    key: Block
    key_end: Block


class _Sequences(NamedTuple):
    token: Block
    tokens: Block
    key: Block
    length: Block
    possible: Block


class _Place(NamedTuple):
    """A tile's first index among the items, its sequence's among the merges and slots, and the lists' lengths."""

    splits: Block
    item: Block
    merge: Block
    slot: Block
    item_count: Block
    merge_count: Block
    worker_count: Block
    """How many should take the items."""


@triton.jit
def _read(
    cu_seqlens_q: Pointer, seq_lens: Pointer, cu_seqlens_k: Pointer, s: Block, sequences: Count, tokens: Count
) -> _Bounds:
    """Reads past L1. Without `cu_seqlens_q`, each sequence has one query."""
    is_real = s < sequences
    if cu_seqlens_q is None:
        token, token_end = tl.minimum(s, tokens), tl.minimum(s + 1, tokens)
    else:
        token = tl.load(cu_seqlens_q + s, s <= sequences, tokens, volatile=True)
        token_end = tl.load(cu_seqlens_q + s + 1, is_real, tokens, volatile=True)
    if seq_lens is None:
        key = tl.load(cu_seqlens_k + s, is_real, 0, volatile=True)
        key_end = tl.load(cu_seqlens_k + s + 1, is_real, 0, volatile=True)
    else:
        key, key_end = s * 0, tl.load(seq_lens + s, is_real, 0, volatile=True)
    return _Bounds(token, token_end, key, key_end)


@triton.jit
def _checked(bounds: _Bounds, s: Block, sound: Block, tokens: Count, capacity: Count) -> _Sequences:
    """Unless the queries' bounds are `sound`, one impossible sequence has them all."""
    token = tl.where(sound, bounds.token, 0).to(tl.int32)
    count = tl.where(sound, bounds.token_end - bounds.token, tl.where(s == 0, tokens, 0)).to(tl.int32)
    possible = sound & (bounds.key >= 0) & (bounds.key <= bounds.key_end) & (bounds.key_end <= capacity)
    key, length = tl.where(possible, bounds.key, 0), tl.where(possible, bounds.key_end - bounds.key, 0)
    return _Sequences(token, count, key.to(tl.int32), length.to(tl.int32), possible)


@triton.jit
def _keys_of(length: Block, position: Block, tokens: Block, window: Count, lookahead: Count) -> tuple[Block, Block]:
    start, end = visible_keys(Band(window, lookahead, length), position, position + tokens - 1)
    return start, tl.maximum(start, end)


@triton.jit
def _four_sums(a: Block, b: Block, c: Block, d: Block) -> tuple[Block, Block, Block, Block]:
    """Along the last axis, for the barriers of one."""
    first, second = tl.split(tl.sum(tl.join(tl.join(a, c), tl.join(b, d)), len(a.shape) - 1))
    a, c = tl.split(first)
    b, d = tl.split(second)
    return a, b, c, d


@triton.jit
def _splits(cost: Block, fineness: Block, most: Count) -> Block:
    """`fineness` is splits per unit of cost."""
    return tl.maximum(tl.minimum((cost * tl.minimum(fineness, 1.0)).to(tl.int32), most), 1)


@triton.jit
def _best_fineness(
    tiles: Block, cost: Block, heaviest: Block, share: Block, workers: Real, most_splits: Count
) -> Block:
    """Estimates when the last item would end if a worker's share were cut in 0, 1, 2 or 4, and takes the soonest."""
    fineness = (1 << tl.arange(0, 4)) // 2 / share
    splits = _splits(cost[None, :], fineness[:, None], most_splits)
    fraction, items = 1.0 / splits, (tiles[None, :] * splits).to(tl.float32)
    extra = _ITEM_COST + tl.where(splits > 1, _PARTIAL_COST, 0.0)
    each = cost[None, :] * fraction + extra
    longest = tl.max(tl.where(items > 0, heaviest[None, :] * fraction + extra, 0.0), 1)
    # Large items run in whole waves, and small ones fill the gaps.
    large = tl.where(each * 4 > share + _ITEM_COST, items, 0.0)
    total, count, in_waves, split = _four_sums(items * each, large, large * each, tl.where(splits > 1, items, 0.0))
    waves = tl.ceil(count / workers) * in_waves / tl.maximum(count, 1.0)
    ends = tl.maximum(tl.maximum(total / workers, waves), longest) + tl.where(split > 0, _MERGE_COST, 0.0)
    return tl.min(tl.where(ends == tl.min(ends), fineness, MAX_WAVES / share))


@triton.jit
def _place_in_order(
    bounds: _Bounds,
    sequences: Count,
    tokens: Count,
    capacity: Count,
    window: Count,
    lookahead: Count,
    most_splits: Count,
    workers: Real,
    TOKENS: Const,
    LISTED: Const,
) -> tuple[Block, Block, _Sequences, _Place]:
    """This program's sequence, its tile within that, and their facts. The tile is -1 if it has none."""
    s = tl.arange(0, bounds.token.shape[0])
    faults = (bounds.token > bounds.token_end) | ((s == 0) & (bounds.token != 0))
    each = _checked(bounds, s, tl.max(faults.to(tl.int32)) == 0, tokens, capacity)
    is_decode = (each.tokens == 1) & (s < sequences)
    if LISTED == DECODES:
        each = _Sequences(each.token, is_decode.to(tl.int32), each.key, each.length, each.possible)
    tiles, height = tl.cdiv(each.tokens, TOKENS), tl.minimum(each.tokens, TOKENS)
    start, end = _keys_of(each.length, each.length - each.tokens, height, window, lookahead)
    last_start, last_end = _keys_of(each.length, each.length - height, height, window, lookahead)
    fewest, most = end - start, tl.maximum(end - start, last_end - last_start)
    heaviest = tl.cdiv(most, SPLIT_UNIT)
    cost = tl.maximum((tl.cdiv(fewest, SPLIT_UNIT) + heaviest) * 0.5, 1.0)
    share = tl.maximum(tl.sum(tiles * cost), 1.0) / workers
    splits = _splits(cost, _best_fineness(tiles, cost, heaviest, share, workers, most_splits), most_splits)
    if LISTED == PREFILLS:
        # They need arithmetic and the decodes memory, so each kind gets its share of the SMs, and both run at once.
        work = tiles * (cost + _ITEM_COST)
        workers *= tl.minimum(_HEAD_START * tl.sum(tl.where(is_decode, 0.0, work)) / tl.maximum(tl.sum(work), 1.0), 1.0)
        tiles, splits = tl.where(is_decode, 0, tiles), tl.where(is_decode, 1, splits)

    # Items are graded by their keys, taking each tile to have TOKENS more than the one before. Those that differ by
    # little of a share stay in their sequences' order, so that they meet their keys in L2.
    grain = tl.minimum(tl.maximum(share / 32, 1.0), 2.0**16).to(tl.int32) * SPLIT_UNIT
    tile = tl.program_id(0) - (s if LISTED == DECODES else first_tile(each.token, s, TOKENS))
    own = ((tile >= 0) & (tile < tiles)).to(tl.int32)
    grades = tl.cdiv(tl.minimum(fewest + tile * own * TOKENS, most), grain) // splits
    sequence, tile, grade, own_splits = _four_sums(own * s, own * (tile + 1), own * grades, own * splits)
    least = ((grade + (s > sequence).to(tl.int32)).to(tl.int64) * splits - 1) * grain + 1
    lighter = tl.cdiv((tl.minimum(least, most) - fewest).to(tl.int32), TOKENS)
    ahead = tl.where(least > most, 0, tiles - tl.minimum(tl.maximum(lighter, 0), tiles))
    merges = tl.where(splits > 1, each.tokens, 0)
    earlier = tl.where(s < sequence, merges, 0)
    item, merge, slot, item_count = _four_sums(
        splits * tl.where(own > 0, tiles - tile, ahead), earlier, earlier * splits, splits * tiles
    )
    token, count, key, length = _four_sums(own * each.token, own * each.tokens, own * each.key, own * each.length)
    possible, merge_count = tl.split(tl.sum(tl.join(own * each.possible.to(tl.int32), merges), 0))
    place = _Place(own_splits, item, merge, slot, item_count, merge_count, tl.ceil(workers).to(tl.int32))
    return sequence, tile - 1, _Sequences(token, count, key, length, possible > 0), place


@triton.jit
def write_schedule(
    schedule: Pointer,
    cu_seqlens_q: Pointer,
    seq_lens: Pointer,
    cu_seqlens_k: Pointer,
    sequences: Count,
    tokens: Count,
    capacity: Count,
    window: Count,
    lookahead: Count,
    most_items: Count,
    most_splits: Count,
    workers: Real,
    TOKENS: Const,
    LANES: Const,
    ORDERED: Const,
    LISTED: Const,
    PDL: Const,
) -> None:
    """Programs are tiles, as `first_tile` numbers them. `workers` is how many items the card runs at once.

    To be ORDERED, the sequences must be fewer than LANES. Otherwise each program lists one item, which may be empty.
    Only an ordered schedule can list part of the batch. For DECODES, a program is a sequence.
    """
    let_next_kernel_start(PDL)
    lane, program = tl.arange(0, LANES), tl.program_id(0)
    zero = program * 0
    if ORDERED:
        # The bounds rarely change in the kernel just before, so the work is done early, and again only if they did.
        bounds, is_stale = _read(cu_seqlens_q, seq_lens, cu_seqlens_k, lane, sequences, tokens), zero == 0
        sequence, tile, place = zero, zero, _Place(zero, zero, zero, zero, zero, zero, zero)
        own = _Sequences(zero, zero, zero, zero, is_stale)
        while is_stale:
            sequence, tile, own, place = _place_in_order(
                bounds, sequences, tokens, capacity, window, lookahead, most_splits, workers, TOKENS, LISTED
            )
            await_earlier_kernels(PDL)
            is_stale = zero != 0
            if PDL:
                fresh = _read(cu_seqlens_q, seq_lens, cu_seqlens_k, lane, sequences, tokens)
                changed = (fresh.token != bounds.token) | (fresh.token_end != bounds.token_end)
                changed |= (fresh.key != bounds.key) | (fresh.key_end != bounds.key_end)
                bounds, is_stale = fresh, tl.max(changed.to(tl.int32)) > 0
        token = own.token + tile * TOKENS
    else:
        await_earlier_kernels(PDL)
        if cu_seqlens_q is None:
            sequence, token, sound = program, program, zero == 0
        else:
            sequence, token, _, sound = find_sequence(cu_seqlens_q, lane, program, sequences, tokens, TOKENS)
        own = _checked(
            _read(cu_seqlens_q, seq_lens, cu_seqlens_k, sequence, sequences, tokens), zero, sound, tokens, capacity
        )
        items = tl.num_programs(0)
        place = _Place(zero + 1, items - 1 - program, zero, zero, items, zero, items)
    if program == 0:
        _store_records(schedule, (place.item_count, zero, place.merge_count, place.worker_count), True)
        tl.store(schedule + ARRIVALS + tl.arange(0, NAN_ROW - ARRIVALS), 0)
        tl.store(schedule + NAN_ROW + tl.arange(0, ITEMS - NAN_ROW), 0x7FFF7FFF)
    if place.splits > 0:
        source = sequence if cu_seqlens_k is None else own.key
        _list_tile(schedule, most_items, source, token, own, place, window, lookahead, TOKENS)


@triton.jit
def _list_tile(
    schedule: Pointer,
    most_items: Count,
    source: Block,
    token: Block,
    own: _Sequences,
    place: _Place,
    window: Count,
    lookahead: Count,
    TOKENS: Const,
) -> None:
    passed, lane = token - own.token, tl.arange(0, MAX_SPLITS)
    height, position = tl.minimum(tl.maximum(own.tokens - passed, 0), TOKENS), own.length - own.tokens + passed
    start, end = _keys_of(own.length, position, height, window, lookahead)
    # An empty item lies past its sequence's end, where the block table may have ended too.
    start, end = tl.where(height > 0, start, 0), tl.where(height > 0, end, 0)
    # Splits meet at multiples of 16, so that no run of 16 keys straddles two blocks of the cache.
    origin = start // 16 * 16
    units = tl.cdiv(end - origin, SPLIT_UNIT)
    starts = tl.minimum(tl.maximum(origin + lane * units // place.splits * SPLIT_UNIT, start), end)
    ends = tl.minimum(tl.maximum(origin + (lane + 1) * units // place.splits * SPLIT_UNIT, start), end)
    slot = place.slot + passed * place.splits
    item = Item(source, token, height, position, starts, ends, place.splits, slot + lane, own.possible, lane)
    _store_records(schedule + ITEMS + (place.item + lane).to(tl.int64) * ITEM_WORDS, item, lane < place.splits)
    merge = Merge(token + lane, place.splits, slot + lane * place.splits)
    merges = _merges(schedule, most_items) + (place.merge + passed + lane) * MERGE_WORDS
    _store_records(merges, merge, (place.splits > 1) & (lane < height))
