"""Exact copies."""

import torch

from torch_ferrum.csrc import native
from torch_ferrum.launch import Launch, Spec


def embedding_lookup(out: Spec, table: Spec, ids: Spec) -> Launch:
    return native.launch("embedding_lookup", out.matrix(), table, native.flat(ids))


def copy_slice(src: Spec, src_offset: int, dst: Spec, dst_offset: int, length: int) -> Launch:
    size = src.dtype.itemsize
    src, dst = (Spec.dense((spec.numel * size,), torch.uint8, spec.device) for spec in (src, dst))
    return native.launch("copy_slice", src, src_offset * size, dst, dst_offset * size, length * size)
