"""quantized_gemm for many rows: decoding the whole weight once costs little beside a float gemm at full speed."""

from typing import NamedTuple

from torch import Tensor

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch
from torch_ferrum.triton.gemm import invariant
from torch_ferrum.triton.gemm.choices import configs
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.lookup import decode_rows
from torch_ferrum.triton.quantized.packed import Packed


class Decoded(NamedTuple):
    def plan(self, weight: Packed, problem: Problem) -> Launch:
        decode = decode_rows(problem.weight, weight, problem.n, None)
        problem = problem._replace(constant_weight=False)
        splits = invariant.packed_splits(problem)
        product = (invariant.configs(problem, splits) if is_batch_invariant() else configs(problem))[0].plan(problem)

        def run(out: Tensor, x: Tensor, records: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            decode(workspace := problem.weight.empty(), records, None)
            product(out, x, workspace, bias, residual)

        return run
