"""Writes to a paged KV cache."""

import torch
from torch import Tensor

from torch_ferrum.launch import Spec
from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.attention import check_key_size, check_value_size
from torch_ferrum.ops.registry import define
from torch_ferrum.quant.heads import SCALE_BYTES, pack_heads


def _cache_layout(spec: Spec) -> bool:
    """Any strides for floats. Kernels read the heads of an int8 cache as words."""
    in_words = all(step % SCALE_BYTES == 0 for step in (spec.misalignment, *spec.strides[:-1]))
    return spec.dtype != torch.int8 or (in_words and layout.vectors(spec))


CACHE_LAYOUTS = {"k_cache": _cache_layout, "v_cache": _cache_layout}


def kv_cache_append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Copies `k` and `v [tokens, kv_heads, D]` into caches `[blocks, block_size, kv_heads, D]`. V may be narrower.

    Token i goes to `slots[i] = block * block_size + offset`; slots must differ. Slot -1 is padding. Any other slot
    outside the cache raises or is skipped.

    Caches may be int8, with D + 4 bytes to a head: its values rounded to codes from -127 to 127, then their float32
    scale. D must then be a multiple of 4.
    """
    _kv_cache_append(k, v, k_cache, v_cache, slots)


def kv_cache_append_reference(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    real, block_size = slots != -1, k_cache.shape[1]
    where = slots[real] // block_size, slots[real] % block_size
    for cache, new in ((k_cache, k[real]), (v_cache, v[real])):
        cache[where] = pack_heads(new) if cache.dtype == torch.int8 else new


def head_size(cache: Tensor) -> int:
    return cache.shape[-1] - SCALE_BYTES * (cache.dtype == torch.int8)


def check_caches(k_cache: Tensor, v_cache: Tensor, kv_heads: int | str, size: int, dtype: torch.dtype) -> None:
    def check_whole_words(size: int) -> None:
        whole = k_cache.dtype != torch.int8 or size % SCALE_BYTES == 0
        checks.require(whole, "the head size", f"be a multiple of {SCALE_BYTES} for int8", size)

    check_whole_words(size)
    room = size + SCALE_BYTES * (k_cache.dtype == torch.int8)
    checks.tensor("k_cache", k_cache, ("blocks", "block_size", kv_heads, room), dtype, torch.int8)
    checks.require(k_cache.shape[1] > 0, "k_cache", "have a positive block size", k_cache.shape)
    checks.tensor("v_cache", v_cache, (*k_cache.shape[:3], "Dv"), k_cache.dtype)
    check_value_size("v_cache", v_cache, head_size(v_cache), size)
    check_whole_words(head_size(v_cache))


def _check(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    checks.tensor("k", k, ("tokens", "kv_heads", "D"), *checks.FLOATS)
    check_key_size("k", k)
    check_caches(k_cache, v_cache, k.shape[1], k.shape[2], k.dtype)
    checks.tensor("v", v, (*k.shape[:2], head_size(v_cache)), k.dtype)
    checks.tensor("slots", slots, k.shape[:1], *checks.INDICES)


_kv_cache_append = define(
    "kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots) -> ()",
    _check,
    kv_cache_append_reference,
    {"k": layout.vectors, "v": layout.vectors, **CACHE_LAYOUTS},
)
