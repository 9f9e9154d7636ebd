"""The indexer of block-sparse attention. One kernel scores the groups, and a second picks by radix selection."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket, in_slabs
from torch_ferrum.triton.common.language import (
    INF,
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    begin,
    program,
)
from torch_ferrum.triton.common.sequences import find_sequence, length_of, place
from torch_ferrum.triton.rope import load_pairs, load_turn, rotated
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel

_SCORED_ROWS, _MOST_STEPS = 64, 32
_PICKED_AT_ONCE = (2048, 8192)
_COUNT_BITS, _COUNT_MASK = tl.constexpr(21), tl.constexpr(2**21 - 1)
"""Three counts of groups share one sum."""


@triton.jit
def _indexer_append(
    q: Pointer,
    qk: Pointer,
    positions: Pointer,
    cos_sin: Pointer,
    q_norm: Pointer,
    k_norm: Pointer,
    keys: Pointer,
    pooled: Pointer,
    slots: Pointer,
    qk_strides: Extents,
    key_strides: Extents,
    pooled_strides: Extents,
    table_rows: Count,
    blocks: Count,
    eps: Real,
    H: Const,
    D: Const,
    R: Const,
    BLOCK_SIZE: Const,
    RATIO: Const,
    BLOCK_H: Const,
    BLOCK_D: Const,
    MEMBERS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """A token has a program for its key, and then one for each block of heads."""
    begin(PDL)
    PARTS: Const = 1 + (H + BLOCK_H - 1) // BLOCK_H
    token, part, d = program() // PARTS, program() % PARTS, tl.arange(0, BLOCK_D)[None, :]
    position, qk = tl.load(positions + token), qk + token * qk_strides[0]
    if part == 0:
        slot, key = tl.load(slots + token).to(tl.int64), qk + H * qk_strides[1]
        block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        if (slot >= 0) & (block < blocks):
            entry = keys + block * key_strides[0] + offset * key_strides[1]
            tl.store(entry + d, tl.load(key + d, d < D), d < D)
            if offset % RATIO == RATIO - 1:
                # Other programs are still caching the group's new keys.
                back = tl.arange(0, MEMBERS)[:, None].to(tl.int64)
                is_new = tl.load(slots + token - back, (back < RATIO) & (back <= token), -1) == slot - back
                members = tl.where(is_new, key - back * qk_strides[0], entry - back * key_strides[1])
                own, partners, gains, partner_gains = load_pairs(members, back < RATIO, d, k_norm, D, R, False)
                mean = tl.sum(own.to(tl.float32), 0, keep_dims=True) / RATIO
                means = (mean, tl.sum(partners.to(tl.float32), 0, keep_dims=True) / RATIO, gains, partner_gains)
                start = load_turn(cos_sin, position - (RATIO - 1), table_rows, d, R, False)
                group = pooled + block * pooled_strides[0] + offset // RATIO * pooled_strides[1]
                tl.store(group + d, rotated(means, start, d, eps, D, R, False, INVARIANT), d < D)
    else:
        head = (part - 1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        pairs = load_pairs(qk + head * qk_strides[1], head < H, d, q_norm, D, R, False)
        turned = rotated(pairs, load_turn(cos_sin, position, table_rows, d, R, False), d, eps, D, R, False, INVARIANT)
        tl.store(q + (token * H + head) * D + d, turned, (head < H) & (d < D))


@triton.jit
def _score_groups(
    scores: Pointer,
    q: Pointer,
    pooled: Pointer,
    block_table: Pointer,
    cu_seqlens: Pointer,
    seq_lens: Pointer,
    pooled_strides: Extents,
    table_stride: Count,
    sequences: Count,
    tokens: Count,
    blocks: Count,
    groups: Count,
    top_k: Count,
    slab_start: Count,
    slab_end: Count,
    splits: Count,
    H: Const,
    D: Const,
    RATIO: Const,
    PER_BLOCK: Const,
    TOKENS: Const,
    BLOCK_H: Const,
    BLOCK_D: Const,
    KEYS: Const,
    PDL: Const,
) -> None:
    """A program has a tile of one sequence's tokens, and every `splits`-th run of its keys."""
    begin(PDL)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    sequence, first, end, _ = find_sequence(cu_seqlens, tl.arange(0, 128), tile, sequences, tokens, TOKENS)
    length, _possible = length_of(seq_lens, sequence, sequence < sequences, groups * RATIO, False)
    stop = tl.minimum(tl.minimum(first + TOKENS, end), slab_end)
    whole = (length - (end - stop)) // RATIO
    if (stop <= tl.maximum(first, slab_start)) | (whole <= top_k):
        return
    row, d = tl.arange(0, TOKENS * BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    owner, head = (first + row // BLOCK_H).to(tl.int64), row % BLOCK_H
    queries = tl.load(q + (owner * H + head) * D + d, (owner < stop) & (head < H) & (d < D), 0.0)
    token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    table = block_table + sequence.to(tl.int64) * table_stride
    for passed in range(0, whole - split * KEYS, splits * KEYS):
        group = split * KEYS + passed + tl.arange(0, KEYS)
        block, offset, exists = place(table, group, group < whole, blocks, PER_BLOCK)
        starts = pooled + block.to(tl.int64) * pooled_strides[0] + offset * pooled_strides[1]
        keys = tl.load(starts[:, None] + d, (exists & (group < whole))[:, None] & (d < D), 0.0)
        products = tl.dot(queries, keys.T, input_precision="ieee")
        summed = tl.sum(tl.where(products > 0, products, 0.0).reshape(TOKENS, BLOCK_H, KEYS), 1)
        wanted = (token >= slab_start) & (token < stop) & (group < whole)[None, :]
        # A bad block is picked, so that the result shows it.
        tl.store(
            scores + (token - slab_start) * groups + group[None, :], tl.where(exists[None, :], summed, INF), wanted
        )


@triton.jit
def _threshold(bits: Pointer, count: Block, top_k: Count, RUN: Const) -> tuple[Block, Block, Block]:
    """The best scores are those whose bits above `shift` exceed `prefix`, and the first `ties` that equal it.

    Scores are not negative, so their bits sort as they do. Each pass settles two bits.
    """
    shift, prefix, above, candidates = count * 0 + 32, count * 0, count * 0, count
    while (shift > 0) & (above + candidates > top_k):
        shift, prefix = shift - 2, prefix * 4
        packed = count.to(tl.int64) * 0
        for first in range(0, count, RUN):
            at = first + tl.arange(0, RUN)
            digit = (tl.load(bits + at, at < count, 0) >> shift) - prefix
            one = ((digit > 0) & (digit < 4)).to(tl.int64)
            packed += tl.sum(one << (((digit - 1) & 3) % 3 * _COUNT_BITS).to(tl.int64))
        ones, twos = (packed & _COUNT_MASK).to(tl.int32), (packed >> _COUNT_BITS & _COUNT_MASK).to(tl.int32)
        threes = (packed >> _COUNT_BITS >> _COUNT_BITS).to(tl.int32)
        needed = top_k - above
        in_three, in_two, in_one = threes >= needed, threes + twos >= needed, threes + twos + ones >= needed
        prefix += in_three.to(tl.int32) + in_two.to(tl.int32) + in_one.to(tl.int32)
        above += tl.where(in_three, 0, threes) + tl.where(in_two, 0, twos) + tl.where(in_one, 0, ones)
        zeros = candidates - threes - twos - ones
        candidates = tl.where(in_three, threes, tl.where(in_two, twos, tl.where(in_one, ones, zeros)))
    return tl.minimum(shift, 31), prefix, top_k - above


@triton.jit
def _entries(table: Pointer, group: Block, wanted: Block, blocks: Count, PER_BLOCK: Const) -> Block:
    block, offset, exists = place(table, group, wanted, blocks, PER_BLOCK)
    return tl.where(exists, block * PER_BLOCK + offset, -1).to(tl.int32)


@triton.jit
def _pick_groups(
    picked: Pointer,
    lengths: Pointer,
    scores: Pointer,
    block_table: Pointer,
    cu_seqlens: Pointer,
    seq_lens: Pointer,
    table_stride: Count,
    sequences: Count,
    tokens: Count,
    blocks: Count,
    groups: Count,
    top_k: Count,
    slab_start: Count,
    RATIO: Const,
    PER_BLOCK: Const,
    RUN: Const,
    PDL: Const,
) -> None:
    """A program for each token of the slab."""
    begin(PDL)
    token = slab_start + tl.program_id(0)
    sequence, _, end, sound = find_sequence(cu_seqlens, tl.arange(0, 128), token, sequences, tokens, 1)
    length, possible = length_of(seq_lens, sequence, sequence < sequences, groups * RATIO, False)
    length = tl.maximum(length - (end - 1 - token), 0)
    whole, rest = length // RATIO, length % RATIO
    bits = (scores + program() * groups).to(tl.pointer_type(tl.int32))
    table, picked = block_table + sequence.to(tl.int64) * table_stride, picked + token.to(tl.int64) * (top_k + 1)
    shift, prefix, ties = _threshold(bits, whole, top_k, RUN)
    better_before, tied_before = whole * 0, whole * 0
    for first in range(0, whole, RUN):
        group = first + tl.arange(0, RUN)
        entries = _entries(table, group, group < whole, blocks, PER_BLOCK)
        leading = tl.load(bits + group, (group < whole) & (whole > top_k), 0) >> shift
        is_better, is_tied = (group < whole) & (leading > prefix), (group < whole) & (leading == prefix)
        both = is_better.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        earlier, total = tl.cumsum(both, 0) - both, tl.sum(both)
        tied = tied_before + (earlier >> 16)
        at = better_before + (earlier & 0xFFFF) + tl.minimum(tied, ties)
        tl.store(picked + at, entries, is_better | (is_tied & (tied < ties)))
        better_before, tied_before = better_before + (total & 0xFFFF), tied_before + (total >> 16)
    count = tl.minimum(whole, top_k)
    own = tl.where(rest > 0, _entries(table, whole, rest > 0, blocks, PER_BLOCK), 0)
    for passed in range(0, top_k + 1 - count, 256):
        spare = count + passed + tl.arange(0, 256)
        tl.store(picked + spare, tl.where(spare == count, own, 0), spare <= top_k)
    tl.store(lengths + token, tl.where(sound & possible, count * RATIO + rest, -1))


def indexer_append(
    q: Spec,
    qk: Spec,
    positions: Spec,
    cos_sin: Spec,
    q_norm: Spec,
    k_norm: Spec,
    keys: Spec,
    pooled: Spec,
    slots: Spec,
    eps: float,
) -> Launch:
    (tokens, heads, size), ratio = q.shape, keys.shape[1] // pooled.shape[1]
    block_h = min(bucket(heads), 1024 // bucket(size))
    return Kernel(
        _indexer_append,
        tokens * (1 + triton.cdiv(heads, block_h)),
        *(q, qk, positions, cos_sin, q_norm, k_norm, keys, pooled, slots),
        qk_strides=qk.strides[:2],
        key_strides=keys.strides[:2],
        pooled_strides=pooled.strides[:2],
        table_rows=cos_sin.shape[0],
        blocks=keys.shape[0],
        eps=eps,
        H=heads,
        D=size,
        R=cos_sin.shape[1],
        BLOCK_SIZE=keys.shape[1],
        RATIO=ratio,
        BLOCK_H=block_h,
        BLOCK_D=bucket(size),
        MEMBERS=bucket(ratio),
    )


def indexer_select(
    picked: Spec,
    lengths: Spec,
    q: Spec,
    pooled: Spec,
    block_table: Spec,
    cu_seqlens_q: Spec,
    seq_lens: Spec,
    ratio: int,
    top_k: int,
) -> Launch:
    (tokens, heads, size), (blocks, per_block, _), (sequences, width) = q.shape, pooled.shape, block_table.shape
    groups, batch, is_narrow = width * per_block, (block_table, cu_seqlens_q, seq_lens), q.dtype.itemsize == 2
    sizes = {"sequences": sequences, "tokens": tokens, "blocks": blocks, "groups": groups, "top_k": top_k}
    sizes |= {"table_stride": block_table.strides[0], "RATIO": ratio, "PER_BLOCK": per_block}
    tile_tokens, keys = max((_SCORED_ROWS if is_narrow else 16) // bucket(heads), 1), 64 if is_narrow else 16
    tiles = tokens if tile_tokens == 1 else tokens // tile_tokens + sequences + 1
    runs = max(triton.cdiv(groups, keys), 1)
    splits = min(max(triton.cdiv(4 * hardware(q.device).sm_count, tiles), triton.cdiv(runs, _MOST_STEPS)), runs)
    run = _PICKED_AT_ONCE[groups > _PICKED_AT_ONCE[0]]

    def plan(scores: Spec, start: int, end: int) -> tuple[Launch, Launch]:
        score = Kernel(
            _score_groups,
            tiles * splits,
            *(scores, q, pooled, *batch),
            pooled_strides=pooled.strides[:2],
            slab_start=start,
            slab_end=end,
            splits=splits,
            H=heads,
            D=size,
            TOKENS=tile_tokens,
            BLOCK_H=bucket(heads),
            BLOCK_D=max(bucket(size), 16),
            KEYS=keys,
            num_stages=2 if is_narrow else 1,
            **sizes,
        )
        pointers = (picked, lengths, scores, *batch)
        return score, Kernel(
            _pick_groups, end - start, *pointers, slab_start=start, RUN=run, num_warps=run // 512, **sizes
        )

    return in_slabs(plan, tokens, groups, q.device)
