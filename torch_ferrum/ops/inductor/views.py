"""Keeps a write to a view from landing on the wrong part of its base.

Torch rebuilds each written argument of a custom op from its base, with the strides and the storage offset seen while
tracing. That goes wrong in several ways if the base does not fill its storage, as an input `x[1:]` does not.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from torch_ferrum.inductor_internals import (
    WRITE,
    Written,
    accept_present_strides,
    force_stride_order,
    written_arguments,
    written_bases,
    written_values,
)
from torch_ferrum.ops.inductor.memory import updated, versions
from torch_ferrum.torch_internals import schema


def our_writes(graph: Graph) -> list[Node]:
    writes = graph.find_nodes(op="call_function", target=WRITE)
    return [node for node in writes if getattr(node.args[0], "namespace", None) == "ferrum"]


def starts_its_storage(tensor: Tensor) -> bool:
    return statically_known_true(tensor.storage_offset() == 0)


def _fills_its_storage(tensor: Tensor) -> bool:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return starts_its_storage(tensor) and any(guard_or_false(tensor.numel() == each) for each in (span, 0))


def refuse_misplaced(graph: Graph) -> None:
    for write in our_writes(graph):
        for argument in written_arguments(write):
            if cause := _cause_of_misplacement(argument):
                raise RuntimeError(
                    f"{write.args[0]}: {argument.name} must not be part of an input that starts inside its storage or "
                    f"has gaps, as `x[1:]` and `x[:, 1]` do, {cause}: Inductor would write to the wrong place. "
                    "Pass the whole tensor, or the part as an input of its own"
                )


def _cause_of_misplacement(argument: Written) -> str | None:
    base = argument.base.meta["val"]
    if torch.__version__ < "2.13" and not starts_its_storage(base):
        # Inductor adds the input's own offset again when it rebuilds a view of it or copies it.
        may_be_copied = len(argument.base.users) > 2  # besides this op and the write back
        if argument.is_strided or may_be_copied:
            return "before torch 2.13"
    if not argument.is_strided:
        return None
    source = _source_of_layout(argument.base)
    if _fills_its_storage(source.meta["val"]):
        return None
    if source.op != "placeholder":
        return "after an op of torch's has written to it"
    is_retyped = source.meta["val"].dtype != base.dtype
    return "in another dtype" if is_retyped and not starts_its_storage(source.meta["val"]) else None


def relaid_updates(graph: Graph) -> set[Node]:
    """Updates that were traced with a layout of their own, which they lose if Inductor does them in place."""
    sources = {_source_of_layout(base) for write in our_writes(graph) for base in written_bases(write)}
    return {
        node
        for node in sources
        if not all(_fills_its_storage(earlier.meta["val"]) for earlier in filter(None, map(updated, versions(node))))
    }


def _source_of_layout(base: Node) -> Node:
    """The latest version of the base that no custom op has made: those keep its strides and its offset."""
    return next(node for node in versions(base) if node.target is not operator.getitem or updated(node) is None)


def store_bases(graph: Graph) -> None:
    """Inductor decides late whether and how to store a tensor. One that is written must lie as it was traced."""
    ours = [node for node in graph.nodes if getattr(node.target, "namespace", None) == "ferrum"]
    written = [each for node in ours for each in written_values(node.target, node.args, node.kwargs)]
    # A base that cannot be written in place is first copied, through `as_strided`.
    strided = graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default) if written else []
    for base in sorted(set(map(_allocation, [*written, *strided]))):
        if base.op == "call_function":
            value = base.meta["val"]
            ranks = [value.dim() - value.dim_order().index(axis) for axis in range(value.dim())]
            with graph.inserting_after(base):
                stored = graph.call_function(force_stride_order, (base, ranks))
            base.replace_all_uses_with(stored)
            stored.update_arg(0, base)
            stored.meta["val"] = value
    for node in ours:
        # A pin closes the gaps of an update. To bring them back, Inductor would move it from under its views.
        if any(_allocation(each).op == "call_function" for each in written_values(node.target, node.args, node.kwargs)):
            accept_present_strides(node)


def _allocation(node: Node) -> Node:
    """Like `owner`, in a graph that writes in place. Its fake tensors no longer say what shares memory."""
    while True:
        call = node.all_input_nodes[0] if node.target is operator.getitem else node
        returns = schema(call.target).returns if hasattr(call.target, "overloadpacket") else []
        if not returns or returns[0].alias_info is None:
            return node
        node = call.all_input_nodes[0]
