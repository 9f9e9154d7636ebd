"""Attention over dense keys and values."""

import math

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import check_head_size


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None, window: int | None = None
) -> Tensor:
    """`softmax(q @ k.T * scale) @ v` on `[B, H, T, D]`, in memory linear in T. `scale` defaults to `D ** -0.5`.

    k and v may have fewer heads, each shared by a group of query heads. `causal` aligns the last query with the last
    key. `window` needs `causal` and counts visible keys, the query's own included. A query with no key gives zeros.
    """
    return _flash_attention(q, k, v, causal, scale, window)


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None
) -> Tensor:
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    hidden = (distance < 0) & causal
    if window is not None:
        hidden = hidden | (distance >= window)
    blind = hidden.all(-1, keepdim=True)
    scores = (q * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.repeat_interleave(group, 1).mT
    weights = scores.masked_fill(hidden & ~blind, -math.inf).softmax(-1).masked_fill(blind, 0)
    return weights @ v.repeat_interleave(group, 1)


def check_options(name: str, heads: int, kv_heads: int, scale: float | None, window: int | None) -> None:
    need = f"have a head count that divides the {heads} query heads"
    checks.require(kv_heads > 0 and heads % kv_heads == 0, name, need, kv_heads)
    checks.require(scale is None or -math.inf < scale < math.inf, "scale", "be finite", scale)
    checks.require(window is None or window > 0, "window", "be positive", window)


def _check(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None) -> Tensor:
    checks.tensor("q", q, ("B", "H", "T", "D"), *checks.FLOATS)
    check_head_size("q", q)
    checks.tensor("k", k, (q.shape[0], "kv_heads", "keys", q.shape[3]), q.dtype)
    checks.tensor("v", v, k.shape, q.dtype)
    check_options("k", q.shape[1], k.shape[1], scale, window)
    checks.require(causal or window is None, "causal", "be True when there is a window", causal)
    return q.new_empty(q.shape)


_flash_attention = define(
    "flash_attention(Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, "
    "SymInt? window=None) -> Tensor",
    _check,
    attention_reference,
    dict.fromkeys("qkv", layout.vectors),
    differentiable=True,
)
