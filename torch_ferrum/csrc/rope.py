"""Rotary position embedding."""

from typing import Any

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, RopeOptions, Spec


def rope_arguments(*scalars: Any) -> tuple[float, ...]:
    """The kernels tell the parts from the shapes."""
    eps, interleaved, _, v_norm, q_growth, q_growth_step = RopeOptions(*scalars)
    return float(eps), interleaved, v_norm, float(q_growth), q_growth_step


def qk_norm_rope(
    q: Spec,
    k: Spec,
    v: Spec,
    qkv: Spec,
    positions: Spec,
    cos_sin: Spec,
    kv_heads: int,
    q_norm: Spec | None,
    k_norm: Spec | None,
    *scalars: Any,
) -> Launch:
    return native.launch("qk_norm_rope", q, k, v, qkv, positions, cos_sin, q_norm, k_norm, *rope_arguments(*scalars))
