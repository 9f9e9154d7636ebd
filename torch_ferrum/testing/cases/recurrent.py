import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.testing.case import Arguments, Draw, builtin

Sequences = Sequence[tuple[int, int]]
"""The new tokens and the length of each."""


def _batch(draw: Draw, sequences: Sequences, state: Tensor, index: torch.dtype) -> Arguments:
    """A state that must not be read holds NaN, and a slot that must not be used is out of range."""
    counts, lengths = (torch.tensor(column, dtype=index) for column in zip(*sequences, strict=True))
    slots = draw.permutation(len(state))[: len(sequences)]
    state[slots[lengths <= counts]] = math.nan
    bounds = None if (counts == 1).all() else torch.tensor([0, *itertools.accumulate(counts.tolist())], dtype=index)
    slots = slots.masked_fill((lengths == 0) | (counts == 0), -1).to(index)
    return {"state": state, "slots": slots, "seq_lens": lengths, "cu_seqlens": bounds}


def convolution(
    draw: Draw,
    sequences: Sequences,
    channels: int,
    taps: int = 4,
    padding: int = 0,
    index: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    x = draw.normal(sum(count for count, _ in sequences) + padding, channels + 8)[:, :channels]
    batch = _batch(draw, sequences, draw.normal(len(sequences) + 2, taps - 1, channels), index)
    return {"x": x, "weight": draw.normal(channels, taps, std=0.5), **batch, **options}


def delta(
    draw: Draw,
    sequences: Sequences,
    key_heads: int,
    heads: int,
    key_size: int,
    value_size: int,
    padding: int = 0,
    index: torch.dtype = torch.int32,
) -> Arguments:
    """q, k, v, a and b are columns of one projection. The heads remember for 2 to 1,000 tokens."""
    widths = (key_heads * key_size, key_heads * key_size, heads * value_size, heads, heads)
    columns = draw.normal(sum(count for count, _ in sequences) + padding, sum(widths) + -sum(widths) % 8)
    q, k, v, a, b = columns[:, : sum(widths)].split(widths, 1)
    state = draw.uniform(len(sequences) + 2, heads, key_size, value_size, low=-0.5, high=0.5)
    return {
        "q": q.unflatten(1, (key_heads, key_size)),
        "k": k.unflatten(1, (key_heads, key_size)),
        "v": v.unflatten(1, (heads, value_size)),
        "a": a,
        "b": b,
        "a_log": torch.linspace(-7, -1, heads),
        "dt_bias": draw.uniform(heads, low=-1, high=1),
        **_batch(draw, sequences, state, index),
    }


def _with_drafts(draw: Draw, accepted: Sequence[int], build: Any, *sizes: Any, **options: Any) -> Arguments:
    arguments = build(draw, *sizes, **options)
    return arguments | {"accepted": torch.tensor(accepted, dtype=arguments["slots"].dtype)}


def _alike_keys(draw: Draw, key_size: int, value_size: int) -> Arguments:
    """As after a long run of one token. A chunk's triangular system is then full of ones."""
    arguments = delta(draw, [(150, 150)], 1, 2, key_size, value_size)
    arguments["k"].copy_(arguments["k"][:1] + arguments["k"] / 16)
    arguments["b"] += 6
    return arguments | {"a_log": torch.full((2,), -9.0)}


def _extremes(draw: Draw, sequences: Sequences) -> Arguments:
    """Gates that forget everything or nothing, keys of zeros, and squares beyond float16."""
    arguments = delta(draw, sequences, 2, 4, 32, 32)
    arguments["a"][::5], arguments["a"][1::7], arguments["b"][::3], arguments["b"][1::4] = 6e4, -6e4, -6e4, 6e4
    arguments["k"][2::6] = arguments["q"][3::6] = 0
    arguments["k"][::4] *= 4096
    arguments["q"][1::4] *= 4096
    return arguments | {"a_log": torch.tensor([-3.0, 0, 2, 5])}


_SMALL = [(3, 3), (1, 9), (5, 11)]
_DECODE = [(1, 7), (1, 1), (1, 0), (1, 5000), (1, 2)]
_MIXED = [(1, 40), (1, 1), (0, 0), (2, 3), (64, 64), (65, 200), (3, 0), (0, 6), (131, 131), (17, 18)]
_DRAFTS = [(4, 40), (4, 9), (0, 0), (2, 3), (16, 99), (3, 0), (5, 5), (3, 7), (70, 75), (1, 4)]
_ACCEPTED = [0, 4, 1, 1, 11, 2, 2, 99, 35, -1]
_CONV, _DELTA = "causal_conv1d", "gated_delta_rule"

CASES = [
    builtin(_CONV, "three sequences", _with_drafts, [3, 1, 2], convolution, _SMALL, 24),
    builtin(_CONV, "decode", convolution, _DECODE, 6144),
    builtin(_CONV, "mixed and padded", convolution, _MIXED, 520, padding=21),
    builtin(_CONV, "2 taps, odd width", convolution, _MIXED, 37, 2, index=torch.int64, activation="none"),
    builtin(_CONV, "8 taps", convolution, _MIXED, 64, 8, activation="gelu"),
    builtin(_CONV, "16 taps, drafts", _with_drafts, _ACCEPTED, convolution, _DRAFTS, 24, 16, index=torch.int64),
    builtin(_CONV, "drafts", _with_drafts, _ACCEPTED, convolution, _DRAFTS, 136, padding=3),
    builtin(_CONV, "decode, some accepted", _with_drafts, [0, 1, 1, 1, 0], convolution, _DECODE, 24),
    builtin(_CONV, "3 taps, decode", convolution, _DECODE, 37, 3),
    builtin(_DELTA, "three sequences", _with_drafts, [3, 1, 2], delta, _SMALL, 2, 4, 16, 8),
    builtin(_DELTA, "decode", delta, _DECODE, 4, 8, 128, 128),
    builtin(_DELTA, "decode, odd sizes", delta, _DECODE, 3, 3, 46, 37, index=torch.int64),
    builtin(_DELTA, "mixed and padded", delta, _MIXED, 1, 2, 128, 128, padding=21),
    builtin(_DELTA, "mixed, odd sizes", delta, _MIXED, 2, 6, 46, 37, index=torch.int64),
    builtin(_DELTA, "drafts", _with_drafts, _ACCEPTED, delta, _DRAFTS, 1, 2, 46, 37, padding=3, index=torch.int64),
    builtin(_DELTA, "decode, some accepted", _with_drafts, [0, 1, 1, 1, 0], delta, _DECODE, 1, 2, 128, 128),
    builtin(_DELTA, "head size 256", delta, [(70, 100)], 1, 1, 256, 48),
    builtin(_DELTA, "long", delta, [(1100, 1100)], 1, 3, 32, 16),
    builtin(_DELTA, "keys that are alike", _alike_keys, 64, 32),
    builtin(_DELTA, "keys that are alike, head size 128", _alike_keys, 128, 64),
    builtin(_DELTA, "many prompts", delta, [(2 + at % 5 * 9, 20 + 2 * at) for at in range(19)], 1, 1, 128, 64),
    builtin(_DELTA, "extreme values", _extremes, [(100, 130), (30, 30)]),
    builtin(_DELTA, "extreme values, decode", _extremes, [(1, 9)] * 12),
]
