"""Finds arguments of a mutating op that share memory."""

from torch_ferrum.launch import Spec


def _reaches(distance: int, axes: list[tuple[int, int, int]]) -> bool:
    """Whether steps can add up to `distance`, given axes (stride, fewest, most steps) in order of stride."""
    if not axes:
        return distance == 0
    *inner, (stride, fewest, most) = axes
    least, greatest = sum(step * low for step, low, _ in inner), sum(step * high for step, _, high in inner)
    first, last = max(-((greatest - distance) // stride), fewest), min((distance - least) // stride, most)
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
    own, other = _axes(first), _axes(second)
    if first.dtype != second.dtype or [stride for stride, _ in own] != [stride for stride, _ in other]:
        return False
    axes = [(stride, 1 - size, own_size - 1) for (stride, own_size), (_, size) in zip(own, other, strict=True)]
    return not (repeats_elements(first) or repeats_elements(second) or _reaches(distance, axes))
