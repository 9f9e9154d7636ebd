"""Writes to a paged KV cache."""

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import check_head_size

CACHE_LAYOUTS = {"k_cache": layout.strided, "v_cache": layout.strided}


def kv_cache_append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Copies `k` and `v [tokens, kv_heads, D]` into caches `[blocks, block_size, kv_heads, D]`.

    Token i goes to `slots[i] = block * block_size + offset`; slots must differ. Slot -1 is padding. Any other slot
    outside the cache raises or is skipped.
    """
    _kv_cache_append(k, v, k_cache, v_cache, slots)


def kv_cache_append_reference(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    real, block_size = slots != -1, k_cache.shape[1]
    where = slots[real] // block_size, slots[real] % block_size
    k_cache[where], v_cache[where] = k[real], v[real]


def check_caches(k_cache: Tensor, v_cache: Tensor, kv_heads: int | str, size: int | str, *dtypes: torch.dtype) -> None:
    checks.tensor("k_cache", k_cache, ("blocks", "block_size", kv_heads, size), *dtypes)
    checks.require(k_cache.shape[1] > 0, "k_cache", "have a positive block size", k_cache.shape)
    checks.tensor("v_cache", v_cache, k_cache.shape, k_cache.dtype)


def _check(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    checks.tensor("k", k, ("tokens", "kv_heads", "D"), *checks.FLOATS)
    check_head_size("k", k)
    checks.tensor("v", v, k.shape, k.dtype)
    check_caches(k_cache, v_cache, k.shape[1], k.shape[2], k.dtype)
    checks.tensor("slots", slots, k.shape[:1], *checks.INDICES)


_kv_cache_append = define(
    "kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots) -> ()",
    _check,
    kv_cache_append_reference,
    {"k": layout.vectors, "v": layout.vectors, **CACHE_LAYOUTS},
)
