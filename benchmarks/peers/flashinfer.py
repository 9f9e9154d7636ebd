"""FlashInfer's kernels as contenders. It compiles each with nvcc on first use, and keeps them on disk."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NAME = "flashinfer"
HEAD_SIZE = 128
"""Each further head size would be another minute of compiling."""


def offer(device: torch.device, contender: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The contender under its name, or nothing where FlashInfer cannot run."""
    return {NAME: contender} if device.type == "cuda" and importlib.util.find_spec(NAME) else {}


def library() -> Any:
    return importlib.import_module(NAME)


def prefill(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    attend, token_major = library().single_prefill_with_kv_cache, [x[0].transpose(0, 1).contiguous() for x in (q, k, v)]
    return lambda: attend(*token_major, causal=True).transpose(0, 1)[None]


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=device)


def decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, starts: Tensor, lengths: Tensor
) -> Callable[[], Tensor]:
    """Planning happens on the host and is not timed."""
    _, page, kv_heads, size = k_cache.shape
    wrapper = library().BatchDecodeWithPagedKVCacheWrapper(_workspace(q.device), "NHD", use_tensor_cores=True)
    pages = starts * table.shape[1], table.flatten(), (lengths - 1) % page + 1
    wrapper.plan(*pages, q.shape[1], kv_heads, size, page, q_data_type=q.dtype, kv_data_type=q.dtype)
    return functools.partial(wrapper.run, q, (k_cache, v_cache))


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    """It works in place."""
    update = library().norm.fused_add_rmsnorm

    def run() -> tuple[Tensor, Tensor]:
        update(x, residual, weight, 1e-6)
        return x, residual

    return run


def sample(logits: Tensor, top_k: int, top_p: float) -> Callable[[], Tensor]:
    """It can be captured only with a fixed `seed` and `offset`."""
    draw = library().sampling.top_k_top_p_sampling_from_logits
    return functools.partial(draw, logits, top_k, top_p, seed=1, offset=0)
