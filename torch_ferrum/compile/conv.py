"""Convolution, with its bias and activation."""

import torch
from torch.fx import Node

from torch_ferrum.compile.activation import activation_after
from torch_ferrum.compile.graph import RESHAPES, Edit, arguments, aten, calls, value
from torch_ferrum.compile.judge import Judge, can_take, spec
from torch_ferrum.ops import layout


def rewrite(node: Node, judge: Judge) -> bool:
    if not calls(node, aten.convolution):
        return False
    given = arguments(node)
    x, weight, bias = given["input"], given["weight"], given["bias"]
    steps = [list(given[name]) for name in ("stride", "padding", "dilation")]
    is_static = all(isinstance(each, int) for each in (given["groups"], *steps[0], *steps[1], *steps[2]))
    if given["transposed"] or not is_static or not can_take(node, x, weight, *filter(None, [bias])):
        return False
    if value(x).dim() != value(weight).dim() or not layout.filters(spec(weight)):
        return False
    activation, nodes = activation_after(node)
    if any(calls(each, *RESHAPES) for each in nodes):
        activation, nodes = "none", [node]
    if not judge.approves("conv", spec(node), spec(weight), groups=given["groups"]):
        return False
    edit = Edit(nodes[-1])
    edit.finish(edit.call(torch.ops.ferrum.conv.default, x, weight, bias, *steps, given["groups"], activation))
    return True
