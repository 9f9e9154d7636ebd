"""FlashAttention-3 as a contender, from its own package or else from vLLM's. It needs Hopper."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import vllm

NAME = "flash-attention-3"
_OWN_MODULE = "flash_attn_interface"


def offer(device: torch.device, contender: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The contender under its name, or nothing where neither package is installed."""
    is_installed = importlib.util.find_spec(_OWN_MODULE) or importlib.util.find_spec(vllm.NAME)
    return {NAME: contender} if device.type == "cuda" and is_installed else {}


def paged(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, window: int | None
) -> Callable[[], Tensor]:
    """It is told the longest lengths beforehand. Like ours, it schedules the batch within the call."""
    shared = {
        "cu_seqlens_q": starts,
        "max_seqlen_q": int(starts.diff().max()),
        "causal": True,
        "window_size": (-1, -1) if window is None else (window - 1, 0),
    }
    if importlib.util.find_spec(_OWN_MODULE):
        attend = importlib.import_module(_OWN_MODULE).flash_attn_with_kvcache
        return functools.partial(attend, q, k_cache, v_cache, cache_seqlens=lengths, page_table=table, **shared)
    attend = importlib.import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
    keys = {"max_seqlen_k": int(lengths.max()), "seqused_k": lengths, "block_table": table}
    return functools.partial(attend, q, k_cache, v_cache, fa_version=3, **keys, **shared)
