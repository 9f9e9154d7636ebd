"""Rewrites a layer's program into fewer steps. Each pattern holds for all sizes and values."""

import collections
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.nn.acceleration import padding
from torch_ferrum.nn.acceleration.attention import Attention
from torch_ferrum.nn.acceleration.kernels import Activation, Normalization, Product, Rotation, is_stacked
from torch_ferrum.nn.acceleration.program import Program, Step
from torch_ferrum.nn.acceleration.values import shape_of
from torch_ferrum.ops.norm import LAYER_NORM_OF_SUM
from torch_ferrum.ops.rope import ROTATE_HALVES


def fuse(program: Program, device: torch.device, boolean_masks: set[Step]) -> None:
    """The program then takes `Routes` before its other inputs."""
    for siblings in mergeable(program):
        if is_stacked([part for step in siblings for part in _product(step).parts]):
            _merge(program, siblings)
    if ROTATE_HALVES.has_kernel(device):
        _fuse_rope(program)
    # A sum costs nothing in a norm, which waits for memory, and holds up a product.
    sums = [_fuse_sum] * LAYER_NORM_OF_SUM.has_kernel(device)
    for rewrite in (_fuse_query_scale, _take_shape_before_norm, _fuse_norm, _fuse_activation, *sums, _fuse_residual):
        program.prune()
        users = program.users()
        for step in program.steps:
            rewrite(step, users)
    program.prune()
    for step in [*program.steps]:
        may_skip = type(step.function) is Attention and step.function.may_skip_padding
        if may_skip and len(step.args) == 5 and type(step.args[4]) is Step and step.args[4] in boolean_masks:
            step.kwargs["_key_ranges"] = Step(padding.key_ranges, step.args[4:])
            program.steps.insert(0, step.kwargs["_key_ranges"])
    program.inputs.insert(0, routes := Step(None))
    for step in program.steps:
        if type(step.function) in (Product, Normalization, Activation, Rotation):
            step.args = (routes, *step.args)


def _product(step: Any) -> Any:
    """The step's product, if it adds no residual."""
    return step.function if type(step) is Step and type(step.function) is Product and len(step.args) == 1 else None


def _is_bare(product: Product | None) -> bool:
    return product is not None and product.activation == "none" and not product.gated


def _become(step: Step, function: Any, *args: Any) -> None:
    step.function, step.args, step.kwargs = function, args, {}


def mergeable(program: Program) -> Iterator[list[Step]]:
    """Projections of the same input, such as Q, K and V."""
    groups = collections.defaultdict(list)
    for step in program.steps:
        if _is_bare(product := _product(step)) and not product.parts[0].transposed:
            groups[step.args[0], product.parts[0].bias is None].append(step)
    return (steps for steps in groups.values() if len(steps) > 1)


def _merge(program: Program, siblings: list[Step]) -> None:
    """One product, whose result is split as late as possible: after the views that all its pieces go through."""
    first, parts = siblings[0], tuple(_product(step).parts[0] for step in siblings)
    merged = program.insert_before(first, Step(dataclasses.replace(_product(first), parts=parts), first.args))
    sizes, dim, pieces = tuple(len(part.weight.get()) for part in parts), -1, siblings
    heads = _next_steps(program, pieces, Tensor.reshape)
    if heads and (size := _head_size(heads[0], *first.args)) and not any(each % size for each in sizes):
        merged = program.insert_before(min(heads, key=program.steps.index), _applied(heads[0], merged))
        sizes, dim, pieces = tuple(each // size for each in sizes), 2, heads
        if (turned := _next_steps(program, pieces, torch.transpose)) and turned[0].args[1:] == (1, 2):
            merged = program.insert_before(min(turned, key=program.steps.index), _applied(turned[0], merged))
            dim, pieces = 1, turned
    split = Step(Tensor.split_with_sizes, (merged, sizes, dim))
    program.insert_before(min(pieces, key=program.steps.index), split)
    for at, step in enumerate(pieces):
        _become(step, operator.getitem, split, at)


def _next_steps(program: Program, pieces: list[Step], function: Any) -> list[Step]:
    """For each piece its only user, if all are calls of this function with the same further arguments."""
    users = program.users()
    calls = {step.args[0]: step for step in program.steps if step.function is function and not step.kwargs}
    found = [calls[each] for each in pieces if each in calls and users[each] == 1]
    return found if len(found) == len(pieces) and all(each.args[1:] == found[0].args[1:] for each in found) else []


def _applied(step: Step, x: Step) -> Step:
    return Step(step.function, (x, *step.args[1:]))


def _is_size(size: Any, x: Step, dim: int) -> bool:
    match size:
        case Step(operator.getitem, (Step(function, (owner,)), index)):
            return function is shape_of and owner is x and index == dim
    return False


def _head_size(reshape: Step, x: Step) -> int | None:
    """If it makes `[B, T, heads, size]` of a projection of `x [B, T, width]`."""
    match reshape.args:
        case (_, batch, tokens, -1, int(size)) if size > 0 and x.rank == 3:
            return size if _is_size(batch, x, -3) and _is_size(tokens, x, -2) else None
    return None


def _fuse_query_scale(step: Step, users: collections.Counter[Step]) -> None:
    """A factor of the queries joins the scale of the scores."""
    if type(step.function) is not Attention or type(scale := step.kwargs.get("scaling")) is not float:
        return
    view = step.args[1]
    while view.function in (Tensor.contiguous, Tensor.reshape, torch.transpose) and users[view] == 1:
        match view.args[0]:
            case Step(operator.mul, (Step() as queries, float(factor))) if factor > 0:
                view.args, step.kwargs["scaling"] = (queries, *view.args[1:]), scale * factor
                return
        view = view.args[0]


def _take_shape_before_norm(step: Step, users: collections.Counter[Step]) -> None:
    """So that only a product needs the norm's result."""
    if step.function is shape_of and type(step.args[0].function) is Normalization:
        step.args = step.args[0].args


def _fuse_norm(step: Step, users: collections.Counter[Step]) -> None:
    if product := _product(step):
        (x,) = step.args
        if type(x.function) is Normalization and not x.function.norm.centered and users[x] == 1:
            _become(step, dataclasses.replace(product, before=x.function), *x.args)


def _fuse_activation(step: Step, users: collections.Counter[Step]) -> None:
    if type(step.function) is Activation and _is_bare(_product(x := step.args[0])) and users[x] == 1:
        _become(step, dataclasses.replace(_product(x), activation=step.function.name), *x.args)


def _is_sum(step: Step) -> bool:
    return step.function is operator.add and all(type(each) is Step and each.rank for each in step.args)


def _fuse_sum(step: Step, users: collections.Counter[Step]) -> None:
    is_layer_norm = type(step.function) is Normalization and step.function.norm.centered
    if is_layer_norm and _is_sum(x := step.args[0]) and users[x] == 1:
        _become(step, step.function, *x.args)


def _fuse_residual(step: Step, users: collections.Counter[Step]) -> None:
    if _is_sum(step):
        for x, residual in (step.args, step.args[::-1]):
            if _product(x) and users[x] == 1:
                return _become(step, x.function, *x.args, residual)


def _rotation_of(step: Step) -> tuple[Step, Step, Step] | None:
    """x, cos and sin, of `x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`."""
    match step:
        case Step(operator.add, (Step(operator.mul, (x, cos)), Step(operator.mul, (Step(torch.cat, joined), sin)))):
            pass
        case _:
            return None
    match joined:
        case ((Step(torch.neg, (Step(operator.getitem, second),)), Step(operator.getitem, first)), -1):
            half = getattr(first[1][-1], "stop", None) if type(first[1]) is tuple and first[1] else None
        case _:
            return None
    match half:
        case Step(operator.floordiv, (width, 2)) if _is_size(width, x, -1):
            are_halves = (first, second) == ((x, (..., slice(half))), (x, (..., slice(half, None))))
            are_tensors = all(type(each) is Step and each.rank for each in (cos, sin))
            return (x, cos, sin) if are_halves and are_tensors else None
    return None


def _fuse_rope(program: Program) -> None:
    """Pairs of rotations by the same angles."""
    waiting: dict[tuple[Step, Step], tuple[Step, Step]] = {}
    for step in [*program.steps]:
        if found := _rotation_of(step):
            k, angles = found[0], found[1:]
            first, q = waiting.pop(angles, (None, None))
            if first and k in (*program.inputs, *program.steps[: program.steps.index(first)]):
                both = program.insert_before(first, Step(Rotation(), (q, k, *angles)))
                _become(first, operator.getitem, both, 0)
                _become(step, operator.getitem, both, 1)
            else:
                waiting[angles] = step, k
