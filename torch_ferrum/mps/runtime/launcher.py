"""Binds a Metal kernel to everything but its tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Spec, bucket
from torch_ferrum.mps import settings
from torch_ferrum.mps.runtime import shaders
from torch_ferrum.recording.diversion import Diversion

TYPE_NAMES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat", torch.int8: "char"}
LANES = 32
MAX_THREADS = 256
QUAD = 4
"""Elements in a vector load."""

diversion = Diversion()


class Grid(NamedTuple):
    threads: tuple[int, ...]
    """In all. Groups at the edges are smaller."""
    group: tuple[int, ...]

    @classmethod
    def of_groups(cls, size: int, x: int = 1, y: int = 1, z: int = 1) -> "Grid":
        return cls((size * x, y, z), (size, 1, 1))

    @classmethod
    def of_simdgroups(cls, x: int, y: int, together: int = 4) -> "Grid":
        """For simdgroups that work alone."""
        return cls((x * LANES, y, 1), (together * LANES, 1, 1))

    @classmethod
    def of_threads(cls, x: int, y: int = 1) -> "Grid":
        """For threads that work alone."""
        width = min(bucket(x), MAX_THREADS)
        return cls((x, y), (width, MAX_THREADS // width))


class Shader:
    """A kernel, bound to its grid and to the `values` of its settings.

    `path` is a file's stem and the kernel's name, as in `norm.softmax_rows`.
    """

    def __init__(self, path: str, template: tuple[Any, ...], grid: Grid, **values: Any) -> None:
        stem, name = path.split(".")
        if max(grid.threads) >= 2**32:
            raise ValueError(f"on Metal, {name} must have under 2 ** 32 threads along each axis, got {grid.threads}")
        arguments = ", ".join(str(TYPE_NAMES.get(each, each)) for each in template)
        self._file, self._function = f"{stem}.metal", f"{name}<{arguments}>"
        self.name = name
        self._settings = settings.pack(self._file, name, values)
        self._options = {"threads": grid.threads, "group_size": grid.group, "arg_casts": "int32"}

    def __call__(self, *tensors: Tensor | None) -> None:
        if diversion.sink is not None:
            diversion.sink(self, tensors)
        else:
            self.bound(tensors)()

    def bound(self, tensors: Sequence[Tensor | None]) -> Callable[[], None]:
        # Every buffer must be bound, so the kernel gets another tensor in place of an absent or empty one.
        spare = next(tensor for tensor in tensors if tensor is not None and tensor.numel())
        buffers = (tensor if tensor is not None and tensor.numel() else spare for tensor in tensors)
        return functools.partial(self.compiled(), self._settings, *buffers, **self._options)

    def compiled(self) -> Callable[..., None]:
        return shaders.compiled(self._file, self._function)


def divide_up(count: int, each: int) -> int:
    return -(-count // each)


def team_size(items: int) -> int:
    """Threads for a group that shares this many items: whole simdgroups."""
    return min(max(bucket(items), LANES), MAX_THREADS)


def in_quads(*specs: Spec | None) -> bool:
    """Whether every row of each tensor is a whole number of aligned vectors."""

    def aligned(spec: Spec) -> bool:
        steps = [stride for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size > 1]
        whole = bool(spec.shape) and spec.strides[-1] == 1 and all(n % QUAD == 0 for n in (*steps, spec.shape[-1]))
        return whole and spec.misalignment % (QUAD * spec.dtype.itemsize) == 0

    return all(map(aligned, filter(None, specs)))


def is_wide(indices: Spec | None) -> bool:
    return indices is not None and indices.dtype == torch.int64


def is_float32(spec: Spec | None) -> bool:
    return spec is not None and spec.dtype == torch.float32


def row_stride(spec: Spec | None) -> int:
    return spec.matrix().strides[0] if spec else 0
