"""Rotary position embedding."""

from typing import Any

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.runtime.launcher import Grid, Shader, is_float32, is_wide


def rope_settings(
    qkv: Spec, cos_sin: Spec, q_norm: Spec | None, k_norm: Spec | None, eps: float, interleaved: bool
) -> dict[str, Any]:
    positions, rotary_dim = cos_sin.shape
    norms = {"eps": eps, "norms_q": q_norm is not None, "norms_k": k_norm is not None}
    norms["float_norms"] = is_float32(q_norm or k_norm)
    return {"positions": positions, "size": qkv.shape[2], "rotary_dim": rotary_dim, "interleaved": interleaved, **norms}


def qk_norm_rope(
    q: Spec, k: Spec, v: Spec, qkv: Spec, positions: Spec, cos_sin: Spec, kv_heads: int, *options: Any
) -> Launch:
    tokens, all_heads, _ = qkv.shape
    return Shader(
        "rope.unpack_and_rotate",
        (qkv.dtype,),
        Grid.of_simdgroups(all_heads, tokens),
        rope=rope_settings(qkv, cos_sin, *options),
        qkv_strides=qkv.strides[:2],
        heads=q.shape[1],
        kv_heads=kv_heads,
        wide_positions=is_wide(positions),
    )
