"""Makes random ops give eager's numbers for a seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ferrum.compile.graph import arguments, calls
from torch_ferrum.inductor_internals import FUSED_ATTENTION, config, decompositions

SETTINGS = {"fallback_random": True}
"""Inductor's own generator gives other numbers for a seed, and needs a kernel to seed it."""

_NO_REORDERING = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
"""In torch 2.11, these passes would swap draws."""


def _bernoulli(probabilities: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    return torch.ops.aten.bernoulli.Tensor(torch.empty_like(probabilities), probabilities, generator=generator)


def decompositions_for(settings: dict[str, Any]) -> dict[Any, Callable[..., Any]] | None:
    """Even with `fallback_random`, Inductor's own would turn `bernoulli` into `rand`, which draws other numbers."""
    if not settings["fallback_random"]:
        return None
    with config.patch(SETTINGS):
        return {**decompositions(), torch.ops.aten.bernoulli.default: _bernoulli}


def _draws(node: Node) -> bool:
    if calls(node, *FUSED_ATTENTION):
        return bool(arguments(node)["dropout_p"])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def compile_in_order(compile_graph: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Wraps the compiler of an aten graph, since Inductor applies the back end's settings anew just before that."""
    with config.patch(_NO_REORDERING if sum(map(_draws, module.graph.nodes)) > 1 else {}):
        return compile_graph(module, *args, **kwargs)
