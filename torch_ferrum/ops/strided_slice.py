"""`copy_slice` between tensors that are not dense, in time that follows the slice's length and not their size."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, coalesce, share_addresses, skip
from torch_ferrum.ops import layout

Box = tuple[tuple[int, ...], tuple[int, ...], int]
"""A view's shape, strides and offset."""


def _boxes(shape: tuple[int, ...], strides: tuple[int, ...], start: int, end: int, offset: int = 0) -> Iterator[Box]:
    """The elements from `start` to `end` in row-major order: the end of a row, whole rows, and the start of a row."""
    row = math.prod(shape[1:])
    first, last = -(-start // row), end // row
    if start % row:
        stop = min(end - (first - 1) * row, row)
        yield from _boxes(shape[1:], strides[1:], start % row, stop, offset + (first - 1) * strides[0])
    if first < last:
        yield (last - first, *shape[1:]), strides, offset + first * strides[0]
    if first <= last and end % row:
        yield from _boxes(shape[1:], strides[1:], 0, end % row, offset + last * strides[0])


def _boxes_of(spec: Spec, start: int, length: int) -> list[Box]:
    shape, (strides,) = coalesce(spec.shape, spec.strides)
    return list(_boxes(shape, strides, start, start + length))


def _views(tensor: Tensor, boxes: list[Box]) -> list[Tensor]:
    return [tensor.as_strided(shape, strides, tensor.storage_offset() + offset) for shape, strides, offset in boxes]


def plan(src: Spec, src_offset: int, dst: Spec, dst_offset: int, length: int) -> Launch:
    if length == 0:
        return skip
    read, written = _boxes_of(src, src_offset, length), _boxes_of(dst, dst_offset, length)
    sizes = [math.prod(shape) for shape, _, _ in written]
    direct = layout.copy(dst, src) if src.shape == dst.shape and length == src.numel else None
    before, after = -dst.span * dst.dtype.itemsize, src.span * src.dtype.itemsize

    def run(source: Tensor, target: Tensor) -> None:
        if direct and not (before < target.data_ptr() - source.data_ptr() < after and share_addresses(source, target)):
            direct(target, source)
            return
        held = torch.cat([view.flatten() for view in _views(source, read)])
        for view, part in zip(_views(target, written), held.split(sizes), strict=True):
            view.copy_(part.view(view.shape))

    return run
