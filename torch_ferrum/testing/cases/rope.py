from typing import Any

import torch
from torch import Tensor

from torch_ferrum.testing.case import Arguments, Case, Draw, builtin
from torch_ferrum.testing.cases.kv_cache import HEAD_MAJOR, TOKEN_MAJOR, TOKENS_LAST, appended
from torch_ferrum.testing.cases.norm import float32_norms


def cos_sin(positions: int, turned: int) -> Tensor:
    angles = torch.arange(positions)[:, None] * 10_000 ** (-torch.arange(0, turned, 2) / turned)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def head_norms(draw: Draw, size: int, names: tuple[str, ...]) -> Arguments:
    return {name: draw.normal(size, mean=1, std=0.3) for name in names}


def all_heads(heads: int, kv_heads: int, options: Arguments) -> int:
    return heads + (len(options.get("parts", "qkv")) - 1) * kv_heads


def rotated(
    draw: Draw,
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    *norms: str,
    turned: int | None = None,
    std: float = 1,
    index: torch.dtype = torch.int64,
    **options: Any,
) -> Arguments:
    return {
        "qkv": draw.normal(tokens, all_heads(heads, kv_heads, options), size, std=std),
        "positions": draw.integers(tokens, high=100, dtype=index),
        "cos_sin": cos_sin(100, size if turned is None else turned),
        "kv_heads": kv_heads,
        **head_norms(draw, size, norms),
        **options,
    }


def rotated_and_appended(
    draw: Draw,
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    *norms: str,
    block_size: int = 4,
    order: tuple[int, ...] = TOKEN_MAJOR,
    index: torch.dtype = torch.int64,
    **options: Any,
) -> Arguments:
    arguments = rotated(draw, tokens, heads, kv_heads, size, *norms, index=index, **options)
    arguments |= appended(draw, tokens, block_size, kv_heads, size, order, index)
    return {name: value for name, value in arguments.items() if name not in ("kv_heads", "k", "v")}


def _append_case(name: str, *args: Any, **options: Any) -> Case:
    return builtin("qkv_append", name, rotated_and_appended, *args, **options)


def _head_major(draw: Draw) -> Arguments:
    return rotated(draw, 5, 4, 2, 32) | {"qkv": draw.normal(8, 5, 40)[..., 3:35].transpose(0, 1)}


NORMS = ("q_norm", "k_norm")
HEAD_OPTIONS: dict[str, Arguments] = {
    "values from keys, normed": {"parts": "qk", "v_norm": True, "eps": 0.5},
    "only queries, which grow": {"parts": "q", "q_growth": 0.3, "q_growth_step": 8},
    "normed values, growing queries": {"v_norm": True, "q_growth": 0.1, "q_growth_step": 16},
}

CASES = [
    builtin("qk_norm_rope", "norms", rotated, 5, 4, 2, 32, *NORMS, eps=0.5),
    builtin("qk_norm_rope", "one token", rotated, 1, 9, 3, 64, index=torch.int32),
    builtin("qk_norm_rope", "many tokens, 28 heads over 4", rotated, 130, 28, 4, 128, *NORMS),
    builtin("qk_norm_rope", "interleaved", rotated, 5, 4, 4, 64, "q_norm", interleaved=True),
    builtin("qk_norm_rope", "partial", rotated, 5, 3, 1, 80, "k_norm", turned=20),
    builtin("qk_norm_rope", "partial and interleaved", rotated, 5, 3, 1, 47, *NORMS, turned=22, interleaved=True),
    builtin("qk_norm_rope", "float32 norms", float32_norms, rotated, 5, 4, 2, 32, *NORMS),
    builtin("qk_norm_rope", "nothing turns", rotated, 5, 2, 1, 16, *NORMS, turned=0),
    builtin("qk_norm_rope", "head size 46", rotated, 5, 2, 1, 46),
    builtin("qk_norm_rope", "head size 512", rotated, 3, 2, 1, 512, *NORMS),
    builtin("qk_norm_rope", "squares beyond float16", rotated, 5, 4, 2, 32, *NORMS, std=5000),
    builtin("qk_norm_rope", "head-major and padded", _head_major),
    *(builtin("qk_norm_rope", name, rotated, 5, 4, 2, 46, *NORMS, **each) for name, each in HEAD_OPTIONS.items()),
    _append_case("norms and padding", 5, 4, 2, 32, *NORMS, eps=0.5),
    _append_case("32 heads over 8", 40, 32, 8, 128, block_size=16, order=HEAD_MAJOR, index=torch.int32),
    _append_case("many wide heads", 3, 21, 7, 512, *NORMS, block_size=5),
    _append_case("partial and interleaved, tokens last", 7, 3, 1, 47, turned=22, interleaved=True, order=TOKENS_LAST),
    *(_append_case(name, 5, 4, 2, 46, *NORMS, **each) for name, each in HEAD_OPTIONS.items()),
]
