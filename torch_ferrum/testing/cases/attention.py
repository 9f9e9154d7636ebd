import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ferrum.testing.case import Arguments, Case, Draw, builtin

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
    value_size: int | None = None,
    **options: Any,
) -> Arguments:
    q, k = draw.normal(batch, heads, queries, size, std=std), draw.normal(batch, kv_heads, keys, size, std=std)
    return {"q": q, "k": k, "v": draw.normal(*k.shape[:3], value_size or size), **options}


def boundaries(counts: Sequence[int], index: torch.dtype) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=index)


def packed(
    draw: Draw,
    sequences: Sequence[tuple[int, int]],
    heads: int,
    kv_heads: int,
    size: int,
    padding: int = 0,
    value_size: int | None = None,
    index: torch.dtype = torch.int32,
    **options: Any,
) -> Arguments:
    """Each sequence is (queries, keys). Padding follows both, and its keys and values are NaN."""
    cu_seqlens_q, cu_seqlens_k = (boundaries([each[axis] for each in sequences], index) for axis in range(2))
    tokens, keys = int(cu_seqlens_q[-1]), int(cu_seqlens_k[-1])
    k, v = (draw.normal(keys + padding, kv_heads, width) for width in (size, value_size or size))
    k[keys:] = v[keys:] = math.nan
    q = draw.normal(tokens + padding, heads, size)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, **options}


def with_sinks(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    """Sinks in q's dtype, large enough to matter beside hundreds of keys."""
    arguments = build(draw, *sizes, **options)
    if "qkv" in arguments:
        heads = arguments["qkv"].shape[1] - 2 * arguments["k_cache"].shape[2]
    else:
        heads = arguments["q"].shape[1]
    return arguments | {"sinks": draw.normal(heads, mean=3, std=2)}


def with_extreme_sinks(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    """In float32. One is absent, one outweighs every key beyond float32's range, and one is as far below."""
    arguments = with_sinks(draw, build, *sizes, **options)
    sinks = arguments["sinks"].float()
    sinks[:3] = torch.tensor([-math.inf, 200, -200])
    return arguments | {"sinks": sinks}


def with_huge_logits(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    """Each head's are larger, from below 2^28 to far above. The scores are whole numbers, so that many keys tie."""
    arguments = build(draw, *sizes, **{"scale": 1.3e6} | options)
    queries, keys = arguments.get("q"), [arguments["k" if "k" in arguments else "k_cache"]]
    if queries is None:
        kv_heads = keys[0].shape[2]
        queries, keys = arguments["qkv"][:, : -2 * kv_heads], [*keys, arguments["qkv"][:, -2 * kv_heads : -kv_heads]]
    for each in keys:
        each.round_().clamp_(-1, 1)[..., 2:] *= 0
    for head, each in enumerate(queries.unbind(1)):
        each.mul_(3).round_().mul_(16 ** (head % 4))
    return arguments


def with_and_without_lse(op: str, name: str, *args: Any, **options: Any) -> list[Case]:
    return [builtin(overload, name, *args, **options) for overload in (op, f"{op}.lse")]


def halves(draw: Draw, *shape: int, spread: float = 2) -> Arguments:
    """The two results that `merge_attention` takes."""
    outs = {f"out_{side}": draw.normal(*shape) for side in "ab"}
    return outs | {f"lse_{side}": draw.uniform(*shape[:-1], low=-spread, high=spread) for side in "ab"}


def _empty_halves(draw: Draw) -> Arguments:
    """Rows that saw no key on one side, the other or both, and hold NaN there."""
    arguments = halves(draw, 7, 3, 40)
    for side, rows in (("a", slice(0, 4)), ("b", slice(2, 6))):
        arguments[f"lse_{side}"][rows], arguments[f"out_{side}"][rows] = -math.inf, math.nan
    return arguments


def _token_major_halves(draw: Draw) -> Arguments:
    return {name: tensor.transpose(1, 2) for name, tensor in halves(draw, 2, 33, 4, 128).items()}


def _biased(draw: Draw, **options: Any) -> Arguments:
    return attended(draw, 2, 4, 2, 19, 19, 32, causal=True, mask=draw.normal(2, 4, 19, 19), **options)


def _masked(draw: Draw, kind: str, mask_shape: tuple[int, int, int], *sizes: int, **options: Any) -> Arguments:
    """The mask hides a third of the keys, a run at the start, and all keys of its last row."""
    arguments = attended(draw, *sizes, **options)
    visible = draw.uniform(*mask_shape, arguments["k"].shape[2]) > 1 / 3
    visible[..., : visible.shape[-1] // 3] = visible[-1, -1, -1] = False
    hidden = -math.inf if kind == "added" else torch.finfo(draw.dtype).min
    return arguments | {
        "mask": visible if kind == "bool" else draw.normal(*visible.shape).masked_fill(~visible, hidden)
    }


def _capped_large_scores(draw: Draw) -> Arguments:
    """Whole numbers sum exactly. The few scores near 0 would otherwise be all rounding error, and yet decide."""
    arguments = attended(draw, 1, 2, 1, 40, 40, 64, std=200, softcap=5.0)
    return arguments | {name: arguments[name].round() for name in "qk"}


def _huge_sinks(draw: Draw) -> Arguments:
    arguments = with_huge_logits(draw, attended, 1, 4, 2, 1, 600, 64, scale=-1e30)
    return arguments | {"sinks": torch.tensor([3.1e37, -3.1e37, 1.7e11, 7.7e35])}


def _token_major(draw: Draw) -> Arguments:
    q, k, v = draw.normal(2, 21, 8, 32).transpose(1, 2).split([4, 2, 2], dim=1)
    return {"q": q, "k": k, "v": v, "causal": True}


_OP, _LSE = "flash_attention", "flash_attention.lse"
_VARLEN, _VARLEN_LSE, _MERGE = "varlen_attention", "varlen_attention.lse", "merge_attention"
_PACKED = [(1, 40), (19, 19), (0, 7), (5, 37), (1, 1)]
_LOPSIDED = [(30, 4), (3, 0), (0, 0), (2, 9)]
_LONG = [(1, 2_100), (260, 260), (1, 3), (70, 600)]
NARROWER_VALUES = ((48, 20), (192, 128), (576, 512))

CASES = [
    *with_and_without_lse(_OP, "sinks, softcap and a bias", with_sinks, _biased, softcap=2.0),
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
    builtin(_LSE, "huge logits", with_huge_logits, attended, 1, 4, 2, 70, 300, 64, causal=True),
    builtin(_LSE, "huge logits and sinks", _huge_sinks),
    builtin(_OP, "token-major views", _token_major),
    *(builtin(_OP, f"head size {size}", attended, 1, 2, 1, 35, 70, size, causal=True) for size in UNUSUAL_HEAD_SIZES),
    *with_and_without_lse(_OP, "sinks, long prefill", with_sinks, attended, 1, 4, 1, 515, 515, 128, causal=True),
    builtin(_OP, "softcap, long prefill", attended, 1, 4, 1, 300, 300, 128, causal=True, softcap=1.5),
    builtin(_OP, "softcap far above the scores", attended, 1, 2, 1, 40, 40, 32, softcap=1e4),
    builtin(_OP, "softcap, scores beyond float16", _capped_large_scores),
    builtin(
        _OP, "softcap, negative scale, masked", _masked, "bool", (2, 1, 1), 2, 2, 1, 2, 90, 16, scale=-1.0, softcap=2.0
    ),
    builtin(_LSE, "long, not causal", attended, 2, 2, 2, 256, 384, 64),
    builtin(_LSE, "more queries than keys", attended, 1, 2, 1, 150, 9, 32, causal=True),
    builtin(_LSE, "no keys", attended, 1, 2, 1, 5, 0, 32),
    builtin(_LSE, "padding mask", _masked, "bool", (3, 1, 1), 3, 2, 2, 70, 150, 16),
    builtin(_LSE, "extreme sinks", with_extreme_sinks, attended, 1, 4, 2, 30, 9, 32, causal=True),
    builtin(_LSE, "sinks, decode, long context", with_sinks, attended, 1, 8, 2, 1, 4_100, 128, softcap=3.0),
    *(
        builtin(
            _LSE,
            f"{queries} queries, keys of {size}, values of {narrower}",
            attended,
            1,
            2,
            1,
            queries,
            70,
            size,
            value_size=narrower,
            causal=True,
        )
        for size, narrower in NARROWER_VALUES
        for queries in (1, 35)
    ),
    *with_and_without_lse(
        _VARLEN, "sinks and softcap", with_sinks, packed, _PACKED, 4, 2, 32, causal=True, softcap=2.0
    ),
    builtin(_VARLEN, "not causal", packed, _PACKED, 4, 2, 32, scale=0.3),
    builtin(_VARLEN, "mixed and long", packed, _LONG, 8, 2, 128, causal=True),
    builtin(_VARLEN, "long, not causal", packed, [(300, 300), (129, 129), (64, 700)], 2, 2, 64),
    builtin(
        _VARLEN, "many short sequences", packed, [(n % 5 + 1, n % 5 + 1) for n in range(140)], 2, 1, 16, causal=True
    ),
    builtin(_VARLEN, "window", packed, _PACKED, 4, 2, 32, causal=True, window=6),
    builtin(
        _VARLEN, "window on both sides", packed, [(300, 300), (40, 90)], 2, 1, 16, causal=True, window=70, lookahead=50
    ),
    builtin(_VARLEN, "lookahead past 32 bits", packed, _PACKED, 4, 2, 32, causal=True, window=9, lookahead=2**63 - 1),
    builtin(_VARLEN, "28 heads over 4, head size 46", packed, _PACKED, 28, 4, 46, causal=True),
    builtin(_VARLEN_LSE, "padded, int64", packed, _PACKED, 4, 2, 32, padding=40, index=torch.int64, causal=True),
    builtin(_VARLEN_LSE, "more queries than keys", packed, _LOPSIDED, 2, 1, 32, causal=True),
    builtin(
        _VARLEN_LSE,
        "more queries than keys, lookahead",
        packed,
        _LOPSIDED,
        2,
        1,
        32,
        causal=True,
        window=2,
        lookahead=5,
    ),
    builtin(_VARLEN_LSE, "no keys", packed, [(3, 0)], 2, 1, 32),
    builtin(_VARLEN_LSE, "no sequences", packed, [], 4, 2, 32, padding=3),
    builtin(_VARLEN_LSE, "extreme sinks, padded", with_extreme_sinks, packed, _LOPSIDED, 4, 2, 32, padding=2),
    builtin(_VARLEN_LSE, "one query each, long context", packed, [(1, 4_100), (1, 5)], 8, 2, 128),
    *(
        builtin(
            _VARLEN,
            f"keys of {size}, values of {narrower}",
            packed,
            [(1, 20), (18, 35)],
            2,
            1,
            size,
            value_size=narrower,
        )
        for size, narrower in NARROWER_VALUES
    ),
    builtin(_MERGE, "packed", halves, 5, 4, 32),
    builtin(_MERGE, "batched, head size 46", halves, 2, 3, 5, 46),
    builtin(_MERGE, "token-major", _token_major_halves),
    builtin(_MERGE, "far apart, head size 512", halves, 9, 2, 512, spread=300),
    builtin(_MERGE, "rows that saw nothing", _empty_halves),
]
