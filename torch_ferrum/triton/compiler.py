"""Compiles each variant of a kernel once, on demand or side by side ahead of time."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget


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
        if self.function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as Source
        else:
            from triton.compiler import ASTSource as Source
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in self.divisors}
        source = Source(self.function, signature, dict(self.constants), attributes)
        return triton.compile(
            source, GPUTarget("cuda", self.capability, 32), {**dict(self.options), "enable_fp_fusion": True}
        )


@functools.cache
def load(variant: Variant, device: torch.device) -> Any:
    with torch.cuda.device(device):
        compiled = variant.compile()
        compiled[1, 1, 1]  # indexing builds the launcher and puts the code on the current device
    return compiled


class _Ahead(threading.local):
    wanted: dict[tuple[Variant, torch.device], None] | None = None
    """Inside `compile_ahead`, the variants that were asked for in place of launches."""


ahead = _Ahead()


@contextlib.contextmanager
def compile_ahead() -> Iterator[None]:
    outer, wanted = ahead.wanted, dict[tuple[Variant, torch.device], None]()
    ahead.wanted = wanted
    try:
        yield
    finally:
        ahead.wanted = outer
    # A failure is not cached: it is raised again when that kernel is launched.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for variant, device in wanted:
            pool.submit(load, variant, device)
