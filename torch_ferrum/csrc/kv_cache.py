"""Writes to a paged KV cache."""

import torch

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def kernel_for(cache: Spec, op: str) -> str:
    return f"{op}_int8" if cache.dtype == torch.int8 else op


def kv_cache_append(k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> Launch:
    return native.launch(kernel_for(k_cache, "kv_cache_append"), k, v, k_cache, v_cache, slots)
