"""Reading and editing Inductor's functional aten graphs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ferrum.inductor_internals import UNSAFE_VIEWS, detect_fake_mode, enable_python_dispatcher, is_erased
from torch_ferrum.ops.checks import FLOATS
from torch_ferrum.torch_internals import schema

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type
COPIES = (aten.clone, aten.alias)
RESHAPES = (aten.view, aten.reshape, *UNSAFE_VIEWS)
_INHERITED = ("partitioner_tag", "stack_trace", "recompute", "ac_graph_id", "seq_nr", "custom")


def value(node: Node) -> Any:
    """The node's fake result."""
    return node.meta.get("val")


def calls(node: object, *ops: Any) -> bool:
    """Whether `node` calls any overload of these ops."""
    return isinstance(node, Node) and getattr(node.target, "overloadpacket", node.target) in ops


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, with defaults filled in."""
    declared = schema(node.target).arguments
    given = {argument.name: each for argument, each in zip(declared, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | dict(node.kwargs)


def operand(node: Node, at: int = 0) -> Any:
    return node.args[at]


def operands(node: object, op: Any) -> list[tuple[Any, Any]]:
    """Both orders of the operands of a plain sum or product. Empty for any other node."""
    if not isinstance(node, Node) or not calls(node, op) or len(node.args) != 2 or node.kwargs.get("alpha", 1) != 1:
        return []
    first, second = node.args
    return [(first, second), (second, first)]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are equal whatever their symbols stand for. Asking adds no guard."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def is_over_last(node: Node) -> bool:
    """Whether a reduction keeps every dimension, and runs over the last alone."""
    given, rank = arguments(node), value(node).dim()
    axes = [given.get("dim")] if isinstance(given.get("dim"), int) else list(given.get("dim") or ())
    return bool(given.get("keepdim")) and axes in ([-1], [rank - 1])


def permutation(node: Node) -> list[int]:
    return [axis % value(node).dim() for axis in operand(node, 1)]


def last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def keeps_values(node: Node, dtype: torch.dtype) -> bool:
    """Whether the node only copies its operand, or casts it between `dtype` and float32."""
    if calls(node, CAST):
        return {value(node).dtype, value(operand(node)).dtype} <= {dtype, torch.float32}
    return calls(node, *COPIES) or (
        calls(node, aten.expand, *RESHAPES) and same(value(node).shape, value(operand(node)).shape)
    )


def keeps_order(node: Node, dtype: torch.dtype) -> bool:
    return keeps_values(node, dtype) or calls(node, *RESHAPES)


def source(node: Any, dtype: torch.dtype, skips: Callable[[Node, torch.dtype], bool] = keeps_values) -> Any:
    """The earliest node that `node` is made from by steps that `skips` accepts."""
    while isinstance(node, Node) and skips(node, dtype):
        node = operand(node)
    return node


def onwards(node: Node, skips: Callable[[Node], bool]) -> Iterator[Node]:
    """The node, then each sole user that `skips` accepts."""
    yield node
    while len(node.users) == 1 and skips(node := next(iter(node.users))):
        yield node


def only_feeds(node: Node, *ends: Node) -> bool:
    """Whether `node` is no longer needed once `ends` are replaced."""
    seen, pending = set(ends), [node]
    while pending:
        if (current := pending.pop()) not in seen:
            if current.op == "output" or current.is_impure() or current > max(ends):
                return False
            seen.add(current)
            pending += current.users
    return True


def _is_opaque(node: Node) -> bool:
    """Whether Inductor can fuse nothing with the node."""
    is_ours = getattr(node.target, "namespace", None) == "ferrum"
    return node.op != "call_function" or is_ours or calls(node, aten.mm, aten.addmm, aten.bmm, operator.getitem)


def is_stored(node: Node, end: Node) -> bool:
    """Whether Inductor keeps this value in memory anyway, so that handing it to an op at `end` costs no kernel."""
    while getattr(node.target, "is_view", False) and only_feeds(node, end):
        node = operand(node)
    return _is_opaque(node) or not only_feeds(node, end)


def is_last(node: Node) -> bool:
    """Whether no kernel of Inductor's reads the node. If one did, it would take in the steps before for nothing."""
    return all(_is_opaque(user) or (calls(user, aten.alias, *RESHAPES) and is_last(user)) for user in node.users)


def is_float(node: Node) -> bool:
    return is_tensor(node) and value(node).dtype in FLOATS


class Edit:
    """Builds the nodes that take the place of `old`."""

    def __init__(self, old: Node) -> None:
        self._old = old

    def call(self, target: Any, *args: Any, **options: Any) -> Node:
        with self._old.graph.inserting_before(self._old):
            node = self._old.graph.call_function(target, args, options)
        # The tags tell the partitioner of a training graph where the node belongs.
        node.meta = {key: each for key, each in self._old.meta.items() if key in _INHERITED}
        fakes = map_arg(args, value)
        with detect_fake_mode(fakes), enable_python_dispatcher():
            node.meta["val"] = target(*fakes, **options)
        return node

    def reshaped(self, node: Node, shape: Sequence[Any]) -> Node:
        return self.call(aten.reshape.default, node, list(shape))

    def finish(self, new: Node, old: Node | None = None) -> None:
        """Later nodes rely on the old strides. Those that only rearrange are redone until the strides agree."""
        rearranging = onwards(old or self._old, lambda node: calls(node, aten.permute, *COPIES, *RESHAPES))
        old = next(rearranging)
        while not _same_strides(value(new), value(old)) and (following := next(rearranging, None)):
            old = self._old = following
            if calls(old, aten.permute):
                new = self.call(aten.permute.default, new, operand(old, 1))
            elif calls(old, *RESHAPES):
                new = self.reshaped(new, operand(old, 1))
        if not _same_strides(value(new), value(old)):
            order = sorted(range(value(old).dim()), key=lambda axis: -hint(value(old).stride(axis)))
            new = self.call(
                aten.clone.default, self.call(aten.permute.default, new, order), memory_format=torch.contiguous_format
            )
            new = self.call(aten.permute.default, new, [order.index(axis) for axis in range(len(order))])
        old.replace_all_uses_with(new)
        erase(old)


def hint(size: Any) -> int:
    """The size in the call that is being compiled."""
    return size if isinstance(size, int) else size.node.hint


def _same_strides(first: Tensor, second: Tensor) -> bool:
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in axes)


def erase(node: Node) -> None:
    """Removes the node and whatever only it needed, so that later rewrites see the true users.

    Torch would keep its own attention, which it takes for random even without dropout.
    """
    pending = [node]
    while pending:
        node = pending.pop()
        if (
            not node.users
            and not is_erased(node)
            and node.op == "call_function"
            and not node.is_impure(impure_random=False)
        ):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
