"""Puts our functions under transformers' own flash path."""

import functools
from typing import Any

from torch_ferrum.flash_attn.functions import flash_attn_func, flash_attn_varlen_func
from torch_ferrum.flash_attn.kv_cache import flash_attn_with_kvcache

IMPLEMENTATION = "ferrum_flash_attention_2"
"""transformers takes its flash path for a name with "flash" in it, and uses block tables if a 2 or 3 follows."""


@functools.cache
def register() -> str:
    """Adds an attention implementation to transformers, and returns its name for `attn_implementation=`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers import modeling_flash_attention_utils as flash

    # transformers looks for these functions in a few packages and on the Hub, and has no public way to be given them.
    import_functions = flash._lazy_imports

    def ours_or_theirs(implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if implementation in (IMPLEMENTATION, f"paged|{IMPLEMENTATION}"):
            return (
                flash_attn_func,
                flash_attn_varlen_func,
                flash_attn_with_kvcache,
                flash._pad_input,
                flash._unpad_input,
            )
        return import_functions(implementation, *args, **kwargs)

    flash._lazy_imports = ours_or_theirs
    # Older versions run continuous batching under a name with the prefix.
    for registry in (AttentionInterface(), AttentionMaskInterface()):
        for prefix in ("", "paged|"):
            if (theirs := f"{prefix}flash_attention_2") in list(registry):
                registry.register(f"{prefix}{IMPLEMENTATION}", registry[theirs])
    return IMPLEMENTATION
