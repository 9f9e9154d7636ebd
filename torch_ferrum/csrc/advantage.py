"""Where our kernels beat what Inductor would run. The compile back end rewrites nothing else.

`captured` says whether the host's time per call is spared, which it never is on the CPU.
"""

import torch

from torch_ferrum.launch import Spec
from torch_ferrum.torch_internals import has_amx

BEATS_ONE_EAGER_OP = True

_SMALL = 2**23
"""Up to this many multiplications, a kernel saved counts for more than the pace of the arithmetic."""
_OUTLASTS_THE_CALL = 2**17
"""Below this many multiplications, what counts is that our call costs a few microseconds more than torch's."""
_NORM_OUTLASTS_THE_CALL = 2**16
"""The same, in elements."""
_MEMORY_BOUND_ROWS, _MEMORY_BOUND_QUERIES = 16, 4
"""Up to this many, reading the weight or the keys takes the time, and a matrix unit does not help."""


def _has_matrix_unit(dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and has_amx()


def gemm(x: Spec, weight: Spec, *, fuses: bool, captured: bool) -> bool:
    products = x.shape[0] * weight.numel
    if products < _OUTLASTS_THE_CALL:
        return fuses
    transposes_slowly = weight.strides[1] != 1 and x.dtype == torch.bfloat16
    return 1 in weight.strides and (
        x.shape[0] <= _MEMORY_BOUND_ROWS or not (transposes_slowly or _has_matrix_unit(x.dtype))
    )


def norm_in_gemm(x: Spec, weight: Spec, *, captured: bool) -> bool:
    return gemm(x, weight, fuses=True, captured=captured)


def norm(x: Spec, *, captured: bool) -> bool:
    return x.numel >= _NORM_OUTLASTS_THE_CALL


def attention(q: Spec, k: Spec, *, masked: bool, written_out: bool, repeated: bool, captured: bool) -> bool:
    return q.shape[-2] <= _MEMORY_BOUND_QUERIES or q.numel * k.shape[-2] <= _SMALL or not _has_matrix_unit(q.dtype)


def conv(out: Spec, weight: Spec, *, groups: int, captured: bool) -> bool:
    return out.numel * groups * weight.numel // weight.shape[0] <= _SMALL
