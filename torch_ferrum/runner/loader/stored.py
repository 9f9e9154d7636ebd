"""The weights in a checkpoint's files, before they are read."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.quant.layout import TILE, Layout
from torch_ferrum.runner.engine.transfer import host_buffer

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = {**FLOATS, "F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32}
DTYPES["I64"] = torch.int64

HOST = torch.device("cpu")

Pieces = Callable[[int, torch.device], Iterator[Tensor]]
"""Reads a weight for a device, about the given number of rows at a time. That number is a multiple of 16."""


class StoredTensor(NamedTuple):
    """A plain tensor in a file."""

    path: Path
    offset: int
    dtype: str
    shape: list[int]
    layout: None = None
    order: None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read_into(self, data: Tensor, start: int) -> None:
        """Fills `data`, host bytes, from byte `start` of the tensor on."""
        with self.path.open("rb") as file:
            _read(file, self.offset + start, data.numpy().data)

    def pieces(self, rows: int, device: torch.device = HOST) -> Iterator[Tensor]:
        length, *row = self.shape or [1]
        row_bytes = math.prod(row) * DTYPES[self.dtype].itemsize
        for start in range(0, length, rows):
            count = min(rows, length - start)
            self.read_into(data := host_buffer(count * row_bytes, device), start * row_bytes)
            yield data.to(device).view(DTYPES[self.dtype]).view(count, *row)

    def read(self) -> Tensor:
        return next(self.pieces(math.prod(self.shape[:1])))


def _read(file: BufferedReader, offset: int, data: memoryview | bytearray) -> None:
    file.seek(offset)
    if file.readinto(data) != len(data):
        raise ValueError(f"{file.name} was truncated while it was being read")


def _with_files(tensors: Iterable[StoredTensor]) -> Iterator[tuple[StoredTensor, BufferedReader]]:
    """Opens a file once for each run of its tensors."""
    for path, run in itertools.groupby(tensors, lambda tensor: tensor.path):
        with path.open("rb") as file:
            yield from ((tensor, file) for tensor in run)


def contents(tensors: Iterable[StoredTensor]) -> Iterator[bytearray]:
    for tensor, file in _with_files(tensors):
        _read(file, tensor.offset, data := bytearray(tensor.nbytes))
        yield data


def read_stack(tensors: Sequence[StoredTensor], device: torch.device) -> Tensor:
    """Tensors of one shape and dtype, in one transfer."""
    first = tensors[0]
    data = host_buffer(len(tensors) * first.nbytes, device)
    for (tensor, file), row in zip(_with_files(tensors), data.numpy().reshape(len(tensors), -1), strict=True):
        _read(file, tensor.offset, row.data)
    return data.to(device).view(DTYPES[first.dtype]).view(len(tensors), *first.shape)


class StoredModule(NamedTuple):
    path: str
    tensors: Mapping[str, StoredTensor]
    """By the last part of their names."""


class BatchedRead(NamedTuple):
    """How to read a weight together with the others that have the same `convert`, which stacks their rows."""

    convert: Callable[[Sequence[StoredModule], torch.device], Tensor]
    module: StoredModule


class Converted(NamedTuple):
    """A weight that takes work on its way in. With a layout, its pieces come packed. They may be on the host."""

    shape: list[int]
    pieces: Pieces
    layout: Layout | None = None
    order: Tensor | None = None
    """As in `nn.QuantizedLinear`."""
    batch: BatchedRead | None = None


Stored = StoredTensor | Converted


def in_memory(tensor: Tensor) -> Converted:
    return Converted(list(tensor.shape), lambda rows, device: (piece.to(device) for piece in tensor.split(rows)))


def check_floats(name: str, source: Stored) -> None:
    if isinstance(source, StoredTensor) and source.dtype not in FLOATS:
        raise ValueError(f"weight {name} must have dtype {' or '.join(FLOATS)}, got {source.dtype}")


def expert_names(path: str, count: int, projections: str) -> list[str]:
    return [f"{path}.{expert}.{part}_proj.weight" for expert in range(count) for part in projections.split("_")]


def matrices_of(name: str, stack: StoredTensor, path: str, projections: str) -> dict[str, StoredTensor]:
    """The weights of the experts at `path`, by name. Each stacks its `projections`, like `gate_up` or `down`."""
    (count, rows, columns), parts = stack.shape, projections.split("_")
    if rows % len(parts) or stack.dtype not in DTYPES:
        need = f"stack {len(parts)} matrices for each expert"
        raise ValueError(f"weight {name} must {need}, got {stack.dtype} {stack.shape}")
    shape = [rows // len(parts), columns]
    size = math.prod(shape) * DTYPES[stack.dtype].itemsize
    names = expert_names(path, count, projections)
    return {each: stack._replace(offset=stack.offset + at * size, shape=shape) for at, each in enumerate(names)}


def rows_of(name: str, source: Stored, runs: Sequence[range]) -> Stored:
    """Some ascending runs of a weight's rows."""
    shape, height = [sum(map(len, runs)), *source.shape[1:]], TILE if source.layout else 1
    check_floats(name, source)
    if isinstance(source, StoredTensor) and len(runs) == 1:
        row_bytes = math.prod(source.shape[1:]) * FLOATS[source.dtype].itemsize
        return source._replace(offset=source.offset + runs[0].start * row_bytes, shape=shape)
    for cut in (bound for run in runs for bound in (run.start, run.stop)):
        if cut % height and cut != source.shape[0]:
            raise ValueError(f"weight {name} is packed in tiles of {TILE} rows, so it cannot be split at {cut}")

    def pieces(count: int, device: torch.device) -> Iterator[Tensor]:
        first = 0
        for piece in source.pieces(count, device):
            for run in runs:
                start, stop = run.start // height - first, math.ceil(run.stop / height) - first
                if start < len(piece) and stop > 0:
                    yield piece[max(start, 0) : stop]
            if (first := first + len(piece)) * height >= runs[-1].stop:
                break

    return Converted(shape, pieces, source.layout, source.order)
