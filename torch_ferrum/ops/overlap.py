"""Finds arguments of a mutating op that share memory."""

from torch_ferrum.launch import Spec


def _reaches(distance: int, axes: list[tuple[int, int]]) -> bool:
    """Whether two elements lie `distance` apart, given (stride, size) pairs with the largest stride last."""
    if not axes:
        return distance == 0
    *inner, (stride, size) = axes
    slack = sum(step * (count - 1) for step, count in inner)
    first, last = max(-((slack - distance) // stride), 1 - size), min((distance + slack) // stride, size - 1)
    return any(_reaches(distance - steps * stride, inner) for steps in range(first, last + 1))


def _axes(spec: Spec) -> list[tuple[int, int]]:
    pairs = zip(spec.strides, spec.shape, strict=True)
    return sorted((stride * spec.dtype.itemsize, size) for stride, size in pairs if size > 1)


def repeats_elements(spec: Spec) -> bool:
    """Whether a view may show one element twice, as an expanded or unfolded one does."""
    reach = 0
    for stride, size in _axes(spec):
        if stride <= reach:
            return spec.numel > 0
        reach += stride * (size - 1)
    return False


def interleave(first: Spec, second: Spec, distance: int) -> bool:
    """Whether two views, `distance` bytes apart, are sure to share no element, like `kv[:, 0]` and `kv[:, 1]`."""
    alike = first.dtype == second.dtype and _axes(first) == _axes(second) and not repeats_elements(first)
    return alike and not _reaches(distance, _axes(first))
