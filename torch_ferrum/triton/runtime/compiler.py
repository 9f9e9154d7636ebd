"""Compiles each variant of a kernel once, on demand or side by side ahead of time."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_ferrum import interrupts
from torch_ferrum.triton.runtime import internals
from torch_ferrum.triton.runtime.cluster import with_cluster
from torch_ferrum.triton.runtime.eviction import with_hints
from torch_ferrum.triton.runtime.multicast import with_multicast
from torch_ferrum.triton.runtime.narrowing import with_narrow_products
from torch_ferrum.triton.runtime.workers import in_processes

_WORTH_PROCESSES = 4
"""Fewer kernels compile as quickly in threads."""


class KernelUnavailable(RuntimeError):
    """A kernel does not compile for this card, or does not load on it. It has not been launched."""


class Variant(NamedTuple):
    """Everything that decides a kernel's machine code. Arguments are named by their paths, as tuples may nest."""

    function: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    divisors: tuple[tuple[tuple[int, ...], int], ...]
    options: tuple[tuple[str, Any], ...]
    capability: int
    cluster: int
    """The programs in a thread block cluster."""

    def compile(self) -> Any:
        """Needs no GPU."""
        return self._compile(self._describe())

    def build(self) -> None:
        """Leaves in Triton's cache the kernel and its launcher."""
        internals.build_launcher(self.compile())

    def is_cached(self) -> bool:
        try:
            return internals.is_cached(self._describe(), self._compile)
        except Exception:
            return False  # `load` tells why

    def _describe(self) -> Any:
        return internals.source_of(self.function, self.types, dict(self.constants), dict(self.divisors))

    def _compile(self, source: Any) -> Any:
        """A kernel whose PTX needs edits is compiled a second time, with the edited text in place of its own."""
        target, options = GPUTarget("cuda", self.capability, 32), {"enable_fp_fusion": True, **dict(self.options)}
        plain = triton.compile(source, target, options)
        ptx = plain.asm.get("ptx", "")  # see Hardware.has_clusters
        clustered = with_cluster(with_multicast(ptx, self.cluster), self.cluster)
        if (edited := with_narrow_products(with_hints(clustered))) == ptx:
            return plain
        try:
            compiled = triton.compile(source, target, options | internals.ptx_override(edited))
            if compiled.asm["ptx"] != edited:
                raise RuntimeError("Triton has ignored the edited PTX")
        except Exception:
            if self.cluster > 1:
                raise
            return plain  # the other edits only save time
        return compiled


Wanted = dict[tuple[Variant, torch.device], list[Callable[[Exception], None]]]
"""Variants to load, each with the functions that ask for others in its place if it is unavailable."""

_loaded: dict[tuple[Variant, torch.device], Any] = {}
_unavailable: dict[tuple[Variant, torch.device], str] = {}
_importing_launcher = threading.Lock()
"""Triton 3.6 gives all launchers one module name, so threads that import them at once may get each other's."""


def load(variant: Variant, device: torch.device) -> Any:
    key = (variant, device)
    if key in _unavailable:
        raise KernelUnavailable(_unavailable[key])
    if key not in _loaded:
        try:
            _loaded[key] = _put_on(device, variant.compile())
        except Exception as error:
            if _may_pass(error):
                raise
            name, cause = internals.name_of(variant.function).lstrip("_"), f"{type(error).__name__}: {error}"
            where = f"sm_{variant.capability} with Triton {triton.__version__}"
            _unavailable[key] = f"the kernel {name} is unavailable on {where}: {cause}"
            raise KernelUnavailable(_unavailable[key]) from error
    return _loaded[key]


def _put_on(device: torch.device, compiled: Any) -> Any:
    with _importing_launcher, torch.cuda.device(device):
        compiled[1, 1, 1]  # indexing builds the launcher and puts the code on the current device
    return compiled


def _may_pass(error: Exception) -> bool:
    """Whether the error speaks of the disk, the C compiler or free memory, and not of the kernel."""
    return isinstance(error, OSError | MemoryError | subprocess.CalledProcessError) or "out of memory" in str(error)


class _Ahead(threading.local):
    wanted: Wanted | None = None
    """Inside `compile_ahead`, the variants that were asked for in place of launches."""


ahead = _Ahead()


@interrupts.contextmanager
def compile_ahead() -> Iterator[None]:
    wanted: Wanted = {}
    with interrupts.assigned(ahead, "wanted", wanted):
        yield
    _load_all([key for key in wanted if key not in _loaded and key not in _unavailable])
    if failed := [key for key in wanted if key in _unavailable]:
        with compile_ahead():
            for key in failed:
                for ask_for_others in wanted[key]:
                    ask_for_others(KernelUnavailable(_unavailable[key]))


def _load_all(new: list[tuple[Variant, torch.device]]) -> None:
    """Raises nothing: a failure is raised when that kernel is launched."""
    threads = torch.get_num_threads()
    if threads > 2 and len(new) >= _WORTH_PROCESSES:
        missing = [variant for variant, _ in new if not variant.is_cached()]
        if len(missing) >= _WORTH_PROCESSES:
            in_processes([internals.build_driver, *(variant.build for variant in missing)], threads)
    with ThreadPoolExecutor(threads) as pool:
        for variant, device in new:
            pool.submit(load, variant, device)
