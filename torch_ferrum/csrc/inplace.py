"""Elementwise updates in place."""

from torch_ferrum.csrc import native
from torch_ferrum.launch import Launch, Spec, coalesce


def _in_memory_order(*views: Spec) -> list[Spec]:
    """Views of one shape with as few dimensions as possible, the first view's smallest stride last."""
    order = sorted(range(len(views[0].shape)), key=lambda axis: -views[0].strides[axis])
    shape, strides = coalesce(
        *([sizes[axis] for axis in order] for sizes in (views[0].shape, *(view.strides for view in views)))
    )
    return [view._replace(shape=shape, strides=steps) for view, steps in zip(views, strides, strict=True)]


def scale_inplace(x: Spec, scale: float) -> Launch:
    return native.launch("scale_inplace", *_in_memory_order(x), float(scale))


def add_inplace(x: Spec, y: Spec, alpha: float) -> Launch:
    return native.launch("add_inplace", *_in_memory_order(x, y.broadcast_to(x.shape)), float(alpha))
