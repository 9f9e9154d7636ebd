"""Rotary position embedding."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, RopeOptions, Spec
from torch_ferrum.ops import backends, checks, layout
from torch_ferrum.ops.attention import MAX_HEAD_SIZE
from torch_ferrum.ops.kv_cache import CACHE_LAYOUTS, check_caches, head_size, kv_cache_append_reference
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.op import Op
from torch_ferrum.ops.registry import define

PARTS = ("qkv", "qk", "q")
HEAD_OPTIONS = 'str parts="qkv", bool v_norm=False, float q_growth=0.0, SymInt q_growth_step=1'


def qk_norm_rope(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    kv_heads: int,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    parts: str = "qkv",
    v_norm: bool = False,
    q_growth: float = 0.0,
    q_growth_step: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `qkv [tokens, heads + 2 * kv_heads, D]` into q, k and v, and rotates q and k to their `positions`.

    `cos_sin [max positions, R]` is float32 and holds R / 2 cosines, then R / 2 sines. The first R <= D elements of a
    head turn, in pairs (i, i + R / 2), or (2i, 2i + 1) if `interleaved`. `q_norm` and `k_norm` are the weights `[D]`
    of an RMS norm over each head, applied first. A position outside the table raises or gives NaN in q and k.

    `parts` says what `qkv` holds. With `"qk"`, the values are the keys before their norm, and with `"q"`, k and v have
    no heads. `v_norm` norms the values, without a weight. q is scaled by `1 + q_growth * log(1 + position //
    q_growth_step)`.
    """
    scalars = eps, interleaved, parts, v_norm, q_growth, q_growth_step
    return _qk_norm_rope(qkv, positions, cos_sin, kv_heads, q_norm, k_norm, *scalars)


def rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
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
    parts: str = "qkv",
    v_norm: bool = False,
    q_growth: float = 0.0,
    q_growth_step: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    heads = qkv.shape[1] - (len(parts) - 1) * kv_heads
    q, k, v = qkv[:, :heads], qkv[:, heads : heads + kv_heads], qkv[:, heads:][:, -kv_heads:]
    q = q if q_norm is None else rms_norm_reference(q, q_norm, eps)
    k = k if k_norm is None else rms_norm_reference(k, k_norm, eps)
    v = rms_norm_reference(v, None, eps) if v_norm else v.clone()
    angles = cos_sin.index_select(0, positions)
    q, k = rotate(q, angles, interleaved), rotate(k, angles, interleaved)
    if q_growth:
        q = q * (1 + q_growth * (positions // q_growth_step).to(angles.dtype).log1p()).to(q.dtype)[:, None, None]
    return q, k, v


def check_head_size(name: str, tensor: Tensor) -> None:
    checks.require(
        0 < tensor.shape[-1] <= MAX_HEAD_SIZE, name, f"have a head size of 1 to {MAX_HEAD_SIZE}", tensor.shape
    )


def check_qkv(
    qkv: Tensor, cos_sin: Tensor, kv_heads: int, q_norm: Tensor | None, k_norm: Tensor | None, options: RopeOptions
) -> int:
    """Returns the number of query heads."""
    checks.tensor("qkv", qkv, ("tokens", "heads + 2 * kv_heads", "D"), *checks.FLOATS)
    check_head_size("qkv", qkv)
    _, all_heads, size = qkv.shape
    checks.require(kv_heads > 0, "kv_heads", "be positive", kv_heads)
    checks.one_of("parts", options.parts, PARTS)
    heads = all_heads - options.kv_parts * kv_heads
    checks.require(heads > 0, "qkv", f"have more than {options.kv_parts} * {kv_heads} heads", qkv.shape)
    checks.tensor("cos_sin", cos_sin, ("positions", "R"), torch.float32)
    turned = cos_sin.shape[1]
    checks.require(turned % 2 == 0 and turned <= size, "cos_sin", f"have an even width up to {size}", cos_sin.shape)
    checks.norm_weight("q_norm", q_norm, qkv)
    checks.norm_weight("k_norm", k_norm, qkv)
    if q_norm is not None and k_norm is not None:
        checks.dtype_in("k_norm", k_norm, (q_norm.dtype,))
    checks.epsilon(options.eps)
    checks.require(math.isfinite(options.q_growth), "q_growth", "be finite", options.q_growth)
    step = options.q_growth_step
    checks.require(0 < step < 2**31, "q_growth_step", "be positive and below 2 ** 31", step)
    return heads


def _check(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    kv_heads: int,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    *scalars: Any,
) -> tuple[Tensor, ...]:
    options = RopeOptions(*scalars)
    heads = check_qkv(qkv, cos_sin, kv_heads, q_norm, k_norm, options)
    kv_heads = kv_heads if options.kv_parts else 0
    tokens, _, size = qkv.shape
    checks.tensor("positions", positions, (tokens,), *checks.INDICES)
    return tuple(qkv.new_empty((tokens, count, size)) for count in (heads, kv_heads, kv_heads))


_qk_norm_rope = define(
    "qk_norm_rope(Tensor qkv, Tensor positions, Tensor cos_sin, SymInt kv_heads, Tensor? q_norm=None, "
    f"Tensor? k_norm=None, float eps=1e-6, bool interleaved=False, {HEAD_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _check,
    qk_norm_rope_reference,
    {"qkv": layout.vectors},
    differentiable=True,
)


def qkv_append(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    parts: str = "qkv",
    v_norm: bool = False,
    q_growth: float = 0.0,
    q_growth_step: int = 1,
) -> Tensor:
    """`qk_norm_rope` and `kv_cache_append` at once. Returns q. With `parts="q"`, nothing is appended."""
    scalars = eps, interleaved, parts, v_norm, q_growth, q_growth_step
    return _qkv_append(qkv, positions, cos_sin, k_cache, v_cache, slots, q_norm, k_norm, *scalars)


def qkv_append_reference(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *options: Any
) -> Tensor:
    q, k, v = qk_norm_rope_reference(qkv, positions, cos_sin, k_cache.shape[2], *options)
    if k.shape[1]:
        kv_cache_append_reference(k, v, k_cache, v_cache, slots)
    return q


def check_qkv_caches(qkv: Tensor, k_cache: Tensor, v_cache: Tensor) -> int:
    """Returns the number of KV heads."""
    checks.tensor("k_cache", k_cache, ("blocks", "block_size", "kv_heads", "D"), *checks.FLOATS, torch.int8)
    kv_heads, size = k_cache.shape[2], head_size(k_cache)
    dtypes = checks.FLOATS if k_cache.dtype == torch.int8 else (k_cache.dtype,)
    checks.tensor("qkv", qkv, ("tokens", "heads + 2 * kv_heads", size), *dtypes)
    check_caches(k_cache, v_cache, kv_heads, size, qkv.dtype)
    checks.tensor("v_cache", v_cache, k_cache.shape, k_cache.dtype)
    return kv_heads


def _check_append(
    qkv: Tensor, positions: Tensor, cos_sin: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *options: Any
) -> Tensor:
    kv_heads = check_qkv_caches(qkv, k_cache, v_cache)
    checks.tensor("slots", slots, qkv.shape[:1], *checks.INDICES)
    return _check(qkv, positions, cos_sin, kv_heads, *options)[0]


def _in_two_launches(
    q: Spec, qkv: Spec, positions: Spec, cos_sin: Spec, k_cache: Spec, v_cache: Spec, slots: Spec, *options: Any
) -> Launch:
    kv_heads, appends = k_cache.shape[2], qkv.shape[1] > q.shape[1]
    new = Spec.dense((q.shape[0], kv_heads * appends, q.shape[2]), q.dtype, q.device)
    rotate = backends.module(q.device, "rope").qk_norm_rope(q, new, new, qkv, positions, cos_sin, kv_heads, *options)
    append = appends and backends.module(q.device, "kv_cache").kv_cache_append(new, new, k_cache, v_cache, slots)
    allocate = new.allocator()

    def run(q: Tensor, qkv: Tensor, positions: Tensor, cos_sin: Tensor, *rest: Tensor | None) -> None:
        k_cache, v_cache, slots, *norms = rest
        rotate(q, k := allocate(), v := allocate(), qkv, positions, cos_sin, *norms)
        if append:
            append(k, v, k_cache, v_cache, slots)

    return run


_qkv_append = define(
    "qkv_append(Tensor qkv, Tensor positions, Tensor cos_sin, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
    f"Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-6, bool interleaved=False, {HEAD_OPTIONS}) -> Tensor",
    _check_append,
    qkv_append_reference,
    {"qkv": layout.vectors, **CACHE_LAYOUTS},
    composite=_in_two_launches,
)


def rotate_halves_reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def turned(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin

    return turned(q), turned(k)


def _check_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    checks.tensor("q", q, ("B", "H", "T", "D"), *checks.FLOATS)
    check_head_size("q", q)
    batch, _, tokens, size = q.shape
    checks.require(size % 2 == 0 and q.numel() > 0, "q", "have elements, in heads of an even size", q.shape)
    checks.tensor("k", k, (batch, "KV heads", tokens, size), q.dtype)
    checks.tensor("cos", cos, (1 if cos.shape[:1] == (1,) else batch, 1, tokens, size), q.dtype)
    checks.tensor("sin", sin, cos.shape, q.dtype)
    return tuple(x.new_empty((batch, tokens, x.shape[1], size)).transpose(1, 2) for x in (q, k))


ROTATE_HALVES = Op(
    "rotate_halves(Tensor q, Tensor k, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    _check_halves,
    rotate_halves_reference,
    dict.fromkeys(("q", "k", "cos", "sin"), layout.vectors),
    handles_overlap=False,
)
"""RoPE with an angle for each element, as transformers has it. It only saves time, so a back end need not have it."""
