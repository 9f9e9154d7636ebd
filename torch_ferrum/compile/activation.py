"""Recognizes an activation in any spelling, by evaluating it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torch_ferrum.compile.graph import aten, calls, keeps_order, only_feeds, operand, value
from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.torch_internals import without_dispatch_modes

# Functions built from these are analytic, so two that agree on many points agree everywhere.
_SMOOTH = (
    aten.add,
    aten.sub,
    aten.mul,
    aten.div,
    aten.neg,
    aten.reciprocal,
    aten.pow,
    aten.exp,
    aten.erf,
    aten.tanh,
    aten.sigmoid,
)
_MOST_STEPS = 24


def activation_after(start: Node) -> tuple[str, list[Node]]:
    """The activation that is all that becomes of `start`, and its nodes in order. Without one, "none" and `start`."""
    dtype = value(start).dtype
    with without_dispatch_modes():
        sizes = torch.logspace(-6, 2.3, 200, dtype=torch.float64, device="cpu")
        points = torch.cat([-sizes, sizes])
        known = {name: function(points) for name, function in ACTIVATIONS.items() if name != "none"}
        results: dict[Node, Tensor] = {start: points}
        while len(results) < _MOST_STEPS:
            users = sorted({user for node in results for user in node.users} - results.keys())
            node = next((user for user in users if _is_step(user, results, points, dtype)), None)
            if node is None:
                break
            step: Any = (lambda first, *rest, **options: first) if keeps_order(node, dtype) else node.target
            results[node] = step(*map_arg(node.args, results.get), **node.kwargs)
            for name, expected in known.items():
                matches = torch.allclose(results[node], expected, rtol=1e-6, atol=1e-7)
                if matches and value(node).dtype == dtype and only_feeds(start, node):
                    return name, sorted(results)
    return "none", [start]


def _is_step(node: Node, results: dict[Node, Tensor], points: Tensor, dtype: torch.dtype) -> bool:
    if keeps_order(node, dtype):
        return operand(node) in results
    if not all(each in results for each in node.all_input_nodes) or node.kwargs.get("rounding_mode"):
        return False
    # Operands of different shapes would broadcast.
    shapes = {str(value(each).shape) for each in node.all_input_nodes}
    return len(shapes) == 1 and (calls(node, *_SMOOTH) or (calls(node, aten.relu) and results[operand(node)] is points))
