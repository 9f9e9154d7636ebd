import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases.attention import UNUSUAL_HEAD_SIZES
from torch_ferrum.testing.cases.kv_cache import HEAD_MAJOR, TOKEN_MAJOR, TOKENS_LAST, caches
from torch_ferrum.testing.cases.rope import NORMS, cos_sin, head_norms


def _pages(
    draw: Draw,
    lengths: Sequence[int],
    kv_heads: int,
    size: int,
    *,
    unwritten: int = 0,
    block_size: int = 16,
    order: tuple[int, ...] = TOKEN_MAJOR,
    index: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """Sequences on shuffled blocks. Free slots, each sequence's last `unwritten` too, are NaN; free entries are -1."""
    counts = [math.ceil(length / block_size) for length in lengths]
    blocks = draw.permutation(sum(counts) + 1)
    table = torch.full((len(lengths), max(counts, default=0) + 1), -1, dtype=index)
    free = torch.ones(len(blocks), block_size, dtype=torch.bool)
    for row, owned, length in zip(table, blocks[1:].split(counts), lengths, strict=True):
        row[: len(owned)] = owned
        free[owned] = torch.arange(len(owned) * block_size).view(-1, block_size) >= length - unwritten
    arguments = caches(draw, (len(blocks), block_size, kv_heads, size), order)
    for cache in arguments.values():
        cache[free] = math.nan
    return arguments | {"block_table": table, "seq_lens": torch.tensor(lengths, dtype=index)} | options


def paged(
    draw: Draw,
    sequences: Sequence[tuple[int, int]],
    heads: int,
    kv_heads: int,
    size: int,
    padding: int = 0,
    **options: Any,
) -> Arguments:
    """Each sequence is (queries, length)."""
    arguments = _pages(draw, [length for _, length in sequences], kv_heads, size, **options)
    starts = [0, *itertools.accumulate(queries for queries, _ in sequences)]
    cu_seqlens_q = torch.tensor(starts, dtype=arguments["seq_lens"].dtype)
    return {"q": draw.normal(starts[-1] + padding, heads, size), "cu_seqlens_q": cu_seqlens_q} | arguments


def decoded(
    draw: Draw,
    lengths: Sequence[int],
    heads: int,
    kv_heads: int,
    size: int,
    *norms: str,
    turned: int | None = None,
    **options: Any,
) -> Arguments:
    return {
        "qkv": draw.normal(len(lengths), heads + 2 * kv_heads, size),
        "cos_sin": cos_sin(max([1, *lengths]), size if turned is None else turned),
        **_pages(draw, lengths, kv_heads, size, unwritten=1, **options),
        **head_norms(draw, size, norms),
    }


def _large_scores(draw: Draw) -> Arguments:
    arguments = paged(draw, _MIXED, 4, 2, 32)
    return arguments | {name: arguments[name] * 200 for name in ("q", "k_cache")}


def _decoding(*lengths: int) -> list[tuple[int, int]]:
    return [(1, length) for length in lengths]


_MIXED = [(1, 40), (19, 19), (0, 7), (5, 37), (1, 1)]
_PAGED, _DECODE = "paged_attention", "decode_attention"

CASES = [
    builtin(_PAGED, "mixed", paged, _MIXED, 4, 2, 32),
    builtin(_PAGED, "mixed, padded, int64", paged, _MIXED, 4, 2, 32, padding=70, scale=0.3, index=torch.int64),
    builtin(_PAGED, "mixed and long", paged, [(1, 2_100), (260, 260), (1, 3), (70, 600)], 8, 2, 128, order=HEAD_MAJOR),
    builtin(_PAGED, "prefill", paged, [(515, 515)], 9, 3, 64),
    builtin(_PAGED, "decode", paged, _decoding(1, 16, 17, 33), 9, 3, 16),
    builtin(_PAGED, "decode, large batch", paged, _decoding(*range(1, 140, 2)), 4, 2, 64),
    builtin(_PAGED, "decode, long context", paged, _decoding(4_100, 5), 8, 2, 128),
    builtin(_PAGED, "decode, window in a long context", paged, _decoding(4_100, 5), 8, 2, 128, window=700),
    builtin(_PAGED, "as many tokens as sequences", paged, [(0, 9), (3, 20), (0, 0), (1, 5)], 4, 2, 32),
    builtin(_PAGED, "nothing visible", paged, [(1, 0), (1, 9), (1, 0)], 4, 2, 32),
    builtin(_PAGED, "no sequences", paged, [], 4, 2, 32, padding=3),
    builtin(_PAGED, "window", paged, _MIXED, 4, 2, 32, window=6),
    builtin(_PAGED, "window skips whole tiles", paged, [(200, 420), (1, 300)], 2, 1, 16, window=70),
    builtin(_PAGED, "window past 32 bits", paged, _MIXED, 4, 2, 32, window=2**40),
    *(builtin(_PAGED, f"block size {size}", paged, _MIXED, 2, 1, 32, block_size=size) for size in (1, 5, 48, 256)),
    builtin(_PAGED, "tokens last", paged, _MIXED, 4, 2, 32, order=TOKENS_LAST),
    builtin(_PAGED, "28 heads over 4", paged, _MIXED, 28, 4, 64),
    builtin(_PAGED, "71 heads over 1", paged, [(1, 40), (3, 20)], 71, 1, 64),
    builtin(_PAGED, "scores beyond float16", _large_scores),
    *(builtin(_PAGED, f"head size {size}", paged, [(1, 20), (18, 35)], 2, 1, size) for size in UNUSUAL_HEAD_SIZES),
    builtin(_DECODE, "norms", decoded, [1, 16, 17, 40], 4, 2, 32, *NORMS, eps=0.5),
    builtin(_DECODE, "one sequence", decoded, [21], 9, 3, 64, order=HEAD_MAJOR),
    builtin(_DECODE, "padding rows, int64", decoded, [0, 9, 0], 4, 4, 32, scale=0.3, index=torch.int64),
    builtin(_DECODE, "large batch", decoded, range(140), 4, 2, 64),
    builtin(_DECODE, "long context", decoded, [4_097, 5, 0, 1_024], 8, 2, 128, *NORMS, order=HEAD_MAJOR),
    builtin(_DECODE, "window in a long context", decoded, [4_100, 5], 8, 2, 64, window=700),
    builtin(_DECODE, "split context", decoded, [530], 2, 1, 16),
    builtin(_DECODE, "window of 1", decoded, [1, 40], 4, 2, 32, window=1),
    builtin(
        _DECODE, "interleaved, block size 5", decoded, [5, 6, 33], 4, 2, 32, "q_norm", interleaved=True, block_size=5
    ),
    builtin(_DECODE, "partial, head size 80", decoded, [3, 20], 3, 1, 80, "k_norm", turned=20),
    builtin(_DECODE, "partial and interleaved", decoded, [3, 20], 3, 1, 47, *NORMS, turned=22, interleaved=True),
    builtin(_DECODE, "tokens last", decoded, [3, 20], 4, 2, 32, order=TOKENS_LAST),
    builtin(_DECODE, "28 heads over 4", decoded, [3, 70], 28, 4, 128),
    builtin(_DECODE, "71 heads over 1", decoded, [3, 70], 71, 1, 64),
    *(builtin(_DECODE, f"head size {size}", decoded, [3, 35], 2, 1, size) for size in (46, 96, 256, 512)),
]
