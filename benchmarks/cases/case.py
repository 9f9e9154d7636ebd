"""What a kernel benchmark consists of."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]
Contender = Callable[..., Callable[[], Any]]
"""Takes the inputs, does any set-up that is not to be timed, and returns the call that is."""
Checker = Callable[..., Callable[[Any], None]]
"""Takes the inputs, and returns a function that raises on a wrong result."""

# These leave room for peers that round after every step.
NMSE_LIMITS = {torch.float32: 1e-9, torch.float16: 1e-5, torch.bfloat16: 1e-4}


class WrongOutput(Exception):
    """What was about to be timed computes something else."""


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Inputs]
    ours: Contender
    peers: Mapping[str, Contender]
    checker: Checker
    moved_bytes: int
    """Each input read once and each output written once."""
    operations: int = 0
    target: float | None = None
    """The speed-up over the best peer."""
    against: Collection[str] = ()
    """The peers that the target speaks of, if not all."""
    variants: Mapping[str, Contender] = field(default_factory=dict)
    """Other ways to call our op. They are shown but not judged."""
    warm: bool = False
    """Whether every call gets the same inputs, which may then stay in the cache."""


def calling(function: Callable[..., Any], **options: Any) -> Contender:
    """A contender with no set-up."""
    return lambda *inputs: functools.partial(function, *inputs, **options)


def random(device: torch.device, dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device=device, dtype=dtype).normal_(std=scale)


def label(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]


def close_to(reference: Callable[..., Any], part: Callable[[Any], Any] = lambda result: result) -> Checker:
    """Compares `part` of a result with `reference` on float32 copies of the inputs."""

    def checker(*inputs: Tensor) -> Callable[[Any], None]:
        expected = _tensors(
            reference(*(x.to(torch.float32, copy=True) if x.is_floating_point() else x for x in inputs))
        )

        def check(result: Any) -> None:
            for want, got in zip(expected, _tensors(part(result)), strict=True):
                _compare(want, got)

        return check

    return checker


def _tensors(result: Any) -> Inputs:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _compare(want: Tensor, got: Tensor) -> None:
    if got.shape != want.shape:
        raise WrongOutput(f"shape {list(got.shape)}, expected {list(want.shape)}")
    if not want.is_floating_point():
        if not torch.equal(want, got):
            raise WrongOutput(f"{int((want != got).sum())} of {want.numel()} indices differ")
        return
    nmse = float((got - want).square().mean() / want.square().mean())
    if not nmse <= NMSE_LIMITS[got.dtype]:
        raise WrongOutput(f"NMSE {nmse:.2g}, limit {NMSE_LIMITS[got.dtype]:g}")
