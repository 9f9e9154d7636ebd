"""Rotary position embedding."""

from typing import Any

from torch_ferrum.launch import Launch, RopeOptions, Spec
from torch_ferrum.mps.runtime.launcher import Grid, Shader, is_float32, is_wide


def rope_settings(qkv: Spec, cos_sin: Spec, q_norm: Spec | None, k_norm: Spec | None, *scalars: Any) -> dict[str, Any]:
    options = RopeOptions(*scalars)
    sizes = {"positions": cos_sin.shape[0], "rotary_dim": cos_sin.shape[1], "size": qkv.shape[2]}
    norms = {"norms_q": q_norm is not None, "norms_k": k_norm is not None, "norms_v": options.v_norm}
    same = {name: getattr(options, name) for name in ("eps", "interleaved", "kv_parts", "q_growth", "q_growth_step")}
    return {**sizes, **norms, **same, "float_norms": is_float32(q_norm or k_norm)}


def qk_norm_rope(
    q: Spec, k: Spec, v: Spec, qkv: Spec, positions: Spec, cos_sin: Spec, kv_heads: int, *options: Any
) -> Launch:
    (tokens, heads, _), kv_heads = q.shape, k.shape[1]
    return Shader(
        "rope.unpack_and_rotate",
        (qkv.dtype,),
        Grid.of_simdgroups(heads + 2 * kv_heads, tokens),
        rope=rope_settings(qkv, cos_sin, *options),
        qkv_strides=qkv.strides[:2],
        heads=heads,
        kv_heads=kv_heads,
        wide_positions=is_wide(positions),
    )
