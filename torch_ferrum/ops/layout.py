"""The memory layouts that kernels can ask for. An argument in any other layout reaches them as a dense copy."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, coalesce

Layout = Callable[[Spec], bool]


def strided(spec: Spec) -> bool:
    """Any strides."""
    return True


def vectors(spec: Spec) -> bool:
    """The last dimension is contiguous."""
    return not spec.shape or spec.shape[-1] <= 1 or spec.strides[-1] == 1


def matrix(spec: Spec) -> bool:
    """One stride steps through all leading dimensions."""
    return len(coalesce(spec.shape[:-1], spec.strides[:-1])[0]) == 1


def rows(spec: Spec) -> bool:
    """A matrix with contiguous rows."""
    return matrix(spec) and vectors(spec)


def dense(spec: Spec) -> bool:
    """Contiguous."""
    return spec.numel <= 1 or coalesce(spec.shape, spec.strides)[1] == ((1,),)


def records(spec: Spec) -> bool:
    """Packed bytes, which kernels read as wider words."""
    return dense(spec) and not spec.misalignment


def filters(spec: Spec) -> bool:
    """Contiguous, with the second dimension in its place or innermost. Its stride tells which."""
    if spec.strides[1] != 1:
        return dense(spec)
    shape, strides = ((values[0], *values[2:], values[1]) for values in (spec.shape, spec.strides))
    return dense(spec._replace(shape=shape, strides=strides))


def through_copies(launch: Launch, copied: Collection[int], written: Collection[int]) -> Launch:
    """Runs `launch` on dense copies of the tensors at the positions `copied`, and copies the written ones back."""

    def run(*tensors: Tensor) -> None:
        staged = list(tensors)
        for at in copied:
            staged[at] = tensors[at].clone(memory_format=torch.contiguous_format)
        launch(*staged)
        for at in copied:
            if at in written:
                tensors[at].copy_(staged[at])

    return run
