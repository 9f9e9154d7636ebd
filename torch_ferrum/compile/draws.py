"""Makes random ops give eager's numbers for a seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_ferrum.compile.graph import arguments, calls
from torch_ferrum.inductor_internals import FUSED_ATTENTION, config

SETTINGS = {"fallback_random": True}
"""Inductor's own generator gives other numbers for a seed, and needs a kernel to seed it."""

_NO_REORDERING = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
"""In torch 2.11, these passes would swap draws."""


def _draws(node: Node) -> bool:
    if calls(node, *FUSED_ATTENTION):
        return bool(arguments(node)["dropout_p"])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def compile_in_order(compile_graph: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Wraps the compiler of an aten graph, since Inductor applies the back end's settings anew just before that."""
    with config.patch(_NO_REORDERING if sum(map(_draws, module.graph.nodes)) > 1 else {}):
        return compile_graph(module, *args, **kwargs)
