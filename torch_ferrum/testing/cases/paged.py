import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases.attention import (
    NARROWER_VALUES,
    UNUSUAL_HEAD_SIZES,
    boundaries,
    with_and_without_lse,
    with_extreme_sinks,
    with_huge_logits,
    with_sinks,
)
from torch_ferrum.testing.cases.kv_cache import HEAD_MAJOR, TOKEN_MAJOR, TOKENS_LAST, caches
from torch_ferrum.testing.cases.norm import float32_norms
from torch_ferrum.testing.cases.rope import HEAD_OPTIONS, NORMS, all_heads, cos_sin, head_norms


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
    value_size: int | None = None,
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
    arguments = caches(draw, (len(blocks), block_size, kv_heads, size), order, value_size)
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
    cu_seqlens_q = boundaries([queries for queries, _ in sequences], arguments["seq_lens"].dtype)
    return {"q": draw.normal(int(cu_seqlens_q[-1]) + padding, heads, size), "cu_seqlens_q": cu_seqlens_q} | arguments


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
        "qkv": draw.normal(len(lengths), all_heads(heads, kv_heads, options), size),
        "cos_sin": cos_sin(max([1, *lengths]), size if turned is None else turned),
        **_pages(draw, lengths, kv_heads, size, unwritten=int(options.get("parts") != "q"), **options),
        **head_norms(draw, size, norms),
    }


def _large_scores(draw: Draw) -> Arguments:
    arguments = paged(draw, _MIXED, 4, 2, 32)
    return arguments | {name: arguments[name] * 200 for name in ("q", "k_cache")}


def _latent(draw: Draw, sequences: Sequence[tuple[int, int]], heads: int) -> Arguments:
    """As in MLA, the values are the start of the keys."""
    arguments = paged(draw, sequences, heads, 1, 576, block_size=64, scale=192**-0.5)
    return arguments | {"v_cache": arguments["k_cache"][..., :512]}


def _decoding(*lengths: int) -> list[tuple[int, int]]:
    return [(1, length) for length in lengths]


_MIXED = [(1, 40), (19, 19), (0, 7), (5, 37), (1, 1)]
_LONG = [(1, 2_100), (260, 260), (1, 3), (70, 600)]
_CROWDED = [*_decoding(*range(0, 150, 3)), (40, 900), (0, 5), (1, 1_500), (2, 2)]
_PAGED, _LSE, _DECODE = "paged_attention", "paged_attention.lse", "decode_attention"

CASES = [
    *with_and_without_lse(_PAGED, "sinks and softcap", with_sinks, paged, _MIXED, 4, 2, 32, softcap=2.0),
    builtin(_PAGED, "mixed", paged, _MIXED, 4, 2, 32),
    builtin(_PAGED, "mixed, padded, int64", paged, _MIXED, 4, 2, 32, padding=70, scale=0.3, index=torch.int64),
    builtin(_PAGED, "mixed and long", paged, _LONG, 8, 2, 128, order=HEAD_MAJOR),
    *with_and_without_lse(_PAGED, "prompts among many decodes", with_sinks, paged, _CROWDED, 8, 4, 64, padding=1),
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
    builtin(_PAGED, "huge logits", with_huge_logits, paged, [(1, 300), (70, 90)], 4, 2, 64),
    *(builtin(_PAGED, f"head size {size}", paged, [(1, 20), (18, 35)], 2, 1, size) for size in UNUSUAL_HEAD_SIZES),
    builtin(_PAGED, "lookahead", paged, _MIXED, 4, 2, 32, lookahead=3),
    builtin(_PAGED, "window on both sides", paged, [(200, 420), (1, 300)], 2, 1, 16, window=70, lookahead=50),
    builtin(_PAGED, "not causal", paged, [(4, 700), (30, 4), (3, 0)], 4, 2, 32, lookahead=2**63 - 1),
    builtin(_PAGED, "few queries after a long context", paged, [(4, 4_100), (1, 30), (9, 1_500)], 8, 2, 64),
    builtin(_PAGED, "MLA, decode", _latent, _decoding(1, 70, 700), 16),
    builtin(_PAGED, "MLA, one token", _latent, _decoding(150), 20),
    builtin(_PAGED, "MLA, mixed", _latent, [(1, 20), (9, 70)], 3),
    builtin(_PAGED, "narrower values, tokens last", paged, _MIXED, 4, 2, 32, value_size=24, order=TOKENS_LAST),
    builtin(_LSE, "padded, nothing visible", paged, [(1, 0), (20, 9), (1, 0)], 4, 2, 32, padding=40),
    builtin(_LSE, "extreme sinks, padded", with_extreme_sinks, paged, [(1, 0), (20, 9)], 4, 2, 32, padding=2),
    builtin(_LSE, "sinks, mixed and long", with_sinks, paged, _LONG, 8, 2, 128, window=500),
    builtin(_LSE, "sinks, decode, long context", with_sinks, paged, _decoding(4_100, 5, 0), 8, 2, 64, softcap=3.0),
    *(
        builtin(
            _LSE, f"keys of {size}, values of {narrower}", paged, [(1, 20), (18, 35)], 2, 1, size, value_size=narrower
        )
        for size, narrower in NARROWER_VALUES
    ),
    builtin(_DECODE, "norms and sinks", with_sinks, decoded, [1, 16, 17, 40], 4, 2, 32, *NORMS, eps=0.5),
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
    builtin(_DECODE, "float32 norms", float32_norms, decoded, [1, 17], 4, 2, 128, *NORMS),
    builtin(_DECODE, "partial, head size 80", decoded, [3, 20], 3, 1, 80, "k_norm", turned=20),
    builtin(_DECODE, "partial and interleaved", decoded, [3, 20], 3, 1, 47, *NORMS, turned=22, interleaved=True),
    builtin(_DECODE, "no rotation", decoded, [3, 20], 4, 2, 32, turned=0),
    builtin(_DECODE, "huge logits", with_huge_logits, decoded, [1, 3, 5, 9, 20, 600], 4, 2, 64, turned=0),
    builtin(_DECODE, "tokens last", decoded, [3, 20], 4, 2, 32, order=TOKENS_LAST),
    builtin(_DECODE, "28 heads over 4", decoded, [3, 70], 28, 4, 128),
    builtin(_DECODE, "71 heads over 1", decoded, [3, 70], 71, 1, 64),
    *(builtin(_DECODE, f"head size {size}", decoded, [3, 35], 2, 1, size) for size in (46, 96, 256, 512)),
    *(builtin(_DECODE, name, decoded, [1, 17, 0, 300], 4, 2, 64, *NORMS, **own) for name, own in HEAD_OPTIONS.items()),
    builtin(_DECODE, "16 heads over 1 of 512", decoded, [700, 0, 33], 16, 1, 512, *NORMS, parts="qk", v_norm=True),
    builtin(_DECODE, "window, heads of 256", decoded, [300, 5], 4, 2, 256, *NORMS, window=100),
    builtin(_DECODE, "sinks and softcap", with_sinks, decoded, [1, 16, 0, 40], 4, 2, 32, softcap=2.0),
    builtin(_DECODE, "extreme sinks, split context", with_extreme_sinks, decoded, [1_100, 0], 8, 1, 64),
]
