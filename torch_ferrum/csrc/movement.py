"""Exact copies."""

import torch

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec, in_memory_order

_WORDS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


def embedding_lookup(out: Spec, table: Spec, ids: Spec) -> Launch:
    return native.launch("embedding_lookup", out.matrix(), table, native.flat(ids))


def copy_slice(src: Spec, src_offset: int, dst: Spec, dst_offset: int, length: int) -> Launch:
    size = src.dtype.itemsize
    src, dst = (Spec.dense((spec.numel * size,), torch.uint8, spec.device) for spec in (src, dst))
    return native.launch("copy_slice", src, src_offset * size, dst, dst_offset * size, length * size)


def relayout(target: Spec, source: Spec) -> Launch:
    """`target.copy_(source)` in a form that a capture replays without Python. It also transposes faster."""
    if target.dtype.itemsize not in _WORDS:
        return torch.Tensor.copy_  # type: ignore[return-value]
    specs = in_memory_order(target, source)
    target, source = (spec.broadcast_to((1, *spec.shape)) if len(spec.shape) < 2 else spec for spec in specs)
    rows = len(source.shape) - 2
    nearest = min(range(rows + 1), key=source.strides.__getitem__) if source.strides[-1] > 1 else rows
    transposed = (spec.transposed(nearest, rows) for spec in (target, source))
    return native.launch("relayout", *transposed, dtype=_WORDS[target.dtype.itemsize])
