"""The processes that run one model together. Each takes the same steps, and they meet in torch's collectives."""

import atexit
import contextlib
import dataclasses
import hashlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # imported once the group exists, its default arguments would keep that alive
from torch import Tensor

from torch_ferrum.runner.engine.loop import Engine
from torch_ferrum.runner.engine.request import Request


@contextlib.contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own for a closed connection
        raise ConnectionError(f"another rank has ended or cannot be reached: {error}") from error


@torch.library.custom_op("ferrum_runner::sum_over_ranks", mutates_args=("x",))
def sum_over_ranks(x: Tensor) -> None:
    """As an op, the collective and the wait for it are one step of a capture."""
    with _in_touch():
        dist.all_reduce(x)


def _end_group() -> None:
    """A thread of gloo's that frees a tensor while Python shuts down would abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks:
    """Joins torch's default process group, and starts it unless the program has."""

    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"tensor_parallel needs CPUs or CUDA devices, got {device}")
        if not dist.is_initialized() and "RANK" not in os.environ:
            raise ValueError("tensor_parallel needs several processes: start the program with torchrun")
        if device.index is not None:
            torch.accelerator.set_device_index(device.index)  # NCCL sends objects through the current device
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            if device.type == "cpu":  # ending NCCL's group would wait for the graphs that captured it
                atexit.register(_end_group)
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self._thread = threading.get_ident()

    def agree(self, what: str, same: object, own: Any = None) -> list[Any]:
        """Raises on every rank unless `same` is the same on all. Returns each rank's `own`."""
        self.check_thread()
        gathered: list[Any] = [None] * self.count
        with _in_touch():
            dist.all_gather_object(gathered, (hashlib.sha256(repr((what, same)).encode()).digest(), own))
        if others := [index for index, (digest, _) in enumerate(gathered) if digest != gathered[0][0]]:
            raise ValueError(f"every rank needs the same {what}, but rank {others[0]} differs from rank 0")
        return [each for _, each in gathered]

    def agree_on_requests(self, requests: list[Request], engine: Engine) -> None:
        """Seeds that each rank drew for itself give way to the first's. If one has new weights, all drop prefixes."""
        same = [
            (each.tokens, each.first_scored, sorted(each.stop_tokens), sorted(each.params.stop_strings), _numbers(each))
            for each in requests
        ]
        own = [request.seed for request in requests], engine.check_weights(reads=True)
        (seeds, _), *_ = everyone = self.agree("prompts and options", same, own)
        if any(is_new for _, is_new in everyone):
            engine.has_new_weights = True
            self.agree("use of hooks", bool(engine.current_hooks()))  # they turn prefix caching off
        for request, seed in zip(requests, seeds, strict=True):
            request.seed = seed

    def check_thread(self) -> None:
        """Threads would take their turns in a different order on each rank."""
        if threading.get_ident() != self._thread:
            raise RuntimeError("with tensor_parallel, only the thread that made the LLM may use it")


def _numbers(request: Request) -> object:
    """The chat's options show in the tokens."""
    return dataclasses.replace(request.params, stop=(), stop_token_ids=(), tools=None, chat_template_kwargs=None)
