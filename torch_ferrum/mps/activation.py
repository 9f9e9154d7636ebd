"""Activation functions."""

import dataclasses
from typing import Any

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mixture import ClampedSwiGLU
from torch_ferrum.mps.runtime.launcher import QUAD, Grid, Shader, divide_up, in_quads, row_stride

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "clamped_swiglu")


def activation_settings(activation: str | ClampedSwiGLU) -> dict[str, Any]:
    if isinstance(activation, str):
        return {"activation": ACTIVATIONS.index(activation), "clamping": None}
    return {"activation": ACTIVATIONS.index("clamped_swiglu"), "clamping": dataclasses.asdict(activation)}


def _plan(out: Spec, x: Spec, activation: str | ClampedSwiGLU, up: Spec | None, gated: bool) -> Launch:
    rows, width = out.matrix().shape
    return Shader(
        "activation.activate_rows",
        (x.dtype,),
        Grid.of_threads(divide_up(width, QUAD), rows),
        width=width,
        x_stride=row_stride(x),
        up_stride=row_stride(up),
        **activation_settings(activation),
        gated=gated,
        has_up=up is not None,
        aligned=in_quads(out, x, up),
    )


def gelu(out: Spec, x: Spec) -> Launch:
    launch = _plan(out, x, "gelu", None, gated=False)
    return lambda out, x: launch(out, x, None)


def softcap(out: Spec, x: Spec, limit: float) -> Launch:
    rows, width = out.matrix().shape
    grid, sizes = Grid.of_threads(divide_up(width, QUAD), rows), {"width": width, "x_stride": row_stride(x)}
    return Shader("activation.cap_rows", (x.dtype,), grid, **sizes, limit=limit, aligned=in_quads(out, x))


def gated_activation(out: Spec, x: Spec, activation: str | ClampedSwiGLU, up: Spec | None) -> Launch:
    return _plan(out, x, activation, up, gated=True)
