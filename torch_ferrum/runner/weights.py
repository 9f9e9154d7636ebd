"""Reads safetensors files straight into a model's weights, with no mapping and no second copy."""

import contextlib
import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor
from tqdm import tqdm

from torch_ferrum.runner.model import Decoder
from torch_ferrum.runner.transfer import host_buffer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_READERS = 8  # one thread copies from the page cache far slower than a GPU's bus takes data


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: list[int]


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file, but does not tell the offsets.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, 8 + size + entry["data_offsets"][0], entry["dtype"], entry["shape"])
        for name, entry in header.items()
    }


def check(model: Decoder, stored: Mapping[str, StoredTensor]) -> None:
    weights = dict(model.stored_weights())
    for name, weight in weights.items():
        if name not in stored:
            raise ValueError(f"the checkpoint has no weight {name}")
        _, _, dtype, shape = stored[name]
        if shape != list(weight.shape):
            raise ValueError(f"weight {name} must have shape {list(weight.shape)} to match the config, got {shape}")
        if dtype not in _DTYPES:
            raise ValueError(f"weight {name} must have dtype {' or '.join(_DTYPES)}, got {dtype}")
    if unused := [name for name in stored if name not in weights and not name.endswith(".inv_freq")]:
        warnings.warn(f"the config has no place for {len(unused)} stored weights, such as {unused[0]}", stacklevel=3)


@contextlib.contextmanager
def reading(model: Decoder, stored: Mapping[str, StoredTensor], progress: bool) -> Iterator[None]:
    """Reads the weights in other threads while the block runs."""
    piece_size = min(max(model.weight_bytes // 1024, 2**16), 2**22)  # elements; keeps the buffers near 1% of the model
    local = threading.local()

    @torch.inference_mode()
    def read(source: StoredTensor, index: int, piece: Tensor) -> int:
        dtype = _DTYPES[source.dtype]
        size, is_direct = len(piece) * dtype.itemsize, piece.is_cpu and piece.dtype == dtype
        if not is_direct and len(getattr(local, "buffer", ())) < size:
            local.buffer = host_buffer(piece_size * dtype.itemsize, model.device)
        data = piece.view(torch.uint8) if is_direct else local.buffer[:size]
        with source.path.open("rb") as file:
            file.seek(source.offset + index * piece_size * dtype.itemsize)
            if file.readinto(data.numpy().data) != size:
                raise ValueError(f"{source.path} was truncated while it was being read")
        if not is_direct:
            piece.copy_(data.view(dtype).to(piece.device))
        return piece.nbytes

    readers = ThreadPoolExecutor(_READERS)
    try:
        with tqdm(desc="Loading", total=model.weight_bytes, unit="B", unit_scale=True, disable=not progress) as bar:
            jobs = [
                readers.submit(read, stored[name], index, piece)
                for name, weight in model.stored_weights()
                for index, piece in enumerate(weight.view(-1).split(piece_size))
            ]
            yield
            for job in jobs:
                bar.update(job.result())
    finally:
        readers.shutdown(cancel_futures=True)
