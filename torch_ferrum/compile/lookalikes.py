"""Keeps Inductor from fusing what only looks like attention.

Its patterns compare ops, but not their axes, shapes or constants. So it takes a softmax over the queries, another order
of the axes or another mask for the attention that it knows, and computes that instead. It may see only plain cases.
"""

from collections.abc import Iterator

from torch.fx import Graph, Node

from torch_ferrum.compile.graph import (
    CAST,
    COPIES,
    RESHAPES,
    aten,
    calls,
    is_float,
    is_over_last,
    last_two_swapped,
    operand,
    permutation,
    same,
    value,
)

_HEADS_BEFORE_TOKENS = [0, 2, 1, 3]
_ELEMENTWISE = (CAST, *COPIES, aten.expand, aten.mul, aten.div)


def hide(graph: Graph) -> None:
    products = graph.find_nodes(op="call_function", target=aten.bmm.default)
    plain = set(map(_plain_softmax, products))
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if products and _is_softmax(node) and node not in plain:
            node.target, node.kwargs = aten.div.Tensor_mode, {"rounding_mode": None}  # the same, in no pattern


def _is_softmax(node: Node) -> bool:
    return calls(node, aten.div) and calls(operand(node), aten.exp) and calls(operand(node, 1), aten.sum)


def _steps(node: Node, *ops: object) -> Iterator[Node]:
    """The node, then each first operand, up to the first softmax or the first call of none of `ops`."""
    yield node
    while calls(node, *ops) and not _is_softmax(node) and isinstance(node := operand(node), Node):
        yield node


def _plain_softmax(product: Node) -> Node | None:
    """The softmax of `softmax(q @ k.mT * scale + mask) @ v`, if that is what this product ends."""
    *after, softmax = _steps(operand(product), *_ELEMENTWISE, *RESHAPES)
    if not _is_softmax(softmax) or not calls(shifted := operand(operand(softmax)), aten.sub):
        return None
    row_max, row_sum = operand(shifted, 1), operand(softmax, 1)
    if not (calls(row_max, aten.amax) and is_over_last(row_max) and is_over_last(row_sum)):
        return None
    *before, scores = _steps(operand(shifted), *_ELEMENTWISE, *RESHAPES, aten.add)
    if not calls(scores, aten.bmm) or not all(_keeps_scores(step, scores) for step in (*before, *after)):
        return None
    q, k, v = (_operand_steps(side) for side in (operand(scores), operand(scores, 1), operand(product, 1)))
    if q is None or k is None or v is None:
        return None
    batches = [shape[:-2] for step in (*before, *after, *q, *k, *v) if len(shape := _reshaped_from(step)) > 3]
    return softmax if all(same(batch, batches[0]) for batch in batches) and _has_usual_axes(q, k, v) else None


def _keeps_scores(step: Node, scores: Node) -> bool:
    if calls(step, aten.add) and (step.kwargs or not is_float(operand(step, 1))):
        return False
    return is_float(step) and same(value(step).shape[-2:], value(scores).shape[-2:])


def _operand_steps(side: Node) -> list[Node] | None:
    """What leads up to a batched product, from its one reshape on. None if that does more than merge the batch."""
    steps: list[Node] = []
    for step in _steps(side, *_ELEMENTWISE, *RESHAPES, aten.permute):
        if calls(step, *RESHAPES):
            if any(calls(each, *RESHAPES) for each in steps):
                break
            if not same(value(step).shape[-2:], _reshaped_from(step)[-2:]):
                return None
        steps.append(step)
    return steps


def _reshaped_from(step: Node) -> tuple[int, ...]:
    return value(operand(step)).shape if calls(step, *RESHAPES) else ()


def _has_usual_axes(*operands: list[Node]) -> bool:
    """Patterns transpose the keys, and some first permute all three operands from [batch, tokens, heads, D]."""
    q, k, v = ([permutation(step) for step in steps if calls(step, aten.permute)] for steps in operands)
    if not k or k[0] != last_two_swapped(len(k[0])):
        return False
    return not (q and k[1:] and v) or q[0] == k[1] == v[0] == _HEADS_BEFORE_TOKENS
