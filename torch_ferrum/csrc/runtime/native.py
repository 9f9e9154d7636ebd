"""Loads the C++ library and makes launches of its kernels. kernel.h is the other side."""

import ctypes
import functools
import os
import struct
import sys
from itertools import compress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torch_ferrum.csrc.build import EXTENSIONS
from torch_ferrum.launch import Launch, Spec
from torch_ferrum.recording.diversion import Diversion

LIBRARY = Path(__file__).parents[1] / "libferrum.so"

Argument = Spec | None | int | float
_INTEGER, _REAL = -1, -2
_BASES = {extension: base for base, (extension, _) in EXTENSIONS.items()}


class EncodedCall(NamedTuple):
    """A kernel and all of its arguments but the tensors' addresses."""

    kernel: str
    encoded: bytes
    """The kernel's address, then the arguments."""


diversion = Diversion()
diverted = diversion.to
"""A sink gets an `EncodedCall`, and the workspace as a last tensor."""


@functools.cache
def library() -> ctypes.CDLL:
    if not LIBRARY.exists():
        raise ImportError(f"torch_ferrum's CPU kernels are not built: {LIBRARY} is missing. Run `pip install -e .`")
    loaded = ctypes.CDLL(str(LIBRARY))
    for text in (loaded.ferrum_instruction_sets, loaded.ferrum_compiler, loaded.ferrum_error):
        text.restype = ctypes.c_char_p
    loaded.ferrum_workspace.restype = ctypes.c_int64
    suffix = "dylib" if sys.platform == "darwin" else "so"
    libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"))
    loaded.ferrum_use_threads(libtorch.torch_parallel_for, libtorch.torch_get_num_threads)
    return loaded


def supported_instruction_sets() -> list[str]:
    """Those that this processor runs, from the plainest to the best."""
    return library().ferrum_instruction_sets().decode().split()


@functools.cache
def instruction_set() -> str:
    supported = supported_instruction_sets()
    chosen = os.environ.get("FERRUM_ISA") or supported[-1]
    if chosen not in supported:
        raise RuntimeError(f"FERRUM_ISA must be one of {', '.join(supported)} on this processor, got {chosen!r}")
    return chosen


def base_instruction_set() -> str:
    """The chosen set, or the one that it extends."""
    return _BASES.get(instruction_set(), instruction_set())


def uses_extension() -> bool:
    return instruction_set() in _BASES


def raise_last_error() -> NoReturn:
    raise IndexError(library().ferrum_error().decode())


def _encode(argument: Argument) -> bytes:
    if isinstance(argument, float):
        return struct.pack("qd", _REAL, argument)
    if isinstance(argument, int):
        return struct.pack("qq", _INTEGER, argument)
    if argument is None:
        return struct.pack("qq", 0, 0)
    words = (argument.dtype.itemsize, len(argument.shape), *argument.shape, *argument.strides)
    return struct.pack(f"{len(words)}q", *words)


def flat(spec: Spec | None) -> Spec | None:
    """A dense tensor as a vector."""
    return spec and spec._replace(shape=(spec.numel,), strides=(1,))


def matrix(spec: Spec | None) -> Spec | None:
    return spec and spec.matrix()


def launch(name: str, *arguments: Argument, dtype: torch.dtype | None = None) -> Launch:
    """A launch of the C++ function `name` for `dtype`, by default that of the first argument.

    The arguments follow the function's parameters, with None for an absent tensor. The launch takes the tensors.
    """
    specs = [argument for argument in arguments if argument is None or isinstance(argument, Spec)]
    dtype = dtype or next(filter(None, specs)).dtype
    kernel = f"{name}_{str(dtype).removeprefix('torch.')}"
    address = ctypes.cast(library()[f"ferrum_{base_instruction_set()}_{kernel}"], ctypes.c_void_p).value
    encoded = b"".join([struct.pack("P", address), *map(_encode, arguments), struct.pack("q", 0)])
    encoded_call = EncodedCall(kernel, encoded)
    workspace_bytes = library().ferrum_workspace(encoded)
    if workspace_bytes < 0:
        raise TypeError(f"the kernel {kernel} does not take the arguments {arguments}")
    workspace = Spec.dense((workspace_bytes,), torch.uint8, torch.device("cpu")) if workspace_bytes else None
    present = [spec is not None for spec in (*specs, workspace)]
    new_workspace = workspace and workspace.allocator()
    run, address_of = library().ferrum_launch, Tensor.data_ptr
    pack = struct.Struct("".join("P" if is_present else "8x" for is_present in present)).pack  # 8x is a null pointer

    def call(*tensors: Tensor | None) -> None:
        if new_workspace:
            tensors += (new_workspace(),)
        if diversion.sink is not None:
            diversion.sink(encoded_call, tensors if workspace else (*tensors, None))
        elif run(encoded, pack(*map(address_of, compress(tensors, present)))):  # type: ignore[arg-type]
            raise_last_error()

    return call
