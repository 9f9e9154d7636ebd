"""Clocks. Contenders are timed in turn, so that a drift in the machine's speed reaches all of them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from torch_ferrum.ops import backends

Run = Callable[[], object]
Name = TypeVar("Name")

PATIENCE = 2.0
"""After this many seconds on one row, the least number of rounds is enough."""


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def wall_seconds(run: Run, device: torch.device) -> float:
    """The host's time until the device has finished."""
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def cold_bytes(device: torch.device) -> int:
    """Reading this much leaves nothing else in the cache."""
    return max(4 * backends.module(device, "runtime.device").cache_bytes(device), 256 << 20)


@functools.cache
def _ballast(device: torch.device) -> Tensor:
    return torch.ones(cold_bytes(device) // 4, device=device)


def cold_seconds(run: Run, device: torch.device) -> float:
    """The device's time, starting from a cold cache."""
    # Reading leaves no dirty lines to write back. It also keeps a GPU busy while the host queues `run`.
    _ballast(device).sum()
    return _device_seconds(run, device)


def warm_seconds(run: Run, device: torch.device) -> float:
    """The device's time for the second of two runs."""
    run()
    return _device_seconds(run, device)


def _device_seconds(run: Run, device: torch.device) -> float:
    if device.type != "cuda":
        return wall_seconds(run, device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def in_turn(
    clocks: Mapping[Name, Callable[[], float]],
    rounds: int,
    patience: float = PATIENCE,
    summary: Callable[[list[float]], float] = statistics.median,
    least: int = 3,
) -> dict[Name, float]:
    """The summary of each clock's readings."""
    readings: dict[Name, list[float]] = {who: [] for who in clocks}
    start = time.perf_counter()
    for done in range(rounds):
        if done >= least and time.perf_counter() - start > patience:
            break
        for who, clock in clocks.items():
            readings[who].append(clock())
    return {who: summary(values) for who, values in readings.items()}
