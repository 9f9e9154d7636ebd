"""Compiles each instantiation of a kernel template on its first launch."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[1]

_HOST_NAME = "instantiated"
_OWN_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@functools.cache
def source(file: str) -> str:
    """The file with our headers pasted in, since Metal gets only this text."""
    pasted: set[str] = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        return _OWN_INCLUDE.sub(lambda include: paste(include[1]), (FOLDER / name).read_text(encoding="ascii"))

    return paste(file)


@functools.cache
def compiled(file: str, function: str) -> Callable[..., None]:
    """`function` is a kernel's name with its template arguments."""
    instantiation = f'template [[host_name("{_HOST_NAME}")]] [[kernel]] decltype({function}) {function};\n'
    return getattr(torch.mps.compile_shader(source(file) + instantiation), _HOST_NAME)
