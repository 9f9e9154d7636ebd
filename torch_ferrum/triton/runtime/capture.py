"""Records launches as a CUDA graph."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from torch_ferrum.triton.runtime.compiler import compile_ahead
from torch_ferrum.triton.runtime.launcher import watching

__all__ = ["compile_ahead", "record", "watching"]

Result = TypeVar("Result")

_one_at_a_time = threading.Lock()
_streams: dict[int, torch.cuda.Stream] = {}


def record(
    function: Callable[[], Result], device: torch.device, shared: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    with _one_at_a_time, torch.cuda.device(device):
        # The allocator reuses a pool's memory only within one stream.
        stream = _streams.setdefault(torch.cuda.current_device(), torch.cuda.Stream(priority=-1))
        with torch.cuda.stream(stream):
            # Relaxed, so that libraries such as cuBLAS may set themselves up on their first call.
            graph.capture_begin(pool=shared.pool() if shared else None, capture_error_mode="relaxed")
            try:
                result = function()
            finally:
                graph.capture_end()
    return graph, result
