"""Keeps the copies that a write can tell from their source.

Inductor drops `x.clone()`, `x + 0` and the like, as if nothing were ever written, and later turns updates back into
writes. Two tensors then share memory: a write to the copy lands in `x`, or a returned copy changes with `x`. So each
tensor that is written or leaves the graph is *pinned* first, behind an op that Inductor knows nothing about. After its
simplifications, the pin becomes a clone if the tensor no longer has memory of its own, and otherwise goes.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_ferrum.inductor_internals import WRITE, written_bases
from torch_ferrum.ops.inductor.memory import owner, storage, updated, versions, written_inputs

aten = torch.ops.aten


def _copy(x: Tensor, name: str, memory_format: torch.memory_format) -> Tensor:
    return x.clone(memory_format=memory_format)


_library = torch.library.Library("ferrum_inductor", "DEF")
# The name keeps two pins of one tensor from being merged.
_library.define("pin(Tensor x, str name, MemoryFormat memory_format) -> Tensor")
_library.impl("pin", _copy, "CompositeExplicitAutograd")
PIN = torch.ops.ferrum_inductor.pin.default


def at_risk(graph: Graph) -> set[Node]:
    """The tensors that must keep memory of their own, and might not."""
    written = written_inputs(graph)
    bases = [base for node in graph.nodes if node.target is WRITE for base in written_bases(node)]
    if not written and not bases:
        return set()
    bases += filter(None, map(updated, graph.nodes))
    leaving = [*graph.output_node().all_input_nodes, *written.values()]
    found = {each for node in (*bases, *leaving) if storage(node) is not None and _may_vanish(each := owner(node))}
    for latest, *earlier in map(versions, leaving):
        # Inductor updates an input in place even if it then overwrites that input with something else.
        if earlier and earlier[-1] in written and owner(written[earlier[-1]]) is not latest:
            found.add(latest)
    return found


def pin(node: Node) -> None:
    value = node.meta["val"]
    is_contiguous = statically_known_true(sym_eq(value.stride(), value.new_empty(value.shape).stride()))
    memory_format = torch.contiguous_format if is_contiguous else torch.preserve_format
    with node.graph.inserting_after(node):
        marker = node.graph.call_function(PIN, (node, node.name, memory_format))
    node.replace_all_uses_with(marker, lambda user: user is not marker)
    marker.meta = {key: each for key, each in node.meta.items() if key in ("val", "partitioner_tag", "custom")}
    node.meta["val"] = value.clone(memory_format=memory_format)


def _may_vanish(node: Node) -> bool:
    """Whether a simplification might put another tensor in the place of this new one."""
    if node.op != "call_function" or node.target in (PIN, operator.getitem):
        return False
    if node.target is aten.slice_scatter.default:
        return statically_known_true(sym_eq(node.meta["val"].shape, node.all_input_nodes[1].meta["val"].shape))
    return updated(node) is None


def resolve(marker: Node) -> None:
    source = marker.all_input_nodes[0]
    if not _has_own_memory(source, marker.meta["val"]):
        *_, memory_format = marker.args
        source = _clone(source, memory_format)
    marker.replace_all_uses_with(source)
    marker.graph.erase_node(marker)


def _clone(node: Node, memory_format: Any = torch.preserve_format) -> Node:
    """It comes as early as it can, so that the next update of `node` need not wait for it and can be in place."""
    last_input = node.graph.find_nodes(op="placeholder")[-1:]
    with node.graph.inserting_after(max([node, *last_input])):
        clone = node.graph.call_function(aten.clone.default, (node,), {"memory_format": memory_format})
    clone.meta["val"] = node.meta["val"].clone(memory_format=memory_format)
    return clone


def _has_own_memory(node: Node, like: Tensor) -> bool:
    value, root = node.meta["val"], owner(node)
    if not statically_known_true(sym_eq((value.storage_offset(), *value.stride()), (0, *like.stride()))):
        return False
    while node is not root and len(node.users) == 1:
        node = node.all_input_nodes[0]
    return len(node.users) == 1 and root.op == "call_function" and updated(root) is None


def save_old_values(write: Node) -> None:
    """Inductor always writes in place to an input that is viewed in another dtype, even if its old values are read."""
    for base in written_bases(write):
        if owner(base).op != "placeholder" or owner(base).meta["val"].dtype == base.meta["val"].dtype:
            continue
        for old in [node for node in write.graph.nodes if node < write and storage(node) is storage(base)]:
            readers = [user for user in old.users if user > write and not _overwrites(user, old)]
            clone = _clone(old) if readers else old
            for reader in readers:
                reader.replace_input_with(old, clone)


def _overwrites(node: Node, old: Node) -> bool:
    return updated(node) is old or (node.target is aten.copy_.default and node.args[0] is old)
