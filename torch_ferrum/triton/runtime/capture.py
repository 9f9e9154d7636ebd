"""Records launches as a CUDA graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from torch_ferrum import interrupts
from torch_ferrum.recording.memory import Addresses
from torch_ferrum.recording.observer import Observer
from torch_ferrum.torch_internals import hidden_from_dynamo, stop_allocating_to_pool
from torch_ferrum.triton.runtime.compiler import compile_ahead
from torch_ferrum.triton.runtime.launcher import watching

__all__ = ["compile_ahead", "record", "watching"]

Result = TypeVar("Result")

_one_at_a_time = threading.Lock()
_streams: dict[torch.device, torch.cuda.Stream] = {}
_rejected: dict[Any, torch.cuda.CUDAGraph] = {}
"""By their pools. Torch's allocator of pinned memory still points to each, and refuses its pool to other captures."""


class Graph:
    """A graph holds addresses and values, and cannot follow a tensor that has changed either."""

    def __init__(self, graph: torch.cuda.CUDAGraph, observer: Observer, borrow: bool) -> None:
        self.pool = graph.pool()
        self.written = observer.written
        self._graph, self._constants = graph, observer.constants
        self._addresses, self._closure = Addresses(observer.used), None if borrow else observer.closure.finish()

    def replay(self) -> None:
        if self._closure:
            self._closure.require_unchanged()
        if self._addresses.have_moved():
            raise RuntimeError("the memory of a tensor that the captured function uses has moved: capture it again")
        for tensor, recorded in self._constants:
            if not torch.allclose(tensor, recorded, rtol=0, atol=0, equal_nan=True):
                raise RuntimeError("a CPU tensor that the captured function uses has changed: keep it on the GPU")
        self._graph.replay()


def record(
    function: Callable[[], Result], device: torch.device, shared: Graph | None, borrow: bool
) -> tuple[Graph, Result]:
    # Not `torch.cuda.graph`, which always waits for the device and empties the allocator's cache.
    graph, observer = torch.cuda.CUDAGraph(), hidden_from_dynamo(Observer)(device)
    pool = shared.pool if shared and shared.pool not in _rejected else torch.cuda.graph_pool_handle()
    observing = contextlib.nullcontext() if borrow else interrupts.dispatching_to(observer)
    with _one_at_a_time, _on_capture_stream(device), interrupts.finishing(functools.partial(_abandon, graph, pool)):
        if not (shared or borrow):
            torch.cuda.empty_cache()  # frees the pools of dropped graphs, which torch cannot do during a capture
        # Relaxed, so that libraries such as cuBLAS may set themselves up on their first call.
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        with observing:
            result = function()
        graph.capture_end()
    return Graph(graph, observer, borrow), result


@interrupts.contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    target, current = torch.cuda.current_stream(device), torch.cuda.current_stream()
    # The allocator reuses a pool's memory only within one stream.
    stream = _streams.setdefault(target.device, torch.cuda.Stream(target.device, priority=-1))

    def restore() -> None:
        torch.cuda.set_stream(target)
        torch.cuda.set_stream(current)  # and with it the current device

    with interrupts.finishing(restore):
        torch.cuda.set_stream(stream)
        yield


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Ends a capture that was cut short."""
    if not torch.cuda.is_current_stream_capturing():
        return
    try:
        graph.capture_end()
    except RuntimeError as error:
        # CUDA has rejected the capture, and torch leaves its allocator and generator as they were in the middle of it.
        _rejected[pool] = graph
        with contextlib.suppress(RuntimeError):
            stop_allocating_to_pool(torch.cuda.current_device(), pool)
        sound = torch.cuda.CUDAGraph()
        sound.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device="cuda")  # an empty graph draws a warning
        sound.capture_end()
        raise RuntimeError("a captured function must not read a tensor's values on the host, or wait") from error
