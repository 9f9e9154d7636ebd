"""A case: an op, its reference, and inputs built from a seed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.ops.checks import FLOATS
from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing.batching import BATCHINGS, Batching
from torch_ferrum.testing.batching import Arguments as Arguments


class Draw:
    """Seeded random tensors. They are made on the CPU, so every device gets the same values."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * std + mean).to(self.dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Always float32."""
        return torch.rand(shape, generator=self.generator) * (high - low) + low

    def integers(self, *shape: int, high: int, low: int = 0, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    function: Callable[..., Any]
    """Under test. Takes the built arguments by keyword, and returns a tensor, several or None."""
    reference: Callable[..., Any]
    """The same in plain PyTorch. It runs on the CPU, in float64 and in the dtype under test."""
    build: Callable[[Draw], Arguments]
    """Makes the arguments on the CPU. Their strides, offsets and shared memory carry over to the device."""
    mutates: Sequence[str] = ()
    """The arguments that the op writes."""
    exact: bool = False
    """Allows no rounding error. Results that are not floats are always compared exactly."""
    dtypes: Sequence[torch.dtype] = FLOATS
    batching: Batching | None = None
    """For `check_invariance`, such as `by_rows("x")`."""

    def __str__(self) -> str:
        return f"{self.op}: {self.name}"

    def arguments(self, dtype: torch.dtype, seed: int = 0) -> Arguments:
        return self.build(Draw(dtype, seed))


def builtin(
    op: str,
    name: str,
    build: Callable[..., Arguments],
    *sizes: Any,
    exact: bool = False,
    dtypes: Sequence[torch.dtype] = FLOATS,
    **options: Any,
) -> Case:
    """A case for an overload of `torch.ops.ferrum`, on the arguments `build(draw, *sizes, **options)`."""
    spec = OPS[op]
    overload = getattr(getattr(torch.ops.ferrum, spec.name), spec.overload)
    return Case(
        op,
        name,
        overload,
        functools.partial(_reference_by_keyword, op),
        lambda draw: build(draw, *sizes, **options),
        [spec.names[at] for at in spec.written],
        exact,
        dtypes,
        BATCHINGS.get(spec.name),
    )


def _reference_by_keyword(op: str, /, **arguments: Any) -> Any:
    spec = OPS[op]
    defaults = spec.bind(())
    return spec.reference(*(arguments.get(name, default) for name, default in zip(spec.names, defaults, strict=True)))
