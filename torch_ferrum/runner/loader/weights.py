"""Reads a checkpoint's files straight into a model's weights, with no mapping and no second copy."""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor
from tqdm import tqdm

from torch_ferrum.ops import backends
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.engine.transfer import host_buffer, is_asynchronous
from torch_ferrum.runner.loader import parameters
from torch_ferrum.runner.loader.stored import FLOATS, HOST, Converted, Stored, StoredTensor, check_floats
from torch_ferrum.runner.models.decoder import Decoder

_CONVERTED_PIECES = 2  # times as large as plain ones, as each takes dozens of ops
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


def _is_idle(name: str, source: Stored) -> bool:
    """Old checkpoints store RoPE's frequencies, and AutoGPTQ's a bias of zeros for every projection."""
    is_bias = name.endswith(".bias") and isinstance(source, StoredTensor) and source.dtype in FLOATS
    return name.endswith(".inv_freq") or (is_bias and not next(source.pieces(1 << 24, HOST)).any())


@contextlib.contextmanager
def reading(model: Decoder, stored: Mapping[str, Stored], progress: bool) -> Iterator[None]:
    """Reads the weights in other threads while the block runs."""
    piece_size = min(max(model.weight_bytes // 1024, 2**16), 2**22)  # elements; keeps the buffers near 1% of the model
    local = threading.local()
    turn = contextlib.nullcontext() if backends.module(model.device, "runtime.device").THREAD_SAFE else threading.Lock()
    workshop = model.device if is_asynchronous(model.device) else HOST  # Metal lacks float64 and float8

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
        rows, start = max(_CONVERTED_PIECES * piece_size // math.prod(source.shape[1:]) // TILE, 1) * TILE, 0
        for piece in source.pieces(rows, workshop):
            with turn:
                weight[start : start + len(piece)] = piece.to(weight.dtype)
            start += len(piece)
        return weight.nbytes

    def submit(source: Stored, weight: Tensor) -> list[Future[int]]:
        if isinstance(source, Converted):
            return [readers.submit(convert, source, weight)]
        return [readers.submit(read, source, *piece) for piece in enumerate(weight.view(-1).split(piece_size))]

    readers = ThreadPoolExecutor(_READERS)
    try:
        with tqdm(desc="Loading", total=model.weight_bytes, unit="B", unit_scale=True, disable=not progress) as bar:
            with turn:
                weights = parameters.stored_weights(model)
                jobs = [job for name, weight in weights for job in submit(stored[name], weight)]
                yield
            for job in jobs:
                bar.update(job.result())
    finally:
        readers.shutdown(cancel_futures=True)
