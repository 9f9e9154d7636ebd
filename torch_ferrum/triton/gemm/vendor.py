"""gemm through cuBLAS, which has more tile shapes than we do, and then our epilogue."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.gemm.epilogue import finish_later
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.runtime.compiler import ahead


def _view(matrix: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A single row may have any stride, but cuBLASLt refuses one that is below the width."""
    (rows, width), (_, step) = matrix.shape, matrix.strides
    return matrix.shape, (width * step, step) if rows == 1 else matrix.strides


class Cublas(NamedTuple):
    def plan(self, problem: Problem) -> Launch:
        if not problem.only_adds:
            partial = Spec.dense((1, problem.rows, problem.n), torch.float32, problem.out.device)
            return finish_later(problem, partial, self.plan)
        views = [_view(spec) for spec in (problem.out, problem.x, problem.residual) if spec]
        widened = {} if problem.out.dtype == problem.x.dtype else {"out_dtype": problem.out.dtype}

        def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            if ahead.wanted is not None:
                return
            out, x = out.as_strided(*views[0]), x.as_strided(*views[1])
            added = bias if residual is None else residual.as_strided(*views[2])
            if added is None:
                torch.mm(x, weight.T, out=out, **widened)
            else:
                torch.addmm(added, x, weight.T, out=out)

        return run
