"""Runs an encoder's layer on only the tokens that are not padding, as one packed sequence."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.nn.acceleration import padding
from torch_ferrum.nn.acceleration.attention import Attention
from torch_ferrum.nn.acceleration.kernels import Activation, Normalization, Product
from torch_ferrum.nn.acceleration.program import Program, Step, steps_in
from torch_ferrum.nn.acceleration.symbols import UnprovenError
from torch_ferrum.nn.acceleration.values import shape_of

_ROWS, _HEADS, _SHAPE, _BATCH, _TOKENS, _OTHER_SIZE = "rows", "heads", "shape", "batch", "tokens", "other size"
"""What a step gives. Rows are `[B, T, ...]`, and heads `[B, H, T, D]`."""


def is_token_wise(program: Program, x: Step, mask: Step) -> bool:
    """Whether tokens meet only in attention under this mask, and nothing depends on their places. Before fusion."""
    kinds: dict[Step, str | None] = {x: _ROWS if x.rank == 3 else None}
    for step in program.steps:
        kinds[step] = _kind_of(step, [kinds.get(each) if type(each) is Step else each for each in step.args], mask)
    results = program.result if type(program.result) is tuple else (program.result,)
    are_rows = all(each is None or (type(each) is Step and kinds.get(each) == _ROWS) for each in results)
    return are_rows and all(kinds[step] for step in program.steps)


def _kind_of(step: Step, args: list[Any], mask: Step) -> str | None:
    """`args` has kinds in the place of steps."""
    function, first = step.function, args[0] if args else None
    if type(function) is Attention:
        return _ROWS if function.may_skip_padding and args[1:4] == [_HEADS] * 3 and step.args[4:] == (mask,) else None
    if function is torch.transpose and step.rank == 4 and args[1:] in ([1, 2], [2, 1]):
        return {_ROWS: _HEADS, _HEADS: _ROWS}.get(first or "")
    if function is Tensor.contiguous:
        return first
    if function is operator.getitem and first == _SHAPE:
        return {0: _BATCH, 1: _TOKENS}.get(args[1] + step.args[0].args[0].rank, _OTHER_SIZE)
    if first != _ROWS:
        return None
    if function is shape_of:
        return _SHAPE
    if function is Tensor.reshape and args[1:3] == [_BATCH, _TOKENS] and args[3:]:
        return _ROWS if all(type(each) is int or each == _OTHER_SIZE for each in args[3:]) else None
    if function in (operator.add, operator.mul):
        is_alike = args[1] == _ROWS and all(each.rank == step.rank for each in steps_in(step.args))
        return _ROWS if is_alike or type(args[1]) in (int, float) else None
    return _ROWS if type(function) in (Product, Normalization, Activation) else None


@dataclass
class WithoutPadding:
    """Wraps the function of a token-wise program. Padding gets zeros, if it is skipped."""

    function: Callable[..., Any]
    mask_at: int

    def __call__(self, routes: Any, layer: Any, *given: Any) -> Any:
        inputs, x, mask = [*given], given[0], given[self.mask_at]
        ranges = padding.key_ranges(mask) if mask.shape[::2] == x.shape[:2] else None
        # The program has no effects, so it may start on a guess. To wait first would leave the device idle.
        if isinstance(ranges, padding.KeyRanges) and (ranges.is_expected or ranges.is_regular()):
            tokens, inputs[self.mask_at] = ranges.runs.packed
            inputs[0] = x.flatten(0, 1).index_select(0, tokens)[None]
            try:
                result = self.function(routes, layer, *inputs)
            except UnprovenError:
                return self.function(routes, layer, *given)
            if not ranges.is_regular():
                return self(routes, layer, *given)
            if type(result) is Tensor:
                return _unpacked(result, tokens, x)
            return tuple(None if each is None else _unpacked(each, tokens, x) for each in result)
        return self.function(routes, layer, *given)


def _unpacked(packed: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    rows = packed.new_zeros((x.shape[0] * x.shape[1], *packed.shape[2:]))
    padding.in_words(rows.flatten(1)).index_copy_(0, tokens, padding.in_words(packed[0].flatten(1)))
    return rows.unflatten(0, x.shape[:2])
