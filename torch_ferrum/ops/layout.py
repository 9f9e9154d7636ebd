"""The memory layouts that kernels can ask for. An argument in any other layout reaches them as a dense copy."""

from collections.abc import Callable

from torch import Tensor

from torch_ferrum.launch import Spec, coalesce
from torch_ferrum.ops import backends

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


def copy(target: Spec, source: Spec) -> Callable[[Tensor, Tensor], object]:
    """A launch of `target.copy_(source)`, on the back end's own kernel if it has one."""
    planner = getattr(backends.module(target.device, "movement"), "relayout", None)
    return planner(target, source) if planner and target.numel else Tensor.copy_
