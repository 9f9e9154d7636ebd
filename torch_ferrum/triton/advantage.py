"""Where our kernels beat what Inductor would run, and for the `eager_` rules, torch's own ops.

`captured` says whether a CUDA graph spares the host's time per call, which is higher for our ops than for torch's.
"""

import torch

from torch_ferrum.launch import Spec
from torch_ferrum.triton.gemm.choices import FEW_ROWS, MAX_FUSED_NORM_ROWS, SMALL_WEIGHT, configs
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.vendor import Cublas
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

BEATS_ONE_EAGER_OP = False
"""An eager model waits for the host, so `accelerate` gains only where one call takes the place of several."""

_TINY = 2**16
"""Up to this many multiplications, only launches cost time."""
_OUTLASTS_THE_HOST = 2**34
"""Multiplications that take longer than the host needs for any call."""
_READ_OUTLASTS_THE_HOST = 2**24
"""The same for elements that are only read."""
_ROWS_PER_READ = 256
"""Reading a weight takes as long as multiplying it by about this many rows."""
_DECODE_QUERIES, _MAX_HEAD_SIZE = 4, 128
"""Up to this many queries, attention only reads its keys. With more, we gain only on heads up to this size."""
_MAX_MASKED_ATTENTION = 2**28
"""cuDNN's masked kernel is faster than ours, so we gain only by the launches around it: up to these multiplications."""
_MASKED_IS_BOUND_BY_THE_HOST, _GELU_OUTLASTS_THE_HOST = 2**31, 2**22
"""In an eager model: multiplications of attention, and elements of a GELU."""
_MAX_CONV_K, _MAX_CONV = 256, 2**23
"""Beyond this K, or this many multiplications, cuDNN's kernels make up for their extra launches."""


def _has_fast_path(*tensors: Spec) -> bool:
    is_hopper = hardware(tensors[0].device).capability == 90
    return is_hopper and tensors[0].dtype != torch.float32 and all(map(in_aligned_rows, tensors))


def gemm(x: Spec, weight: Spec, *, fuses: bool, captured: bool) -> bool:
    rows = x.shape[0]
    if rows * weight.numel <= _TINY:
        return True
    if rows == 1 and in_aligned_rows(weight):
        return captured or fuses or weight.numel >= _READ_OUTLASTS_THE_HOST
    hides_the_host = captured or max(rows, _ROWS_PER_READ) * weight.numel >= _OUTLASTS_THE_HOST
    gains = rows <= FEW_ROWS or (fuses and rows * weight.numel >= _OUTLASTS_THE_HOST)
    return _has_fast_path(x, weight) and hides_the_host and gains


def norm_in_gemm(x: Spec, weight: Spec, *, captured: bool) -> bool:
    """With more rows, each product would launch the norm again."""
    rows, is_small = x.shape[0], weight.numel <= SMALL_WEIGHT
    is_fused = rows == 1 or (rows <= MAX_FUSED_NORM_ROWS and x.dtype == torch.bfloat16 and is_small)
    return is_fused and gemm(x, weight, fuses=True, captured=captured)


def norm(x: Spec, *, captured: bool) -> bool:
    return x.numel >= _READ_OUTLASTS_THE_HOST or (captured and x.numel <= FEW_ROWS * x.shape[-1])


def attention(q: Spec, k: Spec, *, masked: bool, written_out: bool, repeated: bool, captured: bool) -> bool:
    """`repeated` says that Inductor would copy each KV head for its GQA group."""
    products = 2 * q.numel * k.shape[-2]
    if products <= _TINY or (q.shape[-2] <= _DECODE_QUERIES and q.dtype != torch.float32):
        saves_launches = masked or written_out or repeated
        return saves_launches or captured or 2 * k.numel >= _READ_OUTLASTS_THE_HOST
    if not _has_fast_path(q, k) or q.shape[-1] > _MAX_HEAD_SIZE:
        return False
    if masked:
        return (written_out or (repeated and captured)) and products <= _MAX_MASKED_ATTENTION
    return written_out or captured or products >= _OUTLASTS_THE_HOST


def conv(out: Spec, weight: Spec, *, groups: int, captured: bool) -> bool:
    k = weight.numel // weight.shape[0]
    return k <= _MAX_CONV_K and out.numel * k * groups <= _MAX_CONV


def eager_gemm(x: Spec, weight: Spec, *, fuses: bool) -> bool:
    """Our launch costs the host less than cuBLAS's, unless `gemm` would only pass it on to cuBLAS."""
    x, weight = Spec.dense(x.shape, x.dtype, x.device).matrix(), weight.matrix()
    if not _has_fast_path(x, weight):
        return gemm(x, weight, fuses=fuses, captured=False)
    if fuses or x.shape[0] <= FEW_ROWS:
        return True
    plain = Problem(Spec.dense((x.shape[0], weight.shape[0]), x.dtype, x.device), x, weight)
    return x.shape[0] * weight.numel < _OUTLASTS_THE_HOST and not isinstance(configs(plain)[0], Cublas)


def eager_layer_norm(x: Spec) -> bool:
    """Torch's also allocates the means and deviations."""
    return True


def eager_gelu(x: Spec) -> bool:
    return x.numel >= _GELU_OUTLASTS_THE_HOST


def eager_attention(q: Spec, k: Spec, *, masked: bool, causal: bool) -> bool:
    """cuDNN takes the host long, above all with a mask. A causal one may hide all keys, and that result is torch's."""
    if masked and not causal and 2 * q.numel * k.shape[-2] <= _MASKED_IS_BOUND_BY_THE_HOST and _has_fast_path(q, k):
        return q.shape[-1] <= _MAX_HEAD_SIZE
    return attention(q, k, masked=masked, written_out=False, repeated=q.shape[1] != k.shape[1], captured=not masked)


def eager_key_ranges(mask: Spec) -> bool:
    """The layer must take the device longer than the host needs to read the mask."""
    return mask.numel >= _READ_OUTLASTS_THE_HOST
