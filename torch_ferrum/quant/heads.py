"""The form of a head in an int8 KV cache: its D codes, then the bytes of their float32 scale."""

import torch
from torch import Tensor

SCALE_BYTES = 4
LARGEST_CODE = 127


def pack_heads(heads: Tensor) -> Tensor:
    """Along the last dimension. The arithmetic is float32's, to the bit. A head that is not finite gets a NaN scale."""
    values = heads.float()
    amax = values.abs().amax(-1, keepdim=True)
    scales = amax / torch.full_like(amax, LARGEST_CODE) + amax * 0  # CUDA would multiply by a scalar's inverse
    codes = (values / scales).nan_to_num(0, 0, 0).round().clamp(-LARGEST_CODE, LARGEST_CODE)
    return torch.cat([codes.to(torch.int8), scales.contiguous().view(torch.int8)], -1)


def unpack_heads(packed: Tensor) -> Tensor:
    """In float32."""
    scales = packed[..., -SCALE_BYTES:].flatten().clone().view(torch.float32)
    return packed[..., :-SCALE_BYTES] * scales.view(*packed.shape[:-1], 1)
