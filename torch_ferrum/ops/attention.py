"""Attention over dense keys and values."""

import math

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import check_head_size


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`softmax(q @ k.T * scale) @ v` on `[B, H, T, D]`, in memory linear in T. `scale` defaults to `D ** -0.5`.

    k and v may have fewer heads, each shared by a group of query heads. `causal` aligns the last query with the last
    key. `window` needs `causal` and counts visible keys, the query's own included. A query with no key gives zeros.

    `mask [B or 1, H or 1, T or 1, keys]` hides further keys where it is False, or is added to the scaled scores if it
    has q's dtype. The result lies in memory as `[B, T, H, D]`, so merging its heads copies nothing.
    """
    return _flash_attention(q, k, v, causal, scale, window, mask)


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None, mask: Tensor | None = None
) -> Tensor:
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    hidden = (distance < 0) & causal
    if window is not None:
        hidden = hidden | (distance >= window)
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask == -math.inf)
    blind = hidden.all(-1, keepdim=True)
    scores = (q * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.repeat_interleave(group, 1).mT
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask.masked_fill(hidden, 0)
    weights = scores.masked_fill(hidden & ~blind, -math.inf).softmax(-1).masked_fill(blind, 0)
    return weights @ v.repeat_interleave(group, 1)


def check_options(name: str, heads: int, kv_heads: int, scale: float | None, window: int | None) -> None:
    need = f"have a head count that divides the {heads} query heads"
    checks.require(kv_heads > 0 and heads % kv_heads == 0, name, need, kv_heads)
    checks.require(scale is None or -math.inf < scale < math.inf, "scale", "be finite", scale)
    checks.require(window is None or window > 0, "window", "be positive", window)


def _check(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None, mask: Tensor | None
) -> Tensor:
    checks.tensor("q", q, ("B", "H", "T", "D"), *checks.FLOATS)
    check_head_size("q", q)
    checks.tensor("k", k, (q.shape[0], "kv_heads", "keys", q.shape[3]), q.dtype)
    checks.tensor("v", v, k.shape, q.dtype)
    check_options("k", q.shape[1], k.shape[1], scale, window)
    checks.require(causal or window is None, "causal", "be True when there is a window", causal)
    checks.tensor("mask", mask, ("B or 1", "H or 1", "T or 1", k.shape[2]), torch.bool, q.dtype)
    if mask is not None:
        fits = all(size == wanted or size == 1 for size, wanted in zip(mask.shape[:3], q.shape, strict=False))
        checks.require(fits, "mask", f"broadcast over {list(q.shape[:3])} queries", mask.shape)
    return torch.empty_permuted(q.shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device)


_flash_attention = define(
    "flash_attention(Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, "
    "SymInt? window=None, Tensor? mask=None) -> Tensor",
    _check,
    attention_reference,
    dict.fromkeys(("q", "k", "v", "mask"), layout.vectors),
    differentiable=True,
)
