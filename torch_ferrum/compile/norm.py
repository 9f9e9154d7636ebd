"""RMSNorm, with the residual sum before it."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_ferrum.compile.graph import (
    Edit,
    aten,
    calls,
    is_last,
    is_over_last,
    is_stored,
    only_feeds,
    operand,
    operands,
    same,
    source,
    value,
)
from torch_ferrum.compile.judge import Judge, can_take, spec
from torch_ferrum.ops import layout


class NormMatch(NamedTuple):
    x: Node
    weight: Node | None
    eps: float


def match(end: Node) -> NormMatch | None:
    """`x * rsqrt(mean(x * x) + eps) * weight` in any order, with casts to float32 and back anywhere."""
    dtype = value(end).dtype
    product = source(end, dtype)
    weighted = [(source(rest, dtype), source(weight, dtype)) for rest, weight in operands(product, aten.mul)]
    for scaled, weight in [*weighted, (product, None)]:
        forms = [(*pair, aten.rsqrt) for pair in operands(scaled, aten.mul)]
        if calls(scaled, aten.div) and not scaled.kwargs:
            forms.append((operand(scaled), operand(scaled, 1), aten.sqrt))
        for x, factor, root in forms:
            x, factor = source(x, dtype), source(factor, dtype)
            eps = _epsilon(factor, root, x, dtype)
            if eps is None or not can_take(end, x) or not only_feeds(factor, scaled):
                continue
            if weight is None or (can_take(end, weight) and same(value(weight).shape, value(x).shape[-1:])):
                return NormMatch(x, weight, eps)
    return None


def _epsilon(factor: Any, root: Any, x: Node, dtype: torch.dtype) -> float | None:
    """Of `root(mean(x * x) + eps)`."""
    for mean, eps in operands(source(operand(factor), dtype), aten.add) if calls(factor, root) else ():
        mean = source(mean, dtype)
        if isinstance(eps, int | float) and 0 <= eps < math.inf and calls(mean, aten.mean) and is_over_last(mean):
            square = source(operand(mean), dtype)
            is_power = calls(square, aten.pow) and operand(square, 1) == 2
            factors = square.args[:1] if is_power else square.args if calls(square, aten.mul) else [None]
            if all(source(each, dtype) is x for each in factors):
                return float(eps)
    return None


def rewrite(end: Node, judge: Judge) -> bool:
    """For a norm that no product took in. It must see the last node of a norm before the others."""
    norm = match(end) if can_take(end) else None
    if norm is None or not layout.rows(spec(norm.x)):
        return False
    x, weight, eps = norm
    terms = next(iter(operands(x, aten.add)), ())
    is_sum = bool(terms) and can_take(x, *terms) and all(same(value(term).shape, value(x).shape) for term in terms)
    # One op gives both results at the place of the sum, so the weight must exist by then.
    is_sum = is_sum and all(is_stored(term, x) for term in terms) and (weight is None or weight < x)
    stands_alone = (is_sum or is_stored(x, end)) and is_last(end)
    if not (stands_alone or judge.always) or not judge.approves("norm", spec(x)):
        return False
    if is_sum:
        edit = Edit(x)
        both = edit.call(torch.ops.ferrum.fused_add_rms_norm.default, *terms, weight, eps)
        normed, total = (edit.call(operator.getitem, both, at) for at in range(2))
        edit.finish(total)
        Edit(end).finish(normed)
    else:
        edit = Edit(end)
        edit.finish(edit.call(torch.ops.ferrum.rms_norm.default, x, weight, eps))
    return True
