"""Binds a Triton function to everything but its pointers, so that a launch costs little."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import ALIGNMENT, Launch, Spec, bucket
from torch_ferrum.torch_internals import current_cuda_device, current_raw_stream
from torch_ferrum.triton.common import language
from torch_ferrum.triton.runtime import compiler, internals
from torch_ferrum.triton.runtime.device import hardware

Config = TypeVar("Config")

TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

_MOST_ENCODED = 16384
_encoded: dict[tuple[internals.Encoder, int], list[Any]] = {}
"""Descriptors by their address, which torch's allocator repeats. Encoding a few takes longer than a launch."""


def in_aligned_rows(spec: Spec) -> bool:
    """Whether the last dimension is contiguous and every row starts on a 16-byte boundary, as bulk copies need."""
    steps = [stride for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size > 1]
    aligned = all(step > 0 and step * spec.dtype.itemsize % ALIGNMENT == 0 for step in [*steps, spec.shape[-1]])
    return (
        aligned and not spec.misalignment and spec.strides[-1] == 1 and 0 < min(spec.shape) <= max(spec.shape) < 2**31
    )


class TmaDescriptor:
    """In place of a pointer: a tensor `in_aligned_rows` that the tensor memory accelerator (TMA) moves in blocks."""

    _thread = threading.local()

    def __init__(self, spec: Spec, block: list[int], swizzled: bool = True) -> None:
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        name, shape = TYPE_NAMES[spec.dtype], list(spec.shape)
        layout = NVMMASharedLayout.get_default_for(block, tl.str_to_ty(name, None))
        if not swizzled:
            layout = NVMMASharedLayout(0, layout.element_bitwidth, len(block))
        strides = [stride if size > 1 else shape[-1] for size, stride in zip(shape, spec.strides, strict=True)]
        self.device = spec.device
        self.type = internals.descriptor_type(name, block, layout)
        self._describe = lambda tensor: TensorDescriptor(tensor, shape, strides, block, layout)
        self._kind = TensorDescriptor
        self._fields: dict[str, Any] = {}

    def describe(self, tensor: Tensor) -> Any:
        if not hasattr(self._thread, "has_context"):
            # The driver encodes descriptors only in a thread that has a current context.
            torch.cuda.set_device(self.device)
            self._thread.has_context = True
        # Triton takes longer to check a descriptor than to launch, so the later ones are copies of the first.
        if not self._fields:
            self._fields = vars(self._describe(tensor)) | {"base": None}
        descriptor = object.__new__(self._kind)
        vars(descriptor).update(self._fields, base=tensor)
        return descriptor

    def arguments(self, tensor: Tensor, encode: internals.Encoder | None) -> list[Any]:
        """What a launch takes for the tensor."""
        if encode is None:
            return [self.describe(tensor)]
        found = _encoded.get(key := (encode, tensor.data_ptr()))
        if found is None:
            if len(_encoded) >= _MOST_ENCODED:
                _encoded.clear()
            found = _encoded[key] = encode(self.describe(tensor))
        return found


class Kernel:
    """A launch of `programs` programs. The function takes its pointers first; `values` are the rest, by name.

    A second number of programs, which must stay below 65,536, is the grid's second axis. A function that takes
    `PDL` or `INVARIANT` is told whether launches overlap, or whether it runs under `batch_invariant`. With
    `same_bits_in_variants`, it is always compiled as in that mode.
    """

    def __init__(
        self,
        function: Any,
        programs: int | tuple[int, int],
        *pointers: Spec | TmaDescriptor | None,
        num_warps: int = 4,
        num_stages: int = 1,
        max_registers: int | None = None,
        **values: Any,
    ) -> None:
        self._device = next(pointer.device for pointer in pointers if pointer is not None)
        self._function, self._pointers = function, pointers
        self._grid = programs if isinstance(programs, tuple) else (programs, 1)
        self._hardware = hardware(self._device)
        values |= {"PDL": self._hardware.overlaps_launches, "INVARIANT": is_batch_invariant()}
        self._parameters = internals.parameters_of(function)
        self._values = tuple(values[name] for name in [*self._parameters][len(pointers) :])
        self._cluster = values.get("CLUSTER", 1)
        self._options = {"num_warps": num_warps, "num_stages": num_stages, "launch_pdl": values["PDL"]}
        # Which products the compiler fuses with a sum would differ from kernel to kernel.
        if values["INVARIANT"] or values.get("same_bits_in_variants"):
            self._options["enable_fp_fusion"] = False
        if max_registers:
            self._options["maxnreg"] = max_registers
        self._is_only_gpu = self._device.type == "cuda" and torch.cuda.device_count() == 1
        self._start: Callable[..., None] | None = None
        self._prefix: tuple = ()
        self._descriptors: list[tuple[Any, ...]] = []

    def __call__(self, *tensors: Tensor | None) -> None:
        index = self._device.index
        if index is None or compiler.ahead.wanted is not None:
            return self._off_device(tensors)
        if not self._is_only_gpu and current_cuda_device() != index:
            with torch.cuda.device(index):
                return _launch(self, *tensors)
        if self._start is None:
            self._start = self._load()
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        for at, descriptor, encode in self._descriptors:
            pointers[at : at + 1] = descriptor.arguments(tensors[at], encode)
        self._start(current_raw_stream(index), *self._prefix, *pointers, *self._values)

    def _load(self) -> Callable[..., None]:
        start, self._prefix, encoders = internals.starter(compiler.load(self._variant(), self._device), self._grid)
        places = [at for at, pointer in enumerate(self._pointers) if isinstance(pointer, TmaDescriptor)]
        described = [(at, self._pointers[at], encode) for at, encode in itertools.zip_longest(places, encoders)]
        self._descriptors = described[::-1]  # since each may grow into several arguments
        return start

    def _off_device(self, tensors: tuple[Tensor | None, ...]) -> None:
        """Compiles ahead, or runs in Triton's interpreter."""
        if compiler.ahead.wanted is None:
            from torch_ferrum.triton.runtime import interpreter

            pairs = zip(self._pointers, tensors, strict=True)
            typed = [t if t is None or t.dtype == p.dtype else triton.reinterpret(t, p.dtype) for p, t in pairs]  # type: ignore[union-attr]
            interpreter.run(self._function, self._grid, typed, self._values)
        elif isinstance(self._function, triton.JITFunction):
            compiler.ahead.wanted.setdefault((self._variant(), self._device), [])

    def _variant(self) -> compiler.Variant:
        constants: dict[tuple[int, ...], Any] = {}
        divisors: dict[tuple[int, ...], int] = {}

        def type_of(value: Any, kind: Any, path: tuple[int, ...]) -> Any:
            if value is None or kind is language.Const or (kind is language.Extent and value == 1):
                constants[path] = value
                return "constexpr"
            if isinstance(value, TmaDescriptor):
                return value.type
            if isinstance(value, Spec):
                if not value.misalignment:
                    divisors[path] = ALIGNMENT
                return f"*{TYPE_NAMES[value.dtype]}"
            if kind is language.Extents:
                return tuple(type_of(item, language.Extent, (*path, at)) for at, item in enumerate(value))
            if kind is language.Extent and value % 8 == 0:
                divisors[path] = 8
            return "fp32" if kind is language.Real else "i32" if kind is language.Count and value < 2**31 else "i64"

        arguments = zip(self._parameters.values(), (*self._pointers, *self._values), strict=True)
        types = tuple(type_of(value, kind, (at,)) for at, (kind, value) in enumerate(arguments))
        tables = tuple(constants.items()), tuple(divisors.items()), tuple(self._options.items())
        return compiler.Variant(self._function, types, *tables, self._hardware.capability, self._cluster)


_launch = Kernel.__call__
_watchers: set[Callable[[Kernel, Sequence[Tensor | None]], None]] = set()


def _watched_launch(kernel: Kernel, *tensors: Tensor | None) -> None:
    for watch in [*_watchers]:
        watch(kernel, tensors)
    _launch(kernel, *tensors)


@interrupts.contextmanager
def watching(note: Callable[[str, Sequence[Tensor | None]], None]) -> Iterator[None]:
    """Tells `note` the name and tensors of each launch by this thread. Outside the block, this costs nothing."""
    thread = threading.current_thread()

    def watch(kernel: Kernel, tensors: Sequence[Tensor | None]) -> None:
        if threading.current_thread() is thread:
            note(internals.name_of(kernel._function).lstrip("_"), tensors)

    def end() -> None:
        _watchers.discard(watch)
        Kernel.__call__ = _watched_launch if _watchers else _launch  # type: ignore[assignment, method-assign]

    with interrupts.finishing(end):
        _watchers.add(watch)
        Kernel.__call__ = _watched_launch  # type: ignore[assignment, method-assign]
        yield


class Grid(NamedTuple):
    programs: int
    arguments: dict[str, Any]


def tiling(rows: int, width: int, elements: int = 2048) -> Grid:
    """Cuts a matrix for `language.tile`."""
    columns = min(bucket(width), elements)
    height = elements // columns
    programs = triton.cdiv(rows, height) * triton.cdiv(width, columns)
    return Grid(programs, {"rows": rows, "width": width, "ROWS": height, "COLUMNS": columns})


_saved_names: dict[type, str] = {}


def saved_as(name: str) -> Callable[[type[Config]], type[Config]]:
    """For a class of settings that tuning files know by another name than its own."""

    def register(config: type[Config]) -> type[Config]:
        _saved_names[config] = name
        return config

    return register


def config_name(config: tuple) -> str:
    """What tuning files call a named tuple of settings."""
    parts = (config_name(value) if isinstance(value, tuple) else str(value) for value in config if value is not None)
    return "-".join([_saved_names.get(type(config), type(config).__name__.lower()), *parts])


def at_matmul_precision(dtype: torch.dtype, plan: Callable[[str], Launch]) -> Launch:
    """For float32, follows torch's setting at the time of each call; Triton's own default is TF32."""
    if dtype != torch.float32:
        return plan("ieee")
    planned = functools.cache(plan)
    return lambda *tensors: planned("tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee")(*tensors)
