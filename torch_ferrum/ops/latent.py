"""The steps around `paged_attention` in multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import check_head_size, rotate


def head_gemm(x: Tensor, weight: Tensor, constant_weight: bool = False) -> Tensor:
    """Multiplies each head of `x [tokens, H, K]` by the transpose of its own matrix in `weight [H, N, K]`.

    `constant_weight` is as in `gemm`.
    """
    return _head_gemm(x, weight, constant_weight)


def latent_append(
    q: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norm_weight: Tensor,
    cache: Tensor,
    slots: Tensor,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Tensor:
    """Caches `latents [tokens, L + R]`, with an RMS norm over the first L elements and RoPE on the rest.

    Returns the queries that match: `q [tokens, H, L]`, followed by `q_rope [tokens, H, R]` after RoPE. The cache is
    `[blocks, block_size, L + R]`. Positions are as in `qk_norm_rope`, and slots as in `kv_cache_append`.
    """
    return _latent_append(q, q_rope, latents, positions, cos_sin, norm_weight, cache, slots, eps, interleaved)


def _append_reference(
    q: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norm_weight: Tensor,
    cache: Tensor,
    slots: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    angles, (latent, key) = cos_sin[positions], latents.split([q.shape[2], q_rope.shape[2]], 1)
    entries = [rms_norm_reference(latent, norm_weight, eps), rotate(key[:, None], angles, interleaved)[:, 0]]
    real = slots != -1
    cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = torch.cat(entries, 1)[real]
    return torch.cat([q, rotate(q_rope, angles, interleaved)], 2)


def _check_head_gemm(x: Tensor, weight: Tensor, constant_weight: bool) -> Tensor:
    checks.tensor("x", x, ("tokens", "H", "K"), *checks.FLOATS)
    checks.tensor("weight", weight, (x.shape[1], "N", x.shape[2]), x.dtype)
    return x.new_empty((*x.shape[:2], weight.shape[1]))


def _check_append(
    q: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norm_weight: Tensor,
    cache: Tensor,
    slots: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    checks.tensor("q", q, ("tokens", "H", "L"), *checks.FLOATS)
    check_head_size("q", q)
    tokens, heads, rank = q.shape
    checks.require(heads > 0, "q", "have a head", q.shape)
    checks.tensor("q_rope", q_rope, (tokens, heads, "R"), q.dtype)
    check_head_size("q_rope", q_rope)
    turned = q_rope.shape[2]
    checks.require(turned % 2 == 0, "q_rope", "have an even head size", q_rope.shape)
    checks.tensor("latents", latents, (tokens, rank + turned), q.dtype)
    checks.tensor("positions", positions, (tokens,), *checks.INDICES)
    checks.tensor("cos_sin", cos_sin, ("positions", turned), torch.float32)
    checks.norm_weight("norm_weight", norm_weight, q)
    checks.tensor("cache", cache, ("blocks", "block_size", rank + turned), q.dtype)
    checks.require(cache.shape[1] > 0, "cache", "have a positive block size", cache.shape)
    checks.tensor("slots", slots, (tokens,), *checks.INDICES)
    checks.epsilon(eps)
    return q.new_empty((tokens, heads, rank + turned))


_head_gemm = define(
    "head_gemm(Tensor x, Tensor weight, bool constant_weight=False) -> Tensor",
    _check_head_gemm,
    lambda x, weight, constant_weight=False: torch.einsum("thk,hnk->thn", x, weight),
    {"x": layout.vectors, "weight": layout.strided},
    differentiable=True,
)
_latent_append = define(
    "latent_append(Tensor q, Tensor q_rope, Tensor latents, Tensor positions, Tensor cos_sin, Tensor norm_weight, "
    "Tensor(a!) cache, Tensor slots, float eps=1e-6, bool interleaved=False) -> Tensor",
    _check_append,
    _append_reference,
    dict.fromkeys(("q_rope", "latents", "cache"), layout.vectors),
)
