"""Exact copies."""

import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks, layout, strided_slice
from torch_ferrum.ops.registry import define


def embedding_lookup(table: Tensor, ids: Tensor) -> Tensor:
    """The rows of `table [rows, width]` at `ids`, of any shape. An id outside the table raises or gives a NaN row."""
    return _embedding_lookup(table, ids)


def copy_slice(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, length: int) -> None:
    """Copies `length` elements of any dtype. Offsets count in row-major order; overlap behaves as `memmove`."""
    _copy_slice(src, src_offset, dst, dst_offset, length)


def _copy_slice_reference(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, length: int) -> None:
    result = dst.flatten().clone()
    result[dst_offset : dst_offset + length] = src.flatten()[src_offset : src_offset + length]
    dst.copy_(result.view(dst.shape))


def _check_embedding_lookup(table: Tensor, ids: Tensor) -> Tensor:
    checks.tensor("table", table, ("rows", "width"), *checks.FLOATS)
    checks.dtype_in("ids", ids, checks.INDICES)
    return table.new_empty((*ids.shape, table.shape[1]))


def _check_copy_slice(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, length: int) -> None:
    checks.dtype_in("dst", dst, (src.dtype,))
    checks.require(length >= 0, "length", "not be negative", length)
    for name, tensor, offset in (("src", src, src_offset), ("dst", dst, dst_offset)):
        need = f"leave {length} of the {tensor.numel()} elements of {name}"
        checks.require(offset >= 0 and offset + length <= tensor.numel(), f"{name}_offset", need, offset)


_embedding_lookup = define(
    "embedding_lookup(Tensor table, Tensor ids) -> Tensor",
    _check_embedding_lookup,
    lambda table, ids: F.embedding(ids, table),
    {"table": layout.strided},
    differentiable=True,
)
_copy_slice = define(
    "copy_slice(Tensor src, SymInt src_offset, Tensor(a!) dst, SymInt dst_offset, SymInt length) -> ()",
    _check_copy_slice,
    _copy_slice_reference,
    {},
    handles_overlap=True,
    other_layouts=strided_slice.plan,
)
