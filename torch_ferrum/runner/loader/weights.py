"""Reads a checkpoint's files straight into a model's weights, with no mapping and no second copy."""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from torch_ferrum.ops import backends
from torch_ferrum.ops.checks import require
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.engine.transfer import host_buffer, is_asynchronous
from torch_ferrum.runner.loader import parameters
from torch_ferrum.runner.loader.stored import FLOATS, HOST, BatchedRead, Converted, Stored, StoredTensor, check_floats
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import OffsetNorm

_CONVERTED_PIECES = 2  # times as large as plain ones, as each takes dozens of ops
_BATCHED_PIECES = 8  # on a GPU, where a batch need not stay in a cache
_AT_ONCE = contextlib.nullcontext()
_READERS = 8  # one thread copies from the page cache far slower than a GPU's bus takes data


def check(model: Decoder, stored: Mapping[str, Stored]) -> None:
    weights = dict(parameters.stored_weights(model))
    for name, weight in weights.items():
        if name not in stored:
            raise ValueError(f"the checkpoint has no weight {name}")
        source, shape = stored[name], stored[name].shape
        if shape != list(weight.shape):
            raise ValueError(f"weight {name} must have shape {list(weight.shape)} to match the config, got {shape}")
        check_floats(name, source)
    if unused := [name for name in stored if name not in weights and not _is_idle(name, stored[name])]:
        warnings.warn(f"the config has no place for {len(unused)} stored weights, such as {unused[0]}", stacklevel=3)


def without_constants(stored: Mapping[str, Stored], shape: Architecture) -> dict[str, Stored]:
    """Checks the `stored_constants`, and returns the other tensors."""
    constants = shape.stored_constants
    for name in constants.keys() & stored.keys():
        values = [value for piece in stored[name].pieces(1 << 16, HOST) for value in piece.flatten().tolist()]
        require(values == [*constants[name]], name, f"be {[*constants[name]]} to match the config", values)
    return {name: source for name, source in stored.items() if name not in constants}


def _is_idle(name: str, source: Stored) -> bool:
    """Old checkpoints store RoPE's frequencies, AutoGPTQ's a bias of zeros, and others a tied head's scales."""
    is_derived = name.endswith((".inv_freq", "lm_head.weight_scale"))
    is_bias = name.endswith(".bias") and (isinstance(source, Converted) or source.dtype in FLOATS)
    return is_derived or (is_bias and not any(piece.any() for piece in source.pieces(1 << 24, HOST)))


def offset_norms(model: Decoder, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Those weights that an `OffsetNorm` holds in another form than checkpoints do."""

    def converted(source: Stored, convert: Callable[[Tensor], Tensor]) -> Converted:
        return Converted(source.shape, lambda rows, device: map(convert, source.pieces(rows, device)))

    norms = {f"model.{path}.weight": each for path, each in model.named_modules() if isinstance(each, OffsetNorm)}
    return {name: converted(stored[name], norm.from_stored) for name, norm in norms.items() if name in stored}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _workshop(device: torch.device) -> torch.device:
    """Where weights are converted. Metal lacks float64 and float8."""
    return device if is_asynchronous(device) else HOST


def fill(source: Stored, weight: Tensor, piece_size: int, turn: AbstractContextManager[Any] = _AT_ONCE) -> None:
    """Writes about `piece_size` elements at a time, each time in its `turn`."""
    rows, start = max(piece_size // math.prod(source.shape[1:]) // TILE, 1) * TILE, 0
    for piece in source.pieces(rows, _workshop(weight.device)):
        with turn:
            weight[start : start + len(piece)] = piece.to(weight.dtype)
        start += len(piece)


def _in_batches(
    weights: Iterable[tuple[Stored, Tensor]], size: int
) -> Iterator[tuple[Stored, Tensor] | list[tuple[BatchedRead, Tensor]]]:
    """Gathers the small weights that convert alike into lists of up to `size` elements."""
    waiting: dict[object, list[tuple[BatchedRead, Tensor]]] = {}
    for source, weight in weights:
        if isinstance(source, Converted) and source.batch and (most := size // math.prod(source.shape)) > 1:
            batch = waiting.setdefault(source.batch.convert, [])
            batch.append((source.batch, weight))
            if len(batch) == most:
                yield waiting.pop(source.batch.convert)
        else:
            yield source, weight
    yield from waiting.values()


@contextlib.contextmanager
def reading(model: Decoder, stored: Mapping[str, Stored], progress: bool) -> Iterator[None]:
    """Reads the weights in other threads while the block runs."""
    piece_size = min(max(model.weight_bytes // 1024, 2**16), 2**22)  # elements; keeps the buffers near 1% of the model
    local = threading.local()
    turn = _AT_ONCE if backends.module(model.device, "runtime.device").THREAD_SAFE else threading.Lock()
    workshop = _workshop(model.device)
    batch_size = piece_size * (_CONVERTED_PIECES if workshop == HOST else _BATCHED_PIECES)

    @torch.inference_mode()
    def read(source: StoredTensor, index: int, piece: Tensor) -> int:
        dtype = FLOATS[source.dtype]
        size, is_direct = len(piece) * dtype.itemsize, piece.is_cpu and piece.dtype == dtype
        if not is_direct and len(getattr(local, "buffer", ())) < size:
            local.buffer = host_buffer(piece_size * dtype.itemsize, model.device)
        data = piece.view(torch.uint8) if is_direct else local.buffer[:size]
        source.read_into(data, index * piece_size * dtype.itemsize)
        if not is_direct:
            with turn:
                piece.copy_(data.view(dtype).to(workshop).to(piece.dtype))
        return piece.nbytes

    @torch.inference_mode()
    def convert(source: Converted, weight: Tensor) -> int:
        fill(source, weight, _CONVERTED_PIECES * piece_size, turn)
        return weight.nbytes

    @torch.inference_mode()
    def convert_batch(batch: list[tuple[BatchedRead, Tensor]]) -> int:
        stacked = batch[0][0].convert([each.module for each, _ in batch], workshop)
        with turn:
            for (_, weight), rows in zip(batch, stacked.chunk(len(batch)), strict=True):
                weight.copy_(rows)
        return stacked.nbytes

    def submit(work: tuple[Stored, Tensor] | list[tuple[BatchedRead, Tensor]]) -> list[Future[int]]:
        if isinstance(work, list):
            return [readers.submit(convert_batch, work)]
        source, weight = work
        if isinstance(source, Converted):
            return [readers.submit(convert, source, weight)]
        return [readers.submit(read, source, *piece) for piece in enumerate(weight.view(-1).split(piece_size))]

    readers = ThreadPoolExecutor(_READERS)
    try:
        with tqdm(desc="Loading", total=model.weight_bytes, unit="B", unit_scale=True, disable=not progress) as bar:
            with turn:
                weights = ((stored[name], weight) for name, weight in parameters.stored_weights(model))
                jobs = [job for work in _in_batches(weights, batch_size) for job in submit(work)]
                yield
            for job in jobs:
                bar.update(job.result())
    finally:
        readers.shutdown(cancel_futures=True)
