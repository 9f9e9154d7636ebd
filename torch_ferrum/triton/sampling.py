"""Picks tokens from logits, with no sort.

A token's *rank* packs its score and its index into an int64, so that one comparison orders tokens as the ops do. One
kernel sums up groups of neighbouring tokens across the whole GPU. A second, one program per row, then visits only the
groups that can matter. It finds the top-k bound by bisection and applies top-p by rejection: while the tokens above
the winner already hold the share p, the winner among those takes its place.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import INF, Block, Const, Extent, Extents, Pointer, Real, begin, program
from torch_ferrum.triton.common.sums import block_sum, row_sums
from torch_ferrum.triton.runtime.launcher import Kernel

_ARGMAX_BLOCK = 4096
_TOKENS_AT_ONCE = 1024
_MAX_GROUPS = 4096
SEED_STEP = tl.constexpr(0x9E3779B97F4A7C15 - 2**64)
LAST_INDEX = tl.constexpr(2**31 - 1)
LOWEST = tl.constexpr(-0x7F800000 << 32)
"""The least rank of a score above -inf."""
HIGHEST = tl.constexpr(2**63 - 1)


class _Draw(NamedTuple):
    row: Block
    listing: Pointer
    seed: Block
    best: Block
    heat: Block


@triton.jit
def _rank(score: Block, index: Block) -> Block:
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    ordered = tl.where(score != score, LAST_INDEX, tl.where(bits < 0, bits ^ LAST_INDEX, bits))
    return (ordered.to(tl.int64) << 32) + (index ^ LAST_INDEX)


@triton.jit
def _score_of(rank: Block) -> Block:
    ordered = (rank >> 32).to(tl.int32)
    return tl.where(ordered < 0, ordered ^ LAST_INDEX, ordered).to(tl.float32, bitcast=True)


@triton.jit
def _index_of(rank: Block) -> Block:
    return (rank & LAST_INDEX).to(tl.int32) ^ LAST_INDEX


@triton.jit
def _is_nan(rank: Block) -> Block:
    return rank >> 32 == LAST_INDEX


@triton.jit
def _best_rank(
    out: Pointer,
    values: Pointer,
    width: Extent,
    stride: Extent,
    LAST: Const,
    REJECT_NAN: Const,
    BLOCK: Const,
    PDL: Const,
) -> None:
    """The best of each block of a row of scores or ranks: its rank, or its index in the last pass."""
    begin(PDL)
    blocks = tl.cast((width + BLOCK - 1) // BLOCK, tl.int32)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + (tl.program_id(0) // blocks).to(tl.int64) * stride + index, index < width, 0)
    if values.dtype.element_ty.is_floating():
        value = _rank(value.to(tl.float32), index)
    best = tl.max(tl.where(index < width, value, -HIGHEST))
    if LAST:
        best = tl.where(_is_nan(best), -1, _index_of(best)) if REJECT_NAN else _index_of(best)
    tl.store(out + program(), best)


def argmax(out: Spec, logits: Spec, reject_nan: bool) -> Launch:
    (rows, width), (stride, _) = logits.matrix().shape, logits.matrix().strides
    block = min(bucket(width), _ARGMAX_BLOCK)
    ranks = Spec.dense((rows, triton.cdiv(width, block)), torch.int64, out.device)
    settings: dict[str, Any] = {"LAST": width <= block, "REJECT_NAN": reject_nan, "BLOCK": block}
    first = Kernel(_best_rank, ranks.numel, ranks, logits, width=width, stride=stride, **settings)
    if width <= block:
        return first
    rest = argmax(out, ranks, reject_nan)

    def run(out: Tensor, logits: Tensor) -> None:
        first(partial := ranks.empty(), logits)
        rest(out, partial)

    return run


@triton.jit
def _mix32(bits: Block) -> Block:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _noise(seed: Block, index: Block) -> Block:
    key = seed.to(tl.uint64, bitcast=True)
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    key ^= key >> 31
    bits = _mix32(_mix32(index.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-u), by its series where 1 - u would lose u's low bits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _setting(values: Pointer, row: Block, DEFAULT: Const) -> Block:
    return tl.full((), DEFAULT, tl.float32) if values is None else tl.load(values + row)


@triton.jit
def _scores(source: Extents, row: Block, index: Block, wanted: Block) -> Block:
    """Penalized logits, with -inf for tokens that may not be drawn. To reject a row, NaN stays and ranks first."""
    logits, penalties, seen, mask, strides, vocabulary, nan_score = source
    logits_stride, seen_stride, mask_stride = strides
    wanted &= index < vocabulary
    score = tl.load(logits + row * logits_stride + index, wanted, -INF).to(tl.float32)
    if penalties is not None:
        penalty, repeated = tl.load(penalties + row), tl.load(seen + row * seen_stride + index, wanted, False)
        score = tl.where(repeated, tl.where(score > 0, tl.div_rn(score, penalty), score * penalty), score)
    if mask is not None:
        score = tl.where(tl.load(mask + row * mask_stride + index, wanted, False), score, -INF)
    return tl.where(score != score, nan_score, score)


@triton.jit
def _log_weight(score: Block, best: Block, heat: Block) -> Block:
    return tl.where(score > -INF, (score - best) / heat, -INF)


@triton.jit
def _summarize(
    summary: Pointer,
    logits: Pointer,
    seeds: Pointer,
    temperature: Pointer,
    penalties: Pointer,
    seen: Pointer,
    mask: Pointer,
    logits_stride: Extent,
    seen_stride: Extent,
    mask_stride: Extent,
    vocabulary: Extent,
    nan_score: Real,
    GROUP: Const,
    GROUPS: Const,
    TOGETHER: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """For each group: its best rank and, relative to that score, the rank of its noisy winner and its weight."""
    begin(PDL)
    row, group = program() // (GROUPS // TOGETHER), tl.program_id(0) * TOGETHER % GROUPS + tl.arange(0, TOGETHER)
    index = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    strides = (logits_stride, seen_stride, mask_stride)
    score = _scores((logits, penalties, seen, mask, strides, vocabulary, nan_score), row, index, index < vocabulary)
    best = tl.max(_rank(score, index), 1)
    log_weight = _log_weight(score, _score_of(best)[:, None], _setting(temperature, row, 1.0))
    winner = tl.max(_rank(log_weight + _noise(tl.load(seeds + row) + SEED_STEP, index), index), 1)
    summary += row * 4 * GROUPS + group
    tl.store(summary, best)
    tl.store(summary + GROUPS, winner)
    tl.store(summary + 2 * GROUPS, row_sums(tl.exp(log_weight), INVARIANT).to(tl.int32, bitcast=True))


@triton.jit
def _list_groups(listing: Pointer, bests: Block, floor: Block) -> Block:
    """Lists the groups that hold a rank of `floor` or more, and counts them."""
    live = (bests >= floor).to(tl.int32)
    tl.debug_barrier()
    tl.store(listing + tl.cumsum(live) - 1, tl.arange(0, bests.shape[0]), live != 0)
    tl.debug_barrier()
    return tl.sum(live)


@triton.jit
def _survey(
    source: Extents, draw: _Draw, listed: Block, floor: Block, GROUP: Const, TOGETHER: Const
) -> tuple[Block, ...]:
    """Of the listed tokens ranked `floor` or more: the count, the least rank, the next below, weights, the winner.

    Callers use either the first three or the last two; the compiler drops the rest.
    """
    row, listing, seed, best, heat = draw
    count, weight = tl.zeros((TOGETHER, GROUP), tl.int32), tl.zeros((TOGETHER, GROUP), tl.float32)
    least = tl.full((TOGETHER, GROUP), HIGHEST, tl.int64)
    below, winner = -least, -least
    for start in range(0, listed, TOGETHER):
        entry = start + tl.arange(0, TOGETHER)[:, None]
        index = tl.load(listing + entry, entry < listed, 0).to(tl.int32) * GROUP + tl.arange(0, GROUP)[None, :]
        score = _scores(source, row, index, (entry < listed) & (index >= 0))
        rank = _rank(score, index)
        kept = rank >= floor
        count += kept.to(tl.int32)
        least = tl.where(kept, tl.minimum(least, rank), least)
        below = tl.where(kept, below, tl.maximum(below, rank))
        log_weight = tl.where(kept, _log_weight(score, best, heat), -INF)
        weight += tl.exp(log_weight)
        winner = tl.maximum(winner, _rank(log_weight + _noise(seed, index), index))
    return tl.sum(count), tl.min(least), tl.max(below), weight, _index_of(tl.max(winner))


@triton.jit
def _midpoint(low: Block, high: Block) -> Block:
    """Rounded up, without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _top_k_floor(source: Extents, draw: _Draw, bests: Block, k: Block, GROUP: Const, TOGETHER: Const) -> Block:
    """A rank that exactly k tokens reach, or LOWEST if there are fewer."""
    low, top = tl.full((), LOWEST, tl.int64), tl.max(bests)
    # Any rank that k groups reach is a lower bound, and cheap to find.
    high, groups = top, tl.sum((bests >= low).to(tl.int32))
    while groups > k + k // 4:
        middle = _midpoint(low, high)
        reached = tl.sum((bests >= middle).to(tl.int32))
        if reached >= k:
            low, groups = middle, reached
        else:
            high = middle - 1
    listed, high = _list_groups(draw.listing, bests, low), top
    while low < high:
        count, least, below, _, _ = _survey(source, draw, listed, _midpoint(low, high), GROUP, TOGETHER)
        # Moving to ranks that exist skips the empty stretches between them.
        low, high = tl.where(count >= k, least, low), tl.where(count > k, high, below)
    return low


@triton.jit
def _draw(
    out: Pointer,
    summary: Pointer,
    logits: Pointer,
    seeds: Pointer,
    temperature: Pointer,
    top_k: Pointer,
    top_p: Pointer,
    min_p: Pointer,
    penalties: Pointer,
    seen: Pointer,
    mask: Pointer,
    logits_stride: Extent,
    seen_stride: Extent,
    mask_stride: Extent,
    vocabulary: Extent,
    nan_score: Real,
    GROUP: Const,
    GROUPS: Const,
    TOGETHER: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, group = program(), tl.arange(0, GROUPS)
    summary += row * 4 * GROUPS
    bests, winners = tl.load(summary + group), tl.load(summary + GROUPS + group)
    weights = tl.load(summary + 2 * GROUPS + group).to(tl.int32).to(tl.float32, bitcast=True)
    seed, heat, top = tl.load(seeds + row) + SEED_STEP, _setting(temperature, row, 1.0), tl.max(bests)
    best, token = _score_of(top), tl.where((top >= LOWEST) & ~_is_nan(top), _index_of(top), -1)
    strides = (logits_stride, seen_stride, mask_stride)
    source, listing = (logits, penalties, seen, mask, strides, vocabulary, nan_score), summary + 3 * GROUPS
    draw = _Draw(row, listing, seed, best, heat)

    if (heat > 0) & (tl.abs(best) < INF):
        offsets = _log_weight(_score_of(bests), best, heat)
        total = block_sum(weights * tl.exp(offsets), INVARIANT)
        token = _index_of(tl.max(_rank(offsets + _score_of(winners), _index_of(winners))))
        floor = tl.full((), LOWEST, tl.int64)
        if top_k is not None:
            k = tl.load(top_k + row)
            if (k > 0) & (k < vocabulary):
                floor = _top_k_floor(source, draw, bests, k, GROUP, TOGETHER)
                _, _, _, kept, token = _survey(
                    source, draw, _list_groups(listing, bests, floor), floor, GROUP, TOGETHER
                )
                total = block_sum(kept, INVARIANT)
        if min_p is not None:
            fraction = tl.load(min_p + row)
            bound = tl.minimum(_rank(best + heat * tl.log(fraction), LAST_INDEX), top)
            if (fraction > 0) & (bound > floor):
                _, _, _, _, token = _survey(source, draw, _list_groups(listing, bests, bound), bound, GROUP, TOGETHER)
        if top_p is not None:
            share = tl.load(top_p + row)
            undecided = (share < 1) & (token != _index_of(top))
            while undecided:
                above = _rank(_scores(source, row, token, undecided), token) + 1
                listed = _list_groups(listing, bests, above)
                _, _, _, weight, winner = _survey(source, draw, listed, above, GROUP, TOGETHER)
                rejected = block_sum(weight, INVARIANT) >= share * total
                token = tl.where(rejected, winner, token)
                undecided = rejected & (token != _index_of(top))

    tl.debug_barrier()  # every thread has read the seed and the marks
    tl.store(out + row, token)
    tl.store(seeds + row, seed)
    if seen is not None:
        tl.store(seen + row * seen_stride + token, True, token >= 0)


def sample(
    out: Spec,
    logits: Spec,
    seeds: Spec,
    temperature: Spec | None,
    top_k: Spec | None,
    top_p: Spec | None,
    min_p: Spec | None,
    penalty: Spec | None,
    seen: Spec | None,
    mask: Spec | None,
    reject_nan: bool,
) -> Launch:
    rows, vocabulary = logits.matrix().shape
    group = max(bucket(vocabulary) // _MAX_GROUPS, 32)
    groups = max(bucket(vocabulary) // group, 2)
    summary = Spec.dense((rows, 4, groups), torch.int64, out.device)
    sizes: dict[str, Any] = {"vocabulary": vocabulary, "GROUP": group, "GROUPS": groups}
    for name, spec in {"logits_stride": logits, "seen_stride": seen, "mask_stride": mask}.items():
        sizes[name] = spec.matrix().strides[0] if spec else 0
    sizes["nan_score"] = math.nan if reject_nan else -math.inf
    sizes["TOGETHER"] = together = min(max(_TOKENS_AT_ONCE // group, 1), groups)
    scoring, drawing = (penalty, seen, mask), (summary, logits, seeds, temperature)
    summarize = Kernel(_summarize, rows * groups // together, *drawing, *scoring, **sizes)
    draw = Kernel(_draw, rows, out, *drawing, top_k, top_p, min_p, *scoring, num_warps=8, **sizes)

    def run(out: Tensor, *tensors: Tensor | None) -> None:
        logits, seeds, temperature, _, _, _, penalty, seen, mask = tensors
        summarize(workspace := summary.empty(), logits, seeds, temperature, penalty, seen, mask)
        draw(out, workspace, *tensors)

    return run
