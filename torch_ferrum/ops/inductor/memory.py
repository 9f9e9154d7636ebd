"""Which nodes of a functional aten graph share memory, or will once Inductor has turned updates back into writes."""

import operator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Graph, Node

from torch_ferrum.inductor_internals import INDEXED_UPDATES, WRITE, written_bases

aten = torch.ops.aten
_SCATTERS = (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter, aten.as_strided_scatter)


def storage(node: Any) -> UntypedStorage | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None


def owner(node: Node) -> Node:
    """The node that allocates what `node` is a view of."""
    while viewed := [each for each in _operands(node) if storage(each) is storage(node) is not None]:
        node = viewed[0]
    return node


def _operands(node: Node) -> list[Node]:
    """Looks through a tuple, such as that of `split`."""
    return (node.all_input_nodes[0] if node.target is operator.getitem else node).all_input_nodes


def updated(node: Node) -> Node | None:
    """The tensor that `node` is an updated version of, and that Inductor may overwrite with it."""
    first, *rest = node.args or [None]
    if node.target is operator.getitem and isinstance(first, Node) and first.target is WRITE:
        bases, index = written_bases(first), int(rest[0]) - len(first.meta["val"])  # type: ignore[arg-type]
        return bases[index] if index >= -len(bases) else None
    is_update = getattr(node.target, "overloadpacket", None) in (*INDEXED_UPDATES, *_SCATTERS)
    return node.all_input_nodes[0] if is_update else None


def versions(node: Node) -> list[Node]:
    """The owner of the node's memory, then that of each earlier version."""
    found = [owner(node)]
    while earlier := updated(found[-1]):
        found.append(owner(earlier))
    return found


def written_inputs(graph: Graph) -> dict[Any, Any]:
    """Each input that the graph ends by overwriting, and its new value."""
    return {node.args[0]: node.args[1] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
