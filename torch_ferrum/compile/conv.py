"""Convolution, with its bias and activation."""

import torch
from torch.fx import Node

from torch_ferrum.compile.activation import activation_after
from torch_ferrum.compile.graph import RESHAPES, Edit, arguments, aten, calls, value
from torch_ferrum.compile.judge import Judge, can_take, spec
from torch_ferrum.ops import layout

_STEPS = ("stride", "padding", "dilation")


def _gains(node: Node, judge: Judge) -> bool:
    given = arguments(node)
    x, weight, bias = given["input"], given["weight"], given["bias"]
    is_static = all(
        isinstance(each, int) for each in (given["groups"], *(step for name in _STEPS for step in given[name]))
    )
    if given["transposed"] or not is_static or not can_take(node, x, weight, *filter(None, [bias])):
        return False
    fits = value(x).dim() == value(weight).dim() and layout.filters(spec(weight))
    return fits and judge.approves("conv", spec(node), spec(weight), groups=given["groups"])


def rewrite(node: Node, judge: Judge) -> bool:
    if not calls(node, aten.convolution):
        return False
    # Inductor picks a memory layout for its own convolutions, and would convert to and from it around ours.
    peers = [node] if judge.always else node.graph.find_nodes(op="call_function", target=aten.convolution.default)
    if not all(_gains(each, judge) for each in peers):
        return False
    activation, nodes = activation_after(node)
    if any(calls(each, *RESHAPES) for each in nodes):
        activation, nodes = "none", [node]
    given, edit = arguments(node), Edit(nodes[-1])
    taken = [given[name] for name in ("input", "weight", "bias", *_STEPS, "groups")]
    edit.finish(edit.call(torch.ops.ferrum.conv.default, *taken, activation))
    return True
