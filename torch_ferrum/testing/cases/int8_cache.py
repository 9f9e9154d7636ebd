"""The cases of the cache's ops, with int8 caches."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_ferrum.quant.heads import pack_heads
from torch_ferrum.testing.case import Arguments, Case, Draw, builtin
from torch_ferrum.testing.cases.attention import with_sinks
from torch_ferrum.testing.cases.kv_cache import HEAD_MAJOR, TOKENS_LAST, appended
from torch_ferrum.testing.cases.paged import decoded, paged
from torch_ferrum.testing.cases.rope import rotated_and_appended


def in_int8(draw: Draw, build: Callable[..., Arguments], *sizes: Any, **options: Any) -> Arguments:
    """Heads differ in size, and free slots get NaN scales. RoPE makes quarter turns, so new keys round one way only."""
    arguments = build(draw, *sizes, **options)
    for name in ("k_cache", "v_cache"):
        cache = arguments[name]
        packed = pack_heads(cache * draw.uniform(*cache.shape[:-1], 1, low=0.2, high=2))
        arguments[name] = torch.empty_permuted(packed.shape, cache.dim_order(), dtype=torch.int8).copy_(packed)
    if "cos_sin" in arguments:
        positions, turned = arguments["cos_sin"].shape
        angles = draw.integers(positions, turned // 2, high=4) * (torch.pi / 2)
        arguments["cos_sin"] = torch.cat([angles.cos(), angles.sin()], 1).round()
    return arguments


def _extreme_heads(draw: Draw) -> Arguments:
    """Zeros, the dtype's largest and smallest values, and ties."""
    arguments, limits = appended(draw, 5, 4, 2, 32), torch.finfo(draw.dtype)
    k, v = arguments["k"], arguments["v"]
    k[0, 0], k[0, 1, 5], k[1] = 0, -limits.max, k[1] * limits.tiny
    v[0] = torch.arange(32) - 15.5
    v[0, :, 0] = 127
    return arguments


def _padded_heads(draw: Draw, size: int) -> Arguments:
    """As `nn.PagedAttention` lays them out."""
    arguments = in_int8(draw, decoded, [300, 5, 64], 8, 2, size)
    padded = {name: F.pad(arguments[name].transpose(1, 2), (0, 4)) for name in ("k_cache", "v_cache")}
    return arguments | {name: cache[..., :-4].transpose(1, 2) for name, cache in padded.items()}


def _case(op: str, name: str, *args: Any, **options: Any) -> Case:
    return builtin(op, f"int8, {name}", in_int8, *args, **options)


_MIXED = [(1, 40), (19, 19), (0, 7), (5, 37), (1, 1)]
_APPEND, _PAGED, _DECODE = "kv_cache_append", "paged_attention", "decode_attention"

CASES = [
    _case(_APPEND, "head size 44", appended, 13, 5, 3, 44, exact=True),
    _case(_APPEND, "many tokens, head-major", appended, 300, 16, 2, 128, HEAD_MAJOR, exact=True),
    _case(_APPEND, "tokens last", appended, 13, 8, 2, 24, TOKENS_LAST, exact=True),
    _case(_APPEND, "extreme heads", _extreme_heads, exact=True),
    _case(_APPEND, "keys of 576, values of 20", appended, 5, 4, 2, 576, value_size=20, exact=True),
    _case("qkv_append", "head size 44", rotated_and_appended, 13, 6, 3, 44, block_size=5),
    _case(_PAGED, "mixed, block size 5", paged, _MIXED, 4, 2, 44, block_size=5, padding=3),
    _case(_PAGED, "mixed and long", paged, [(1, 2_100), (260, 260), (70, 600)], 8, 2, 128, order=HEAD_MAJOR),
    _case(_PAGED, "window, head size 512", paged, [(40, 110), (1, 90), (1, 0)], 2, 1, 512, window=37),
    _case(_PAGED, "decode", paged, [(1, 1), (1, 17), (1, 33)], 9, 3, 64),
    _case(
        _PAGED, "every option", with_sinks, paged, _MIXED, 4, 2, 48, value_size=20, softcap=2.0, window=9, lookahead=3
    ),
    _case(_PAGED, "keys of 576, values of 512", paged, [(1, 90), (18, 35)], 2, 1, 576, value_size=512),
    _case(_DECODE, "sinks and softcap", with_sinks, decoded, [1, 0, 17, 40], 4, 2, 32, softcap=2.0),
    _case(_DECODE, "padding rows", decoded, [1, 0, 17, 40], 4, 2, 32),
    _case(_DECODE, "long context", decoded, [4_097, 5, 1_024], 8, 2, 128, order=HEAD_MAJOR),
    _case(_DECODE, "window, partial, head size 80", decoded, [3, 70], 3, 1, 80, turned=20, window=30),
    *(builtin(_DECODE, f"int8, padded heads of {size}", _padded_heads, size) for size in (64, 128, 256, 512)),
]
