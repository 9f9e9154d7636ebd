"""Attention. `paged.py`, beside this folder, plans the ops on a KV cache with the same kernels."""

from torch_ferrum.triton.attention.dense import flash_attention
from torch_ferrum.triton.attention.merge import merge_attention
from torch_ferrum.triton.attention.ragged import varlen_attention

__all__ = ["flash_attention", "merge_attention", "varlen_attention"]
