"""The machine's limits: read bandwidth and matrix rates."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.report import Row
from torch_ferrum.ops import backends

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def read_rate(device: torch.device) -> float:
    """Bytes per second, on the CPU with torch's present number of threads."""
    return _gpu_read_rate(device) if device.type != "cpu" else _cpu_read_rate(torch.get_num_threads())


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations per second."""
    return _gpu_matrix_rate(device, dtype) if device.type != "cpu" else _cpu_matrix_rate(dtype, torch.get_num_threads())


def forget() -> None:
    """Has the CPU's limits measured anew. On a shared host they drift by tens of percent within a minute."""
    _cpu_read_rate.cache_clear()
    _cpu_matrix_rate.cache_clear()


def machine_job(device: torch.device) -> Job:
    """Says what the figures were measured on."""

    def run(row: Row) -> None:
        facts = {**backends.module(device, "runtime.device").describe(device), "torch": torch.__version__}
        row.notes = [f"{name} {value}" for name, value in {**facts, "threads": torch.get_num_threads()}.items()]

    return Job("machine", run)


def jobs(device: torch.device) -> list[Job]:
    def read(row: Row) -> None:
        row.unit, row.figures = "GB/s", {"read": read_rate(device) / 1e9}

    def matrix(row: Row) -> None:
        row.unit, row.figures = "GFLOP/s", {name: matrix_rate(device, dtype) / 1e9 for name, dtype in DTYPES.items()}

    def integers(row: Row) -> None:
        """Without VNNI, weights of more than 7 bits are multiplied as int16."""
        loop = (ctypes.c_long(5_000_000), torch.get_num_threads())
        names = [name for name in ("int8", "int16") if hasattr(_loops(), f"multiply_{name}")]
        row.unit, row.figures = (
            "G multiply-adds/s",
            {name: _loop_rate(f"multiply_{name}", *loop) / 1e9 for name in names},
        )

    found = [Job("ceiling/memory", read), Job("ceiling/matrix", matrix)]
    return found + [Job("ceiling/avx2-integers", integers)] * (device.type == "cpu" and platform.machine() == "x86_64")


def _best_gpu_seconds(run: timing.Run, device: torch.device) -> float:
    return min(timing.cold_seconds(run, device) for _ in range(8))


@functools.cache
def _gpu_read_rate(device: torch.device) -> float:
    data = torch.randn(1 << 29, device=device)
    if device.type == "mps":  # no Triton
        return data.nbytes / _best_gpu_seconds(data.sum, device)
    from benchmarks.gpu_read import read

    return data.nbytes / _best_gpu_seconds(lambda: read(data), device)


@functools.cache
def _gpu_matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    x, weight = (torch.randn(rows, 4096, device=device, dtype=dtype) for rows in (4096, 14336))
    return 2 * len(x) * weight.numel() / _best_gpu_seconds(lambda: F.linear(x, weight), device)


@functools.cache
def _loops() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/ceilings.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _best_cpu_rate(work: Callable[[], float]) -> float:
    """`work` returns how much it did."""

    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(5))


def _loop_rate(name: str, *args: object) -> float:
    loop = _loops()[name]
    loop.restype = ctypes.c_double
    return _best_cpu_rate(lambda: loop(*args))


@functools.cache
def _uncached_data() -> torch.Tensor:
    size = max(timing.cold_bytes(torch.device("cpu")), 1 << 30)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.int64)
    return torch.arange(len(data), out=data)


@functools.cache
def _cpu_read_rate(threads: int) -> float:
    data = _uncached_data()
    where = ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(data.nbytes)
    ways = [(1, 0), (2, 0), (4, 0), (16, 0), (2, 1024), (4, 512), (8, 512)]  # streams, and bytes to prefetch ahead
    return max(_loop_rate("read_bytes", *where, *way, threads) for way in ways)


@functools.cache
def _cpu_matrix_rate(dtype: torch.dtype, threads: int) -> float:
    """The best of the vector instructions, and of torch's own product, which may have a matrix unit to use."""
    names = ["multiply_float32", f"multiply_{str(dtype).removeprefix('torch.')}"]
    rates = [_loop_rate(name, ctypes.c_long(5_000_000), threads) for name in set(names) if hasattr(_loops(), name)]
    if dtype != torch.float32 and torch.cpu._is_amx_tile_supported():
        x = torch.randn(4096, 2048).to(dtype)
        rates.append(_best_cpu_rate(lambda: 2 * F.linear(x, x).numel() * x.shape[1]))
    return max(rates)
