"""gemm through cuBLAS, which has more tile shapes than we do, and then our epilogue."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.compiler import ahead
from torch_ferrum.triton.gemm.epilogue import finish_later
from torch_ferrum.triton.gemm.problem import Problem


class Cublas(NamedTuple):
    def plan(self, problem: Problem) -> Launch:
        if problem.has_epilogue:
            partial = Spec.dense((1, problem.rows, problem.weight.shape[0]), torch.float32, problem.out.device)
            return finish_later(problem, partial, self.plan)
        views = [(spec.shape, spec.strides) for spec in (problem.out, problem.x)]
        widened = {} if problem.out.dtype == problem.x.dtype else {"out_dtype": problem.out.dtype}

        def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: None) -> None:
            if ahead.wanted is not None:
                return
            out, x = out.as_strided(*views[0]), x.as_strided(*views[1])
            if bias is None:
                torch.mm(x, weight.T, out=out, **widened)
            else:
                torch.addmm(bias, x, weight.T, out=out)

        return run
