"""Matrix products: our kernels, and oneDNN or the platform's BLAS through torch."""

import enum
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.csrc import norm
from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.runtime import device, native
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.torch_internals import without_autocast

MAX_FEW_ROWS = 32
"""As in few_rows.h."""
_SMALL = 2**20
"""Up to this many multiplications, what a call costs counts for more than the pace of its arithmetic."""
_SMALL_BLOCK, _MEDIUM_BLOCK, _LARGE_BLOCK = _BLOCK_ROWS = (96, 192, 288)
"""The rows of x that a task keeps in the second-level cache."""
_FEW_ROWS_WITH_AMX = 4
_FEW_ROWS_TRANSPOSED, _FEW_ROWS_TRANSPOSED_FLOAT32 = 12, 4
"""On AVX2, a transposed weight is quicker in tiles beyond the first, and in float32 through torch beyond the second."""


class Method(enum.IntEnum):
    """As in gemm.h."""

    STREAMED = 0
    TRANSPOSED = 1
    TILES = 2
    WIDENED_TILES = 3
    AMX = 4
    INVARIANT = 5


class Tiling(NamedTuple):
    method: Method
    block_rows: int
    few_rows: int
    """Up to this many rows, streaming the weight is quicker than tiles."""


def best_tiling(dtype: torch.dtype) -> Tiling:
    is_wide = native.instruction_set() == "avx512"  # such cores have 1 MB or more of cache each
    # A smaller block of x stays in the second-level cache, but each block widens a 16-bit weight anew.
    block_rows = _LARGE_BLOCK if is_wide else _SMALL_BLOCK if dtype == torch.float32 else _MEDIUM_BLOCK
    if is_batch_invariant():  # one method for any number of rows
        return Tiling(Method.INVARIANT, block_rows, few_rows=0)
    if dtype == torch.bfloat16 and device.has_amx():
        return Tiling(Method.AMX, _SMALL_BLOCK, _FEW_ROWS_WITH_AMX)
    # Intel's bfloat16 dot product is no faster than two float32 ones.
    widens = is_wide and dtype == torch.bfloat16 and "Intel" in device.processor()
    return Tiling(Method.WIDENED_TILES if widens else Method.TILES, block_rows, MAX_FEW_ROWS)


def _name(method: Method, block_rows: int) -> str:
    kind = {Method.TILES: "tiles", Method.WIDENED_TILES: "float32 tiles", Method.AMX: "AMX tiles"}[method]
    return f"{kind} of {block_rows} rows"


def gemm(
    out: Spec,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    activation: str,
    residual: Spec | None,
    gated: bool,
    norm_weight: Spec | None,
    eps: float,
    constant_weight: bool,
) -> Candidates | Launch:
    (columns, k), rows = weight.shape, out.matrix().shape[0]
    tensors = (out.matrix(), x.matrix(), weight, bias, native.matrix(residual), norm_weight)

    def ours(method: Method, block_rows: int = 0) -> Callable[[], Launch]:
        settings = (ACTIVATIONS.index(activation), gated, float(eps), method, block_rows)
        return functools.partial(native.launch, "gemm", *tensors, *settings)

    order = "rows" if weight.strides[1] == 1 or k <= 1 else "columns" if weight.strides[0] == 1 else "strided"
    best = best_tiling(x.dtype)
    if is_batch_invariant():
        return ours(best.method, best.block_rows)()

    methods = {Method.TILES, best.method}
    if x.dtype == torch.bfloat16 and native.instruction_set() == "avx512":
        methods.add(Method.WIDENED_TILES)
    sizes = itertools.product(sorted(methods), _BLOCK_ROWS)
    options = {_name(method, size): ours(method, size) for method, size in sizes}
    default = _name(best.method, best.block_rows)

    transposes_slowly = order == "columns" and native.base_instruction_set() == "avx2" and rows * columns * k > _SMALL
    if order != "strided" and rows <= MAX_FEW_ROWS:
        options["few rows"] = ours(Method.STREAMED if order == "rows" else Method.TRANSPOSED)
        default = "few rows" if rows <= (_FEW_ROWS_TRANSPOSED if transposes_slowly else best.few_rows) else default
    options["torch"] = functools.partial(_through_torch, out, x, activation, residual, gated, norm_weight, eps)
    if transposes_slowly and rows > _FEW_ROWS_TRANSPOSED_FLOAT32 and x.dtype == torch.float32:
        default = "torch"

    fused = [name for name, present in (("norm", norm_weight), ("gated", gated)) if present]
    problem = " ".join([f"{bucket(rows)}x{columns}x{k}", str(x.dtype).removeprefix("torch."), order, *fused])
    return Candidates(problem, options, default, fallback=default)


def _through_torch(
    out: Spec, x: Spec, activation: str, residual: Spec | None, gated: bool, norm_weight: Spec | None, eps: float
) -> Launch:
    """torch's product between our prologue and epilogue. It may use matrix units that we do not."""
    normed = Spec.dense(x.shape, x.dtype, x.device)
    prologue = norm.rms_norm(normed, x, norm_weight, eps) if norm_weight and x.numel else None
    rows, columns = out.matrix().shape
    product = Spec.dense((rows, 2 * columns if gated else columns), x.dtype, x.device)
    settings = (native.matrix(residual), ACTIVATIONS.index(activation), gated)
    epilogue = native.launch("gemm_epilogue", out.matrix(), product, *settings)

    def run(
        out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, norm_weight: Tensor | None
    ) -> None:
        if prologue:
            x, raw = normed.empty(), x
            prologue(x, raw, norm_weight)
        with without_autocast():
            epilogue(out, F.linear(x, weight, bias).contiguous(), residual)

    return run
