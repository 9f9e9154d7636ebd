"""Writes to a paged KV cache."""

from torch_ferrum.csrc import native
from torch_ferrum.launch import Launch, Spec


def kv_cache_append(k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> Launch:
    return native.launch("kv_cache_append", k, v, k_cache, v_cache, slots)
