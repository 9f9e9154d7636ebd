"""Packs a checkpoint's blocks on the host, for any device, many times as fast as `Unpacked.pack`."""

import torch
from torch import Tensor

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Spec
from torch_ferrum.quant.packing import BlockType, CodedType
from torch_ferrum.quant.recipe import recipe_for


def repack(kind: BlockType | CodedType, data: Tensor, pinned: bool = False) -> Tensor:
    """`kind.read(data).pack()`, on the calling thread."""
    if isinstance(kind, CodedType):
        kind, data = kind.expand(data)
    blocks = data.contiguous().unflatten(1, (-1, kind.block_bytes))
    shape = kind.layout.shape(len(blocks), blocks.shape[1] * kind.layout.group)
    records = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    tensors = (records, blocks, *recipe_for(kind))
    native.launch("repack", *map(Spec.of, tensors))(*tensors)
    return records
