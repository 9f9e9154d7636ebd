"""Facts about the processor and its memory."""

import contextlib
import functools
import itertools
import mmap
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from torch_ferrum import torch_internals
from torch_ferrum.csrc.runtime import native

COMPUTES_ASYNCHRONOUSLY = False
THREAD_SAFE = True

_ASSUMED_CACHE_BYTES = 32 << 20
_CACHE_LINE = 64


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=True).stdout.strip()


def _field(path: str | Path, pattern: str) -> str | None:
    """What the pattern's group matches in a file of the Linux kernel, if both exist."""
    found = re.search(pattern, Path(path).read_text(), re.MULTILINE) if Path(path).exists() else None
    return found[1] if found else None


@functools.cache
def processor() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    return _field("/proc/cpuinfo", r"^model name\s*: (.*)") or platform.machine()


@functools.cache
def has_amx() -> bool:
    """Whether the processor has Intel's matrix unit, and the system lets this process use it."""
    usable = sys.platform == "linux" and native.instruction_set() == "avx512"
    return usable and torch_internals.has_amx() and torch_internals.enable_amx()


def describe(device: torch.device) -> dict[str, str]:
    compiler = native.library().ferrum_compiler().decode().strip()
    threads = str(torch.get_num_threads())
    return {"name": processor(), "instruction set": native.instruction_set(), "threads": threads, "compiler": compiler}


def free_bytes(device: torch.device) -> int:
    """What can be allocated without swapping or passing the container's limit."""
    if sys.platform == "darwin":
        return int(_sysctl("hw.memsize")) * int(_sysctl("kern.memorystatus_level")) // 100
    free = int(_field("/proc/meminfo", r"^MemAvailable:\s*(\d+)") or 0) << 10
    if limit := _field("/sys/fs/cgroup/memory.max", r"^(\d+)"):
        used = int(_field("/sys/fs/cgroup/memory.stat", r"^anon (\d+)") or 0)  # the page cache gives way
        return max(min(free, int(limit) - used), 0)
    return free


def weight_memory(sizes: list[int], device: torch.device) -> list[torch.Tensor]:
    """Bytes in huge pages if the system has them, which fill faster and stream several percent faster."""
    *starts, total = itertools.accumulate((size + -size % _CACHE_LINE for size in sizes), initial=0)
    memory = mmap.mmap(-1, total, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    places = zip(starts, sizes, strict=True)
    return [torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=size) for start, size in places]


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """The CPU has no other."""
    return weight_memory([size], device)[0]


def reserver(device: torch.device) -> None:
    """No memory here grows in place."""


def cache_bytes(device: torch.device) -> int:
    if sys.platform == "darwin":
        return int(_sysctl("hw.l2cachesize"))
    levels = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
    return (
        max((int(_field(level / "size", r"(\d+)K") or 0) << 10 for level in levels), default=0) or _ASSUMED_CACHE_BYTES
    )


def is_capturing() -> bool:
    return native.diversion.sink is not None


def seconds(run: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
