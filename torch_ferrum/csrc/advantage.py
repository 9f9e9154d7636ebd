"""Where our kernels beat what Inductor would run, and for the `eager_` rules, torch's own ops.

`captured` says whether the host's time per call is spared, which it never is on the CPU.
"""

import math

import torch

from torch_ferrum.launch import Spec
from torch_ferrum.torch_internals import has_amx, has_bf16_products

BEATS_ONE_EAGER_OP = True

_SMALL = 2**23
"""Up to this many multiplications, a kernel saved counts for more than the pace of the arithmetic."""
_SMALL_CONV = 2**20
"""The same for a convolution. Beyond it, oneDNN's repays its setup."""
_OUTLASTS_THE_CALL = 2**17
"""Below this many multiplications, what counts is that our call costs a few microseconds more than torch's."""
_NORM_OUTLASTS_THE_CALL = 2**16
"""The same, in elements."""
_MEMORY_BOUND_ROWS, _MEMORY_BOUND_QUERIES = 16, 4
"""Up to this many, reading the weight or the keys takes the time, and a matrix unit does not help."""
_MAX_TRANSPOSED_ROWS = 4
"""With more, our kernel first repacks a transposed bf16 weight."""
_VECTOR, _THIN = 16, 64
"""A shorter side of a product takes our kernels as long as a vector. Below the second, torch's are faster."""
_MASK_OUTLASTS_ITS_READING = 2**14


def _has_matrix_unit(dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and has_amx()


def _is_tiny(x: Spec, weight: Spec) -> bool:
    return x.shape[0] * math.prod(max(side, _VECTOR) for side in weight.shape) < _OUTLASTS_THE_CALL


def gemm(x: Spec, weight: Spec, *, fuses: bool, captured: bool) -> bool:
    if _is_tiny(x, weight):
        return fuses
    if 1 not in weight.strides or min(weight.shape) < _THIN:
        return False
    if weight.strides[1] != 1 and x.dtype == torch.bfloat16:
        return x.shape[0] <= _MAX_TRANSPOSED_ROWS
    return x.shape[0] <= _MEMORY_BOUND_ROWS or not _has_matrix_unit(x.dtype)


def norm_in_gemm(x: Spec, weight: Spec, *, captured: bool) -> bool:
    return gemm(x, weight, fuses=True, captured=captured)


def norm(x: Spec, *, captured: bool) -> bool:
    return x.numel >= _NORM_OUTLASTS_THE_CALL


def attention(q: Spec, k: Spec, *, masked: bool, written_out: bool, repeated: bool, captured: bool) -> bool:
    return q.shape[-2] <= _MEMORY_BOUND_QUERIES or q.numel * k.shape[-2] <= _SMALL or not _has_matrix_unit(q.dtype)


def conv(out: Spec, weight: Spec, *, groups: int, captured: bool) -> bool:
    pixels, channels = out.numel // out.shape[1], weight.shape[0] // groups
    k = weight.numel // weight.shape[0]
    return groups * max(pixels, _VECTOR) * max(channels, _VECTOR) * k <= _SMALL_CONV


def eager_gemm(x: Spec, weight: Spec, *, fuses: bool) -> bool:
    """Torch is slow in a dtype that the processor cannot multiply."""
    is_native = x.dtype == torch.float32 or has_amx() or (x.dtype == torch.bfloat16 and has_bf16_products())
    return not is_native or gemm(Spec.dense(x.shape, x.dtype, x.device).matrix(), weight, fuses=True, captured=False)


def eager_layer_norm(x: Spec) -> bool:
    return True


def eager_gelu(x: Spec) -> bool:
    return False


def eager_attention(q: Spec, k: Spec, *, masked: bool, causal: bool) -> bool:
    return attention(q, k, masked=masked, written_out=False, repeated=False, captured=False)


def eager_key_ranges(mask: Spec) -> bool:
    return mask.numel >= _MASK_OUTLASTS_ITS_READING
