"""Rotary position embedding."""

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import define

MAX_HEAD_SIZE = 512


def qk_norm_rope(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    kv_heads: int,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `qkv [tokens, heads + 2 * kv_heads, D]` into q, k and v, and rotates q and k to their `positions`.

    `cos_sin [max positions, R]` is float32 and holds R / 2 cosines, then R / 2 sines. The first R <= D elements of a
    head turn, in pairs (i, i + R / 2), or (2i, 2i + 1) if `interleaved`. `q_norm` and `k_norm` are the weights `[D]`
    of an RMS norm over each head, applied first. A position outside the table raises or gives NaN in q and k.
    """
    return _qk_norm_rope(qkv, positions, cos_sin, kv_heads, q_norm, k_norm, eps, interleaved)


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos_sin.shape[-1] // 2
    cos, sin = cos_sin[:, None, :pairs], cos_sin[:, None, pairs:]
    turned, kept = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2).flatten(-2)
    return torch.cat([turned.to(x.dtype), kept], dim=-1)


def qk_norm_rope_reference(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    kv_heads: int,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    q = q if q_norm is None else rms_norm_reference(q, q_norm, eps)
    k = k if k_norm is None else rms_norm_reference(k, k_norm, eps)
    angles = cos_sin.index_select(0, positions)
    return _rotate(q, angles, interleaved), _rotate(k, angles, interleaved), v.clone()


def check_head_size(name: str, tensor: Tensor) -> None:
    checks.require(
        0 < tensor.shape[-1] <= MAX_HEAD_SIZE, name, f"have a head size of 1 to {MAX_HEAD_SIZE}", tensor.shape
    )


def check_qkv(
    qkv: Tensor, cos_sin: Tensor, kv_heads: int, q_norm: Tensor | None, k_norm: Tensor | None, eps: float
) -> int:
    """Returns the number of query heads."""
    checks.tensor("qkv", qkv, ("tokens", "heads + 2 * kv_heads", "D"), *checks.FLOATS)
    check_head_size("qkv", qkv)
    _, all_heads, size = qkv.shape
    checks.require(kv_heads > 0, "kv_heads", "be positive", kv_heads)
    checks.require(all_heads > 2 * kv_heads, "qkv", f"have more than 2 * {kv_heads} heads", qkv.shape)
    checks.tensor("cos_sin", cos_sin, ("positions", "R"), torch.float32)
    turned = cos_sin.shape[1]
    checks.require(turned % 2 == 0 and turned <= size, "cos_sin", f"have an even width up to {size}", cos_sin.shape)
    checks.norm_weight("q_norm", q_norm, qkv)
    checks.norm_weight("k_norm", k_norm, qkv)
    if q_norm is not None and k_norm is not None:
        checks.dtype_in("k_norm", k_norm, (q_norm.dtype,))
    checks.epsilon(eps)
    return all_heads - 2 * kv_heads


def _check(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    kv_heads: int,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, ...]:
    heads = check_qkv(qkv, cos_sin, kv_heads, q_norm, k_norm, eps)
    tokens, _, size = qkv.shape
    checks.tensor("positions", positions, (tokens,), *checks.INDICES)
    return tuple(qkv.new_empty((tokens, count, size)) for count in (heads, kv_heads, kv_heads))


_qk_norm_rope = define(
    "qk_norm_rope(Tensor qkv, Tensor positions, Tensor cos_sin, SymInt kv_heads, Tensor? q_norm=None, "
    "Tensor? k_norm=None, float eps=1e-6, bool interleaved=False) -> (Tensor, Tensor, Tensor)",
    _check,
    qk_norm_rope_reference,
    {"qkv": layout.vectors},
    differentiable=True,
)
