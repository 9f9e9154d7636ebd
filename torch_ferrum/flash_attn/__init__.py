"""FlashAttention 2's inference functions, with its signatures and conventions, on our kernels."""

from torch_ferrum.flash_attn.functions import flash_attn_func, flash_attn_varlen_func
from torch_ferrum.flash_attn.kv_cache import flash_attn_with_kvcache
from torch_ferrum.flash_attn.transformers import register

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "register"]
