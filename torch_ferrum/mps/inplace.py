"""Elementwise updates in place, on any strides."""

import math

from torch_ferrum.launch import Launch, Spec, in_memory_order
from torch_ferrum.mps.runtime.launcher import QUAD, Grid, Shader, divide_up, in_quads


def add_inplace(x: Spec, y: Spec | None, alpha: float) -> Launch:
    target, source = in_memory_order(x, y or x)
    return Shader(
        "inplace.update_elements",
        (x.dtype,),
        Grid.of_threads(divide_up(target.shape[-1], QUAD), math.prod(target.shape[:-1])),
        shape=target.shape[::-1],
        x_strides=target.strides[::-1],
        y_strides=source.strides[::-1],
        dimensions=len(target.shape),
        factor=alpha,
        adds=y is not None,
        aligned=in_quads(target, source),
    )


def scale_inplace(x: Spec, scale: float) -> Launch:
    update = add_inplace(x, None, scale)
    return lambda x: update(x, None)
