"""The online softmax that every attention kernel runs, and all that may change a score before it.

Logits are in bits, as the hardware's exponential is in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.triton.activation import tanh
from torch_ferrum.triton.common.language import INF, Block, Const, Count, Pointer, Real
from torch_ferrum.triton.common.sums import pairwise_sum

LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_COARSE_LOGIT = tl.constexpr(2.0**28)
"""From here on, rounding to float32 moves a logit by more than 8 bits."""


class State(NamedTuple):
    """Rows of queries, after some of their keys. `acc` holds the weighted values, not yet divided by the row sum."""

    acc: Block
    row_max: Block
    row_sum: Block


class Scoring(NamedTuple):
    scale: Real
    """Positive, as the row max is taken before scaling. The sign goes to the queries."""
    softcap: Real
    """Or None."""


class Band(NamedTuple):
    """The keys that a query sees: `window` up to its own position, and `lookahead` past it, but none from `end` on."""

    window: Count
    lookahead: Count
    end: Block


@triton.jit
def visible_keys(band: Band, oldest: Block, newest: Block) -> tuple[Block, Block]:
    """From the first key that the query at position `oldest` sees, to the end of those that `newest` sees."""
    start = tl.maximum(oldest + 1, band.window) - band.window
    return start, newest + 1 + tl.minimum(band.lookahead, band.end - newest - 1)


@triton.jit
def hide(scores: Block, key: Block, query: Block, band: Band, WINDOWED: Const) -> Block:
    """`key` and `query` are the positions of the columns and rows."""
    start, end = visible_keys(band, query, query)
    if not WINDOWED:
        visible = key[None, :] < end[:, None]
    else:
        visible = (key[None, :] - start[:, None]).to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32)[:, None]
    return tl.where(visible, scores, -INF)


@triton.jit
def load_bias(mask: Pointer, wanted: Block) -> Block:
    """What a boolean or added mask adds to the logits."""
    value = tl.load(mask, wanted, 0)
    if value.dtype.is_floating():
        value = value.to(tl.float32)
        # The lowest finite value, which models use for padding, must stay finite.
        return tl.where((value < -1e38) & (value > -INF), -1e38, value) * LOG2_E
    else:
        return tl.where(value, 0.0, -INF)


@triton.jit
def modified(scores: Block, scoring: Scoring, bias: Block = None) -> tuple[Block, Real]:
    """The scores, and the factor that still has to turn them into logits. `softmax_step` applies that for free."""
    factor = scoring.scale
    if scoring.softcap is not None:
        scores, factor = tanh(scores * (factor / scoring.softcap)), scoring.softcap
    if bias is not None:
        scores, factor = scores * factor + bias, 1.0
    return scores, factor


@triton.jit
def empty_state(row: Block, d: Block) -> State:
    """Made from the indices, so that in Gluon it has their layout."""
    zeros = (row * 0).to(tl.float32)
    return State((row[:, None] * d * 0).to(tl.float32), zeros - INF, zeros)


@triton.jit
def finite(row_max: Block) -> Block:
    """What to subtract from logits, also in a row that has seen nothing."""
    return tl.maximum(row_max, _LOWEST)


@triton.jit
def softmax_step(
    scores: Block, factor: Real, row_max: Block, row_sum: Block, best: Block = None
) -> tuple[Block, Block, Block, Block]:
    """The scores' weights, the factor by which earlier weights shrink, and the new row max and row sum.

    An exponent is one fused multiply-add, so the best score's is not 0 but the row max's rounding error. Where that
    could overflow a weight, the row takes the power of two below `factor`, whose products are exact. So large a logit
    leaves next to no weight to a lower one, with either factor. `best` is each row's highest score, if that is known.
    """
    if best is None:
        best = tl.max(scores, 1)
    logit = best * factor
    higher = tl.maximum(row_max, logit)
    base = finite(higher)
    is_coarse = (logit == base) & (tl.abs(logit) >= _COARSE_LOGIT)
    exact = (tl.cast(factor, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    slope, offset = tl.where(is_coarse, exact, factor), tl.where(is_coarse, best * exact, base)
    weights, decay = tl.exp2(tl.fma(scores, slope[:, None], -offset[:, None])), tl.exp2(row_max - base)
    return weights, decay, higher, row_sum * decay + tl.sum(weights, 1)


@triton.jit
def invariant_sum(weights: Block) -> Block:
    """Of each row. In the tensor cores' layout, this order takes as few exchanges between threads as `tl.sum`."""
    return pairwise_sum(weights, 8)


@triton.jit
def with_key(state: State, score: Block, factor: Real, value: Block) -> State:
    """The state after one more key, for which each row has a score."""
    weight, decay, row_max, row_sum = softmax_step(score[:, None], factor, state.row_max, state.row_sum)
    return State(state.acc * decay[:, None] + weight * value, row_max, row_sum)


@triton.jit
def merged(a: State, b: State) -> State:
    """The state after both sets of keys."""
    row_max = tl.maximum(a.row_max, b.row_max)
    left, right = tl.exp2(a.row_max - finite(row_max)), tl.exp2(b.row_max - finite(row_max))
    return State(a.acc * left[:, None] + b.acc * right[:, None], row_max, a.row_sum * left + b.row_sum * right)


@triton.jit
def poisoned_unless(sound: Block, state: State) -> State:
    """Makes the rows end as NaN."""
    return State(state.acc, state.row_max, tl.where(sound, state.row_sum, float("nan")))


@triton.jit
def finished(state: State, sinks: Pointer, head: Block, live: Block) -> tuple[Block, Block]:
    """The rows' output and their log-sum-exp, in natural units. A sink is one more key, whose value is zero."""
    if sinks is not None:
        state = with_key(state, tl.load(sinks + head, live, 0.0).to(tl.float32), LOG2_E, 0.0)
    values, row_max, row_sum = state
    return values * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None], (row_max + tl.log2(row_sum)) * (1 / LOG2_E)
