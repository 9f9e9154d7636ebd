"""Compiles each variant of a kernel once, on demand or side by side ahead of time."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime.cache import get_cache_manager

from torch_ferrum import interrupts
from torch_ferrum.triton.runtime.cluster import with_cluster
from torch_ferrum.triton.runtime.eviction import with_hints
from torch_ferrum.triton.runtime.workers import in_processes

_WORTH_PROCESSES = 4
"""Fewer kernels compile as quickly in threads."""


class _NotCached(Exception):
    pass


def _refuse(*args: Any) -> None:
    raise _NotCached


class Variant(NamedTuple):
    """Everything that decides a kernel's machine code. Arguments are named by their paths, as tuples may nest."""

    function: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    options: tuple[tuple[str, Any], ...]
    capability: int

    def compile(self) -> Any:
        """Needs no GPU."""
        return self._compile(self._describe())

    def build(self) -> None:
        """Leaves in Triton's cache the kernel and its launcher, for which Triton runs a C compiler."""
        compiled = self.compile()
        CudaLauncher(compiled.src, compiled.metadata)

    def is_cached(self) -> bool:
        source = self._describe()
        source.make_ir = _refuse  # the first step of a compilation
        try:
            return bool(self._compile(source))
        except _NotCached:
            return False

    def _describe(self) -> Any:
        if self.function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as Source
        else:
            from triton.compiler import ASTSource as Source
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in self.divisors}
        return Source(self.function, signature, dict(self.constants), attributes)

    def _compile(self, source: Any) -> Any:
        """A kernel whose PTX needs edits is compiled a second time, with the edited text in place of its own."""
        target, options = GPUTarget("cuda", self.capability, 32), {**dict(self.options), "enable_fp_fusion": True}
        compiled = triton.compile(source, target, options)
        ptx = compiled.asm.get("ptx", "")  # see Hardware.has_clusters
        if (edited := with_cluster(with_hints(ptx))) == ptx:
            return compiled
        folder = get_cache_manager(hashlib.sha256(edited.encode()).hexdigest())
        path = folder.get_file("edited.ptx") or folder.put(edited, "edited.ptx")
        return triton.compile(source, target, {**options, "ir_override": path})


_loaded: dict[tuple[Variant, torch.device], Any] = {}


def load(variant: Variant, device: torch.device) -> Any:
    if (variant, device) not in _loaded:
        with torch.cuda.device(device):
            compiled = variant.compile()
            compiled[1, 1, 1]  # indexing builds the launcher and puts the code on the current device
        _loaded[variant, device] = compiled
    return _loaded[variant, device]


class _Ahead(threading.local):
    wanted: dict[tuple[Variant, torch.device], None] | None = None
    """Inside `compile_ahead`, the variants that were asked for in place of launches."""


ahead = _Ahead()


@interrupts.contextmanager
def compile_ahead() -> Iterator[None]:
    wanted: dict[tuple[Variant, torch.device], None] = {}
    with interrupts.assigned(ahead, "wanted", wanted):
        yield
    threads, new = torch.get_num_threads(), [each for each in wanted if each not in _loaded]
    if threads > 2 and len(new) >= _WORTH_PROCESSES:
        missing = [variant for variant, _ in new if not variant.is_cached()]
        if len(missing) >= _WORTH_PROCESSES:
            in_processes([CudaUtils, *(variant.build for variant in missing)], threads)
    # A failure is not cached: it is raised again when that kernel is launched.
    with ThreadPoolExecutor(threads) as pool:
        for variant, device in new:
            pool.submit(load, variant, device)
