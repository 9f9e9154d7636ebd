"""Matrix products, with the norm before them and the bias, activation, gate and residual after them."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ferrum import inductor_internals as inductor
from torch_ferrum.compile import norm
from torch_ferrum.compile.activation import activation_after
from torch_ferrum.compile.graph import (
    COPIES,
    RESHAPES,
    Edit,
    arguments,
    aten,
    calls,
    hint,
    is_last,
    is_stored,
    is_tensor,
    only_feeds,
    onwards,
    operand,
    operands,
    same,
    value,
)
from torch_ferrum.compile.judge import Judge, can_take, spec
from torch_ferrum.ops import layout

GEMM = torch.ops.ferrum.gemm.default
PRODUCTS = (aten.mm, aten.addmm)


def _keeps_rows(node: Node) -> bool:
    return calls(node, *COPIES, *RESHAPES) and same(value(node).shape[-1:], value(operand(node)).shape[-1:])


@dataclass
class Epilogue:
    """Grows from a product, one step at a time."""

    end: Node
    shape: list[Any] | None = None
    """Of `end`, if a view has changed the product's."""
    bias: Node | None = None
    activation: str = "none"
    gated: bool = False
    residual: Node | None = None

    def take_views(self) -> None:
        for node in onwards(self.end, _keeps_rows):
            self.end, self.shape = node, operand(node, 1) if calls(node, *RESHAPES) else self.shape

    def take_term(self, shape: torch.Size | None = None) -> Node | None:
        """A tensor that is added: of this shape, or else of the result's."""
        self.take_views()
        user, *others = self.end.users
        for mine, term in operands(user, aten.add):
            if others or mine is not self.end or term is mine or not can_take(mine, term):
                continue
            if (
                same(value(term).shape, shape or value(mine).shape)
                and layout.rows(spec(term))
                and is_stored(term, user)
            ):
                self.end = user
                return term
        return None

    def take_activation(self) -> None:
        self.take_views()
        activation, nodes = activation_after(self.end)
        if not any(calls(node, *RESHAPES) for node in nodes[1:]):
            self.activation, self.end = activation, nodes[-1]

    def take_gate(self) -> None:
        """`activation(first half) * second half`."""
        gate, up = (_half(self.end, index) for index in range(2))
        if gate is None or up is None:
            return
        activation, nodes = activation_after(gate)
        for user in nodes[-1].users:
            if (nodes[-1], up) in operands(user, aten.mul) and only_feeds(self.end, user):
                self.activation, self.gated, self.end = activation, True, user
                self.shape = self.shape and [*self.shape[:-1], hint(value(user).shape[-1])]
                return


def _half(whole: Node, index: int) -> Node | None:
    """The node that holds the first or the second half of the last dimension."""
    columns, last = value(whole).shape[-1], (-1, value(whole).dim() - 1)
    if not isinstance(columns, int) or columns % 2:
        return None
    for user in whole.users:
        if (
            not calls(user, aten.slice, aten.split, aten.split_with_sizes)
            or (given := arguments(user))["dim"] not in last
        ):
            continue
        if calls(user, aten.slice):
            bounds = given["start"], given["end"], given["step"]
            wanted = range(index * columns // 2, (index + 1) * columns // 2)
            if not any(isinstance(bound, Node) for bound in bounds) and range(columns)[slice(*bounds)] == wanted:
                return user
        elif operand(user, 1) in (columns // 2, [columns // 2] * 2):
            return next(
                (part for part in user.users if calls(part, operator.getitem) and operand(part, 1) == index), None
            )
    return None


def _norm_before(x: Node) -> norm.NormMatch | None:
    """A weighted norm that only products use."""
    while _keeps_rows(x):
        x = operand(x)
    found = norm.match(x)
    return found if found and found.weight and layout.rows(spec(found.x)) and _only_multiplied(x) else None


def _only_multiplied(node: Node) -> bool:
    return all(
        calls(user, *PRODUCTS) or (calls(user, *COPIES, *RESHAPES) and _only_multiplied(user)) for user in node.users
    )


def rewrite(node: Node, judge: Judge) -> bool:
    if not calls(node, *PRODUCTS) or not node.users or node.kwargs or len(node.args) != 2 + calls(node, aten.addmm):
        return False
    *added, x, right = (operand(node, at) for at in range(len(node.args)))
    if not can_take(node, x, right, *added) or not layout.rows(spec(x)):
        return False
    steps, shape = Epilogue(node), value(node).shape
    if added and same(value(added[0]).shape, shape):
        steps.residual = added[0]
    elif added and not same(value(added[0]).shape, shape[1:]):
        return False
    else:
        steps.bias = added[0] if added else steps.take_term(shape[1:])
        steps.take_activation()
        if steps.activation == "none":
            steps.take_gate()
        steps.residual = steps.take_term()

    weight = spec(right).transposed(0, 1)
    before = _norm_before(x)
    if before and not judge.approves("norm_in_gemm", spec(x), weight):
        before = None
    # A sum that Inductor would have fused into its next kernel saves nothing.
    has_steps = steps.activation != "none" or steps.gated or steps.residual or (steps.bias and not added)
    saves_a_kernel = bool(before or (has_steps and is_last(steps.end)))
    if not judge.approves("gemm", spec(x), weight, fuses=saves_a_kernel):
        return False

    edit = Edit(steps.end)

    def as_matrix(tensor: Node) -> Node:
        columns = value(tensor).shape[-1]
        return edit.reshaped(
            tensor, [-1, columns if isinstance(columns, int) else edit.call(aten.sym_size.int, tensor, -1)]
        )

    prologue = (before.weight, before.eps) if before else (None, 1e-6)
    inputs = (as_matrix(before.x) if before else x, edit.call(aten.permute.default, right, [1, 0]), steps.bias)
    result = edit.call(
        GEMM, *inputs, steps.activation, steps.residual and as_matrix(steps.residual), steps.gated, *prologue, False
    )
    edit.finish(result if steps.shape is None else edit.reshaped(result, steps.shape))
    return True


def promise_constant_weights(graph: Graph) -> None:
    """An embedding's kernel is a barrier: after it, nothing queued before the graph can still be writing a weight."""
    if getattr(inductor.config.triton, "enable_pdl", False):
        return
    after_barrier: set[Node] = set()
    for node in graph.nodes:
        if calls(node, aten.embedding) or (is_tensor(node) and not after_barrier.isdisjoint(node.all_input_nodes)):
            after_barrier.add(node)
        if node.target is GEMM and len(node.args) == 9 and operand(node) in after_barrier:
            weight = operand(node, 1)
            while calls(weight, aten.permute):
                weight = operand(weight)
            if weight.op == "placeholder" and all(calls(user, aten.permute, aten.embedding) for user in weight.users):
                node.update_arg(8, True)
