"""Argument checks. They also run on fake tensors with symbolic sizes; the caller adds the op's name to each error."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)


def require(holds: bool, name: str, need: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{name} must {need}, got {list(got) if isinstance(got, torch.Size) else got!r}")


def dtype_in(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def tensor(name: str, given: Tensor | None, shape: Sequence[int | str], *dtypes: torch.dtype) -> None:
    """Checks a tensor, if present. A string in `shape` names a size that may be anything."""
    if given is None:
        return
    dtype_in(name, given, dtypes)
    pairs = zip(shape, given.shape, strict=False)
    if given.dim() != len(shape) or not all(isinstance(want, str) or want == got for want, got in pairs):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(given.shape)}")


def norm_weight(name: str, given: Tensor | None, x: Tensor) -> None:
    """The weight of an RMS norm over the rows of x. In float32 it can hold a `1 + weight` unrounded."""
    tensor(name, given, x.shape[-1:], *dict.fromkeys((x.dtype, torch.float32)))


def float_rows(name: str, given: Tensor) -> None:
    dtype_in(name, given, FLOATS)
    require(given.dim() > 0, name, "have at least one dimension", given.shape)


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, name, f"be one of {', '.join(choices)}", value)


def epsilon(eps: float) -> None:
    require(0 <= eps < math.inf, "eps", "be finite and not negative", eps)
