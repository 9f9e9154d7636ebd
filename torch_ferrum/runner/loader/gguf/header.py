"""The header of a GGUF file.

The `gguf` package supplies the format's tables. Its own reader trusts the counts in a file, and takes seconds over a
vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from gguf import GGUFValueType as Value

from torch_ferrum.quant import ggml
from torch_ferrum.runner.loader.stored import FLOATS, StoredTensor

_SCALARS = {
    **{Value.UINT8: "B", Value.UINT16: "H", Value.UINT32: "I", Value.UINT64: "Q", Value.BOOL: "?"},
    **{Value.INT8: "b", Value.INT16: "h", Value.INT32: "i", Value.INT64: "q", Value.FLOAT32: "f", Value.FLOAT64: "d"},
}
_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")
_MAX_COUNT = 1 << 24
"""Far beyond any vocabulary. It bounds the memory that a damaged count in a large file can take."""


class Entry(NamedTuple):
    type_name: str
    shape: list[int]
    data: StoredTensor
    """For a block type, its bytes by row."""
    scales: tuple[float, ...] = ()
    """For NVFP4, what to multiply by: one number, or one for each matrix of a stack."""


class GgufHeader(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Entry]


class _FieldReader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self.subject = data, 0, "the header"

    def take(self, size: int) -> bytes:
        if size > len(self.data) - self.at:
            raise ValueError(f"the file ends inside {self.subject}")
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def count(self, what: str, least_bytes: int) -> int:
        (count,) = _LENGTH.unpack(self.take(8))
        if count > _MAX_COUNT or count * least_bytes > len(self.data) - self.at:
            raise ValueError(f"{self.subject} has a {what} of {count}, more than the file can hold")
        return count

    def text(self) -> str:
        return self.take(self.count("string length", 1)).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != Value.ARRAY:
            return self.values(kind, 1)[0]
        (kind,) = self.numbers("I")
        return self.values(kind, self.count("length", 8 if kind == Value.STRING else 1))

    def values(self, kind: Value, count: int) -> list[Any]:
        if kind == Value.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"{self.subject} has the unsupported value type {kind}")
        return list(self.numbers(_SCALARS[kind], count))


def read_header(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file: it starts with {magic!r}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(_FieldReader(data), path)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None


def _parse(cursor: _FieldReader, path: Path) -> GgufHeader:
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        raise ValueError(f"the version must be 2 or 3, in little-endian order, got {version}")
    tensor_count, field_count = cursor.count("tensor count", 24), cursor.count("field count", 13)
    fields: dict[str, Any] = {}
    for index in range(field_count):
        name = _name(cursor, "field", index, fields)
        fields[name] = cursor.value()
    described: dict[str, tuple[list[int], int, int]] = {}
    for index in range(tensor_count):
        name = _name(cursor, "tensor", index, described)
        (rank,) = cursor.numbers("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"tensor {name} must have 1 to 4 dimensions, got {rank}")
        described[name] = list(cursor.numbers("Q", rank))[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]

    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"field general.alignment must be a power of two, got {alignment!r}")
    start = cursor.at + -cursor.at % alignment
    tensors = {
        name: _entry(name, shape, kind, path, start + offset, len(cursor.data))
        for name, (shape, kind, offset) in described.items()
    }
    return GgufHeader(fields, tensors)


def _name(cursor: _FieldReader, what: str, index: int, seen: dict[str, Any]) -> str:
    cursor.subject = f"the name of {what} {index}"
    name = cursor.text()
    cursor.subject = f"{what} {name[:100]}"
    if name in seen:
        raise ValueError(f"{cursor.subject} occurs twice")
    return name


def _entry(name: str, shape: list[int], kind: int, path: Path, offset: int, file_size: int) -> Entry:
    type_name = _TYPE_NAMES.get(kind, str(kind))
    if type_name not in FLOATS and type_name not in ggml.TYPES:
        supported = ", ".join([*ggml.TYPES, *FLOATS])
        raise ValueError(f"tensor {name} has the unsupported type {type_name}; supported: {supported}")
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
    if shape[-1] % block or (block > 1 and len(shape) not in (2, 3)):
        raise ValueError(f"tensor {name} of type {type_name} must be a matrix of {block}-column blocks, got {shape}")
    if (end := offset + math.prod(shape) // block * block_bytes) > file_size:
        raise ValueError(f"the file is truncated: tensor {name} {shape} would end at byte {end} of {file_size}")
    if type_name in FLOATS:
        return Entry(type_name, shape, StoredTensor(path, offset, type_name, shape))
    return Entry(type_name, shape, StoredTensor(path, offset, "U8", [*shape[:-1], shape[-1] // block * block_bytes]))


def field(fields: dict[str, Any], name: str, kind: Any, default: Any = ...) -> Any:
    """A field of the given type. Without a default, it must be present."""
    if name not in fields and default is ...:
        raise ValueError(f"the GGUF file has no field {name}")
    if name in fields and not isinstance(fields[name], kind):
        raise ValueError(f"the GGUF field {name} must be of type {kind.__name__}, got {str(fields[name])[:60]}")
    return fields.get(name, default)
