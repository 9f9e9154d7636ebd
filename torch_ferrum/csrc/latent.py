"""The steps around attention in MLA."""

from typing import Any

from torch_ferrum.csrc.gemm import Method, best_tiling
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def head_gemm(out: Spec, x: Spec, weight: Spec, constant_weight: bool) -> Launch:
    method, block_rows, few_rows = best_tiling(x.dtype)
    if x.shape[0] <= few_rows and 1 in weight.strides[1:]:
        method = Method.STREAMED if weight.strides[2] == 1 else Method.TRANSPOSED
    return native.launch("head_gemm", out.transposed(0, 1), x.transposed(0, 1), weight, method, block_rows)


def latent_append(*arguments: Any) -> Launch:
    *tensors, eps, interleaved = arguments
    return native.launch("latent_append", *tensors, float(eps), interleaved)
