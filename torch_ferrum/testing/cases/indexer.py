import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases.attention import boundaries
from torch_ferrum.testing.cases.norm import float32_norms
from torch_ferrum.testing.cases.rope import NORMS, cos_sin, head_norms

Sequences = Sequence[tuple[int, int]]
"""The new tokens and the length of each."""


def _table(draw: Draw, sequences: Sequences, block_size: int) -> Tensor:
    """Shuffled blocks, of which number 0 stays free. Free entries are -1."""
    counts = [math.ceil(length / block_size) for _, length in sequences]
    table = torch.full((len(counts), max(counts) + 1), -1)
    for row, owned in zip(table, (draw.permutation(sum(counts)) + 1).split(counts), strict=True):
        row[: len(owned)] = owned
    return table


def appended(
    draw: Draw,
    sequences: Sequences,
    heads: int,
    size: int,
    turned: int,
    ratio: int = 4,
    padding: int = 0,
    index: torch.dtype = torch.int32,
    **options: float,
) -> Arguments:
    """The slots of the new keys hold NaN."""
    block_size = 2 * ratio
    table = _table(draw, sequences, block_size)
    positions = [torch.arange(length - count, length) for count, length in sequences]
    slots = torch.cat(
        [row[at // block_size] * block_size + at % block_size for row, at in zip(table, positions, strict=True)]
    )
    keys = draw.normal(int(table.max()) + 2, block_size, size)
    keys.flatten(0, 1)[slots] = math.nan
    return {
        "qk": draw.normal(len(slots) + padding, heads + 1, size),
        "positions": torch.cat([*positions, torch.zeros(padding)]).to(index),
        "cos_sin": cos_sin(max(length for _, length in sequences) + 1, turned),
        **head_norms(draw, size, NORMS),
        "keys": keys,
        "pooled": draw.normal(len(keys), 2, size),
        "slots": torch.cat([slots, torch.full((padding,), -1)]).to(index),
        **options,
    }


def selected(
    draw: Draw,
    sequences: Sequences,
    heads: int,
    size: int,
    top_k: int,
    ratio: int = 4,
    levels: int = 9,
    padding: int = 0,
    index: torch.dtype = torch.int32,
) -> Arguments:
    """Small integers, whose scores are exact and may tie. The groups that are not whole hold NaN."""
    per_block, cu_seqlens_q = 4, boundaries([count for count, _ in sequences], index)
    table = _table(draw, sequences, per_block * ratio)
    pooled = torch.full((int(table.max()) + 2, per_block, size), math.nan, dtype=draw.dtype)
    for row, (_, length) in zip(table, sequences, strict=True):
        groups = torch.arange(length // ratio)
        keys = draw.integers(len(groups), size, low=-levels, high=levels + 1, dtype=draw.dtype)
        pooled[row[groups // per_block], groups % per_block] = keys
    return {
        "q": draw.integers(
            int(cu_seqlens_q[-1]) + padding, heads, size, low=-levels, high=levels + 1, dtype=draw.dtype
        ),
        "pooled": pooled,
        "block_table": table.to(index),
        "cu_seqlens_q": cu_seqlens_q,
        "seq_lens": torch.tensor([length for _, length in sequences], dtype=index),
        "ratio": ratio,
        "top_k": top_k,
    }


_SMALL = [(3, 3), (1, 28), (6, 41)]
_MIXED = [(1, 80), (0, 0), (19, 19), (0, 50), (2, 2), (37, 131)]
_APPEND, _SELECT = "indexer_append", "indexer_select"

CASES = [
    builtin(_APPEND, "three sequences, eps matters", appended, _SMALL, 2, 24, 8, eps=3.0),
    builtin(_APPEND, "mixed and padded", float32_norms, appended, _MIXED, 4, 128, 64, padding=3),
    builtin(_APPEND, "16 heads of 256", appended, _SMALL, 16, 256, 64),
    builtin(_APPEND, "odd sizes", appended, _SMALL, 3, 37, 22, ratio=3, index=torch.int64),
    builtin(_APPEND, "groups of one", appended, _SMALL, 1, 16, 16, ratio=1),
    builtin(_SELECT, "three sequences", selected, _SMALL, 2, 24, 3),
    builtin(_SELECT, "mixed and padded", selected, _MIXED, 4, 32, 6, padding=3),
    builtin(_SELECT, "many ties, odd sizes", selected, _MIXED, 3, 5, 7, ratio=3, levels=1, index=torch.int64),
    builtin(_SELECT, "all scores are zero", selected, _SMALL, 1, 16, 2, levels=0),
    builtin(_SELECT, "16 heads of 256", selected, [(5, 700)], 16, 256, 64),
    builtin(_SELECT, "decode, long context", selected, [(1, 9), (1, 2051), (1, 2052), (1, 37_001)], 4, 128, 512),
]
