"""Writes to a paged KV cache."""

from typing import Any

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.runtime.launcher import Grid, Shader, is_wide


def cache_settings(k_cache: Spec, v_cache: Spec, size: int) -> dict[str, Any]:
    blocks, block_size = k_cache.shape[:2]
    axes = ("block", "token", "head", "element")
    k_strides, v_strides = (dict(zip(axes, cache.strides, strict=True)) for cache in (k_cache, v_cache))
    return {"k_cache": k_strides, "v_cache": v_strides, "blocks": blocks, "block_size": block_size, "size": size}


def kv_cache_append(k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> Launch:
    tokens, heads, size = k.shape
    return Shader(
        "kv_cache.append_tokens",
        (k.dtype, k_cache.dtype),
        Grid.of_simdgroups(heads, tokens),
        **cache_settings(k_cache, v_cache, size),
        value_size=v.shape[2],
        k_strides=k.strides[:2],
        v_strides=v.strides[:2],
        wide_slots=is_wide(slots),
    )
