"""Rotary position embedding."""

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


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
    eps: float,
    interleaved: bool,
) -> Launch:
    return native.launch("qk_norm_rope", q, k, v, qkv, positions, cos_sin, q_norm, k_norm, float(eps), interleaved)
