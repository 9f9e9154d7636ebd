"""Attention, as one of torch's fused ops or written out."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_ferrum.compile.graph import (
    CAST,
    RESHAPES,
    Edit,
    arguments,
    aten,
    calls,
    erase,
    is_float,
    is_over_last,
    is_tensor,
    keeps_order,
    keeps_values,
    last_two_swapped,
    only_feeds,
    onwards,
    operand,
    operands,
    permutation,
    same,
    source,
    value,
)
from torch_ferrum.compile.judge import Judge, can_take, spec
from torch_ferrum.inductor_internals import FUSED_ATTENTION
from torch_ferrum.ops import layout
from torch_ferrum.ops.attention import MAX_HEAD_SIZE


class AttentionMatch(NamedTuple):
    """Its tensors all have three dimensions, or all four."""

    end: Node
    q: Node
    k: Node
    v: Node
    scale: float | None
    mask: Node | None = None
    causal: bool = False
    mask_hides: bool = False
    """Whether the mask is True where a key is hidden."""


def _match_fused(node: Node) -> AttentionMatch | None:
    given, used = arguments(node), [user for user in node.users if user.users]
    q, k, v = given["query"], given["key"], given["value"]
    if given["dropout_p"] or len(used) != 1 or not calls(used[0], operator.getitem) or operand(used[0], 1) != 0:
        return None
    # Torch aligns the first query with the first key, and we the last with the last.
    if isinstance(given["scale"], Node) or (given["is_causal"] and not same(value(q).shape[2:3], value(k).shape[2:3])):
        return None
    return AttentionMatch(
        used[0], q, k, v, given["scale"], given.get("attn_mask") or given.get("attn_bias"), given["is_causal"]
    )


def _constant(node: Any) -> Any:
    """The value of a tensor that is filled with one."""
    return operand(node) if calls(node, aten.scalar_tensor) else operand(node, 1) if calls(node, aten.full) else None


def _reduces(node: Node, op: Any, rows: Node) -> bool:
    return calls(node, op) and operand(node) is rows and is_over_last(node)


def _softmax_input(weights: Node, dtype: torch.dtype) -> Node | None:
    if calls(weights, aten.where) and _constant(operand(weights, 1)) == 0:  # torch's zeros for a row with no key
        steps = [operand(weights)]
        for op in (aten.logical_not, aten.any, aten.logical_not, aten.eq):
            if not calls(steps[-1], op):
                return None
            steps.append(operand(steps[-1]))
        scores = _softmax_input(operand(weights, 2), dtype)
        _, any_key, _, is_masked, compared = steps
        is_plain = scores is source(compared, dtype) and operand(is_masked, 1) == -math.inf and is_over_last(any_key)
        return scores if is_plain else None
    if not calls(weights, aten.div) or weights.kwargs:
        return None
    powers, row_sum = operand(weights), operand(weights, 1)
    if not calls(powers, aten.exp) or not _reduces(row_sum, aten.sum, powers):
        return None
    shifted = operand(powers)
    if not calls(shifted, aten.sub) or shifted.kwargs:
        return None
    scores, row_max = operand(shifted), operand(shifted, 1)
    return source(scores, dtype) if _reduces(row_max, aten.amax, scores) else None


def _unscaled(node: Node, dtype: torch.dtype) -> tuple[Node, float]:
    node = source(node, dtype)
    if (
        calls(node, aten.mul, aten.div)
        and not node.kwargs
        and isinstance(factor := operand(node, 1), int | float)
        and factor
    ):
        unscaled, rest = _unscaled(operand(node), dtype)
        return unscaled, rest * factor if calls(node, aten.mul) else rest / factor
    return node, 1.0


def _unflattened(node: Node, batch: torch.Size, dtype: torch.dtype) -> Node | None:
    """An operand of bmm as it was before its batch dimensions were merged."""
    wanted = (*batch, *value(node).shape[1:])
    while not same(value(node).shape, wanted) and keeps_order(node, dtype):
        node = operand(node)
    return node if same(value(node).shape, wanted) else None


def _untransposed(turned: Node) -> Node:
    """The keys, given their permutation with the last two axes swapped. If it does more, it is split in two."""
    rank, order = value(turned).dim(), permutation(turned)
    if order == last_two_swapped(rank):
        return operand(turned)
    keys = Edit(turned).call(aten.permute.default, operand(turned), [order[axis] for axis in last_two_swapped(rank)])
    turned.args = (keys, last_two_swapped(rank))
    return keys


def _match_written_out(node: Node) -> AttentionMatch | None:
    """From the product with the values, back to the product of queries and keys."""
    shaped = [*onwards(node, lambda user: calls(user, *RESHAPES))][:2][-1]
    end = [*onwards(shaped, lambda user: calls(user, CAST))][:2][-1]
    dtype, batch = value(end).dtype, value(end).shape[:-2]
    if len(batch) not in (1, 2) or not same(value(end).shape[-2:], value(node).shape[1:]):
        return None
    weights, v = (_unflattened(operand(node, at), batch, dtype) for at in range(2))
    scores = weights and _softmax_input(source(weights, dtype), dtype)
    if scores is None or v is None:
        return None

    splits: list[tuple[Any, Any, bool]] = [(scores, None, False)]
    splits += [(rest, mask, False) for rest, mask in operands(scores, aten.add) if is_float(mask)]
    if calls(scores, aten.where):
        splits += [
            (operand(scores, 3 - at), operand(scores), at == 1)
            for at in (1, 2)
            if _constant(operand(scores, at)) == -math.inf
        ]
    for unmasked, mask, hides in splits:
        if not is_tensor(unmasked) or not same(value(unmasked).shape, value(scores).shape):
            continue
        scaled, scale = _unscaled(unmasked, dtype)
        product = source(scaled, dtype, keeps_order)
        if not calls(product, aten.bmm) or not same(value(product).shape[1:], value(scores).shape[-2:]):
            continue
        sides = [_unflattened(operand(product, at), batch, dtype) for at in range(2)]
        if sides[0] and sides[1] and only_feeds(product, end):
            (q, q_scale), (turned, k_scale) = (_unscaled(side, dtype) for side in sides)  # type: ignore[arg-type]
            if calls(turned, aten.permute):
                k = source(_untransposed(turned), dtype)
                return AttentionMatch(end, q, k, source(v, dtype), scale * q_scale * k_scale, mask, mask_hides=hides)
    return None


def _unrepeated(node: Node) -> Node:
    """Keys or values as they were before each head was repeated for its group of query heads."""
    dtype = value(node).dtype
    expanded = source(node, dtype, keeps_order)
    if (
        calls(expanded, aten.expand)
        and calls(single := operand(expanded), aten.unsqueeze)
        and operand(single, 1) in (2, -3)
    ):
        heads, (batch, _, *rest) = operand(single), value(node).shape
        unchanged = same(value(expanded).shape[:2] + value(expanded).shape[3:], value(heads).shape)
        if (
            unchanged
            and value(heads).dtype == dtype
            and same((value(heads).shape[0], *value(heads).shape[2:]), (batch, *rest))
        ):
            return heads
    return node


def _plain_mask(mask: Node, dtype: torch.dtype) -> Node:
    """Undoes what torch does to a mask for its own kernels: expanding, padding, and turning booleans into floats."""
    while True:
        if calls(mask, aten.slice) and calls(padded := operand(mask), aten.constant_pad_nd):
            inner, starts = operand(padded), [arguments(mask)["start"], *operand(padded, 1)[::2]]
            undoes = arguments(mask)["step"] == 1 and not any(starts) and same(value(inner).shape, value(mask).shape)
        elif calls(mask, aten.where):
            inner, undoes = operand(mask), [_constant(operand(mask, at)) for at in (1, 2)] == [0, -math.inf]
        else:
            undoes = calls(mask, aten.expand) or keeps_values(mask, dtype)
            inner = operand(mask) if undoes else mask
        if not undoes or not same(value(inner).shape[-1:], value(mask).shape[-1:]):
            return mask
        mask = inner


def _first_alike(mask: Node) -> Node:
    """Each layer makes its own float mask from the same booleans, and Inductor would launch a kernel for each."""

    def recipe(node: Node) -> object:
        return calls(node, aten.where) and (operand(node), *map(_constant, node.args[1:]), value(node).dtype)

    is_filled = calls(mask, aten.where) and all(calls(each, aten.scalar_tensor) for each in mask.args[1:])
    return (
        min(
            user
            for user in operand(mask).users
            if recipe(user) == recipe(mask) and same(value(user).shape, value(mask).shape)
        )
        if is_filled
        else mask
    )


def rewrite(node: Node, judge: Judge) -> bool:
    is_fused = calls(node, *FUSED_ATTENTION)
    found = _match_fused(node) if is_fused else _match_written_out(node) if calls(node, aten.bmm) else None
    if found is None or not can_take(*found[:4]) or not math.isfinite(found.scale or 0):
        return False
    end, q, k, v, scale, mask, causal, mask_hides = found
    dtype, rank = value(q).dtype, value(q).dim()
    if rank == 4 and same(value(_unrepeated(k)).shape, value(_unrepeated(v)).shape):
        k, v = _unrepeated(k), _unrepeated(v)
    if not same(value(k).shape, value(v).shape) or not same(value(q).shape[:1], value(k).shape[:1]):
        return False
    if spec(q).shape[-1] > MAX_HEAD_SIZE or not all(layout.vectors(spec(each)) for each in (q, k, v)):
        return False
    if mask is not None:
        mask = _first_alike(_plain_mask(mask, dtype))
        if value(mask).dtype not in (torch.bool, dtype) or not same(value(mask).shape[-1:], value(k).shape[-2:-1]):
            return False
    if not judge.approves(
        "attention", spec(q), spec(k), masked=mask is not None, written_out=not is_fused, repeated=k is not found.k
    ):
        return False

    for unused in [user for user in node.users if not user.users]:
        erase(unused)
    edit = Edit(end)
    if mask is not None:
        mask = edit.call(aten.logical_not.default, mask) if mask_hides else mask
        while value(mask).dim() < rank:
            mask = edit.call(aten.unsqueeze.default, mask, 0)
    if rank == 3:
        q, k, v, mask = (each and edit.call(aten.unsqueeze.default, each, 1) for each in (q, k, v, mask))  # type: ignore[assignment]
    result = edit.call(torch.ops.ferrum.flash_attention.default, q, k, v, causal, scale, None, mask)
    edit.finish(result if rank == 4 else edit.call(aten.select.int, result, 1, 0))
    return True
