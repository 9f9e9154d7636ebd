import math
from typing import Any

import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin

UNUSUAL_HEAD_SIZES = (46, 72, 80, 96, 192, 256, 512)


def attended(
    draw: Draw,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    keys: int,
    size: int,
    std: float = 1,
    **options: Any,
) -> Arguments:
    q, k = draw.normal(batch, heads, queries, size, std=std), draw.normal(batch, kv_heads, keys, size, std=std)
    return {"q": q, "k": k, "v": draw.normal(*k.shape), **options}


def _biased(draw: Draw) -> Arguments:
    return attended(draw, 2, 4, 2, 19, 19, 32, causal=True, mask=draw.normal(2, 4, 19, 19))


def _masked(draw: Draw, kind: str, mask_shape: tuple[int, int, int], *sizes: int, **options: Any) -> Arguments:
    """The mask hides a third of the keys, a run at the start, and all keys of its last row."""
    arguments = attended(draw, *sizes, **options)
    visible = draw.uniform(*mask_shape, arguments["k"].shape[2]) > 1 / 3
    visible[..., : visible.shape[-1] // 3] = visible[-1, -1, -1] = False
    hidden = -math.inf if kind == "added" else torch.finfo(draw.dtype).min
    return arguments | {
        "mask": visible if kind == "bool" else draw.normal(*visible.shape).masked_fill(~visible, hidden)
    }


def _token_major(draw: Draw) -> Arguments:
    q, k, v = draw.normal(2, 21, 8, 32).transpose(1, 2).split([4, 2, 2], dim=1)
    return {"q": q, "k": k, "v": v, "causal": True}


_OP = "flash_attention"

CASES = [
    builtin(_OP, "causal, with a bias", _biased),
    builtin(_OP, "causal, with an added mask", _masked, "added", (2, 4, 19), 2, 4, 2, 19, 19, 32, causal=True),
    builtin(_OP, "padding mask", _masked, "bool", (3, 1, 1), 3, 2, 2, 70, 150, 16),
    builtin(_OP, "mask for each query", _masked, "bool", (1, 1, 37), 2, 6, 2, 37, 41, 32, scale=-0.3),
    builtin(_OP, "decode, masked", _masked, "bool", (2, 1, 1), 2, 8, 2, 1, 1_500, 64),
    builtin(_OP, "decode, mask of lowest values", _masked, "lowest", (2, 1, 1), 2, 4, 2, 1, 700, 16, scale=0.0),
    builtin(_OP, "causal", attended, 2, 4, 2, 19, 19, 32, causal=True),
    builtin(_OP, "not causal, scaled", attended, 1, 2, 2, 70, 37, 64, scale=0.2),
    builtin(_OP, "negative scale", attended, 1, 2, 2, 20, 37, 32, causal=True, scale=-0.2),
    builtin(_OP, "zero scale", attended, 1, 2, 2, 20, 37, 32, causal=True, scale=0.0),
    builtin(_OP, "long prefill", attended, 1, 4, 1, 515, 515, 128, causal=True),
    builtin(_OP, "long, not causal", attended, 2, 2, 2, 256, 384, 64),
    builtin(_OP, "chunk after a prefix", attended, 1, 3, 1, 37, 150, 64, causal=True),
    builtin(_OP, "more queries than keys", attended, 1, 2, 1, 150, 9, 32, causal=True),
    builtin(_OP, "no keys", attended, 1, 2, 1, 5, 0, 32),
    builtin(_OP, "decode", attended, 3, 9, 3, 1, 21, 64, causal=True),
    builtin(_OP, "decode, long context", attended, 1, 8, 2, 1, 4_100, 128, causal=True),
    builtin(_OP, "decode, window in a long context", attended, 1, 8, 2, 1, 4_100, 64, causal=True, window=700),
    builtin(_OP, "few queries, long context", attended, 1, 4, 2, 3, 2_050, 64, causal=True),
    builtin(_OP, "window of 1", attended, 1, 2, 1, 40, 40, 32, causal=True, window=1),
    builtin(_OP, "window skips whole tiles", attended, 1, 2, 1, 300, 420, 16, causal=True, window=70),
    builtin(_OP, "window past 32 bits", attended, 1, 2, 1, 40, 40, 32, causal=True, window=2**40),
    builtin(_OP, "28 heads over 4", attended, 1, 28, 4, 33, 33, 64, causal=True),
    builtin(_OP, "scores beyond float16", attended, 1, 2, 1, 40, 40, 64, std=200, causal=True),
    builtin(_OP, "token-major views", _token_major),
    *(builtin(_OP, f"head size {size}", attended, 1, 2, 1, 35, 70, size, causal=True) for size in UNUSUAL_HEAD_SIZES),
]
