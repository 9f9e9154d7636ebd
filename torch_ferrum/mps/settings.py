"""Packs the struct that a kernel takes first. The layout is read from the shader, so Python names fields only."""

import array
import ctypes
import functools
import re
from collections.abc import Mapping
from typing import Any

from torch_ferrum.mps.runtime import shaders

_SCALARS = {"bool": ctypes.c_bool, "int": ctypes.c_int32, "long": ctypes.c_int64, "float": ctypes.c_float}


def pack(file: str, kernel: str, values: Mapping[str, Any]) -> list[int]:
    """As 32-bit words. A nested struct is a mapping or None, and an array may be given in part; the rest is zero."""
    return array.array("i", bytes(_filled(_settings_type(file, kernel), values, kernel))).tolist()


@functools.cache
def _settings_type(file: str, kernel: str) -> Any:
    code = re.sub("//.*", "", shaders.source(file))
    (name,) = re.findall(rf"kernel void {kernel}\(\s*constant (\w+)&", code)
    return _type(code, name)


def _type(code: str, name: str) -> Any:
    if name in _SCALARS:
        return _SCALARS[name]
    (body,) = re.findall(rf"struct {name} {{(.*?)}};", code, re.DOTALL)
    fields = [
        (field, _type(code, kind) * int(length) if length else _type(code, kind))
        for kind, declarators in re.findall(r"(\w+) ([^;]+);", body)
        for field, length in re.findall(r"(\w+)(?:\[(\d+)\])?", declarators)
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _filled(kind: Any, value: Any, name: str) -> Any:
    if issubclass(kind, ctypes.Structure):
        fields = dict(kind._fields_)
        if value is not None and value.keys() != fields.keys():
            raise TypeError(f"{name} has the fields {sorted(fields)}, got {sorted(value)}")
        return kind(**{field: _filled(fields[field], each, field) for field, each in (value or {}).items()})
    if issubclass(kind, ctypes.Array):
        if len(value) > kind._length_:
            raise ValueError(f"on Metal, {name} must have at most {kind._length_} dimensions, got {list(value)}")
        return kind(*(_filled(kind._type_, each, name) for each in value))
    if kind is ctypes.c_int32 and kind(value).value != value:
        raise ValueError(f"on Metal, {name} must be below 2 ** 31, got {value}")
    return kind(value)
