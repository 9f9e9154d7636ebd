"""Stands in for the objects that `torch.mps.compile_shader` returns, and binds arguments as they do."""

import ctypes
import functools
import math

import torch

from metal_emulator import compiler
from metal_emulator.translation import BUFFERS
from torch_ferrum.launch import Spec

MAX_THREADS = 1024
MAX_INLINE_BYTES = 4096
_UNUSED = -1
_CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    **{name: getattr(torch, name) for name in ("int32", "int16", "int8", "uint8")},
}


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(ctypes.c_ulong)),
        ("buffer_count", ctypes.c_uint),
        ("backwards", ctypes.c_uint),
        ("threads", ctypes.c_uint * 3),
        ("group_size", ctypes.c_uint * 3),
    )


@functools.cache
def _dispatcher():
    # A PyDLL keeps the interpreter's lock, so Python threads take turns, as they do on torch's one Metal queue.
    dispatch = ctypes.PyDLL(compiler.runtime(), ctypes.RTLD_GLOBAL).dispatch
    dispatch.restype = ctypes.c_char_p
    return dispatch


class Library:
    """Unlike Apple's compiler, this one finds a fault in the source only when a kernel is asked for."""

    def __init__(self, source):
        if not source.isascii():
            raise SyntaxError("the source must be ASCII")
        self._source = source

    def __getattr__(self, name):
        return Kernel(name, compiler.kernel_library(self._source, name))


class Kernel:
    """Its calls run the threads forwards and backwards in turn."""

    def __init__(self, name, path):
        self._name, self._dispatch, self._backwards = name, _dispatcher(), False
        library = ctypes.CDLL(path)
        self._entry = ctypes.cast(library.emulator_run, ctypes.c_void_p)
        self._needed_bytes = (ctypes.c_long * BUFFERS)(*[_UNUSED] * BUFFERS)
        library.emulator_describe(self._needed_bytes)

    def __call__(self, *arguments, threads=None, group_size=None, arg_casts=None):
        if len(arguments) > BUFFERS or any(needed != _UNUSED for needed in self._needed_bytes[len(arguments) :]):
            raise RuntimeError(f"{self._name}: {len(arguments)} arguments do not bind its buffers")
        casts = arg_casts if isinstance(arg_casts, dict) else dict.fromkeys(range(len(arguments)), arg_casts)
        with torch.utils._python_dispatch._disable_current_modes():
            tensors = [self._bind(index, argument, casts.get(index)) for index, argument in enumerate(arguments)]
        spans = [word for tensor in tensors for word in (tensor.data_ptr(), Spec.of(tensor).span * tensor.itemsize)]
        if threads is None:
            threads = next(argument.numel() for argument in arguments if torch.is_tensor(argument))
        buffers = (ctypes.c_ulong * len(spans))(*spans)
        job = _Dispatch(self._entry, buffers, len(tensors), self._backwards, *_grid(threads, group_size))
        self._backwards = not self._backwards
        if failure := self._dispatch(ctypes.byref(job)):
            raise RuntimeError(f"{self._name}: {failure.decode()}")

    def _bind(self, index, argument, cast):
        if torch.is_tensor(argument):
            return argument
        first = argument[0] if isinstance(argument, list | tuple) and argument else argument
        if not isinstance(first, int | float):
            raise RuntimeError(f"{self._name}: argument {index} has the unsupported type {type(argument).__name__}")
        values = torch.tensor(argument, dtype=torch.int64 if isinstance(first, int) else torch.float32, device="cpu")
        values = values.to(_CASTS[cast]) if cast else values
        # Metal would read the wrong bytes without a word.
        needed = self._needed_bytes[index]
        if needed not in (_UNUSED, 0, values.nbytes) or values.nbytes > MAX_INLINE_BYTES:
            raise RuntimeError(f"{self._name}: argument {index} has {values.nbytes} bytes, the kernel reads {needed}")
        return values


def _grid(threads, group_size):
    threads = [threads] if isinstance(threads, int) else list(threads)
    if group_size is None:
        group_size = [min(threads[0], MAX_THREADS)] + [1] * (len(threads) - 1)
    group_size = [group_size] if isinstance(group_size, int) else list(group_size)
    if not 0 < len(threads) == len(group_size) < 4 or not all(0 < count < 2**32 for count in threads + group_size):
        raise RuntimeError(f"cannot dispatch {threads} threads in groups of {group_size}")
    if math.prod(group_size) > MAX_THREADS:
        raise ValueError(f"Threadgroup size exceeds {MAX_THREADS} limit")
    return [(*counts, 1, 1)[:3] for counts in (threads, group_size)]
