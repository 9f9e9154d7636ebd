"""Activation functions."""

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.kernel import QUAD, Grid, Kernel, divide_up, in_quads, row_stride

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu")


def _plan(out: Spec, x: Spec, activation: str, gated: bool) -> Launch:
    rows, width = out.matrix().shape
    return Kernel(
        "activation.activate_rows",
        (x.dtype,),
        Grid.of_threads(divide_up(width, QUAD), rows),
        width=width,
        x_stride=row_stride(x),
        activation=ACTIVATIONS.index(activation),
        gated=gated,
        aligned=in_quads(out, x),
    )


def gelu(out: Spec, x: Spec) -> Launch:
    return _plan(out, x, "gelu", gated=False)


def gated_activation(out: Spec, x: Spec, activation: str) -> Launch:
    return _plan(out, x, activation, gated=True)
