"""Elementwise updates in place."""

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec, in_memory_order


def scale_inplace(x: Spec, scale: float) -> Launch:
    return native.launch("scale_inplace", in_memory_order(x, x)[0], float(scale))


def add_inplace(x: Spec, y: Spec, alpha: float) -> Launch:
    return native.launch("add_inplace", *in_memory_order(x, y), float(alpha))
