"""Matrix products: the kernels on offer for a problem, and the one that runs by default."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.triton.gemm import invariant
from torch_ferrum.triton.gemm.choices import FEW_ROWS, MAX_FUSED_NORM_ROWS, Config, configs
from torch_ferrum.triton.gemm.hopper import Hopper
from torch_ferrum.triton.gemm.narrow import Narrow
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.vector import Vector
from torch_ferrum.triton.norm import rms_norm
from torch_ferrum.triton.runtime.compiler import ahead
from torch_ferrum.triton.runtime.launcher import config_name, in_aligned_rows


def _fuses_norm(config: Config, problem: Problem) -> bool:
    if problem.norm_weight is None or is_batch_invariant():  # a fused norm rounds at another step
        return False
    if isinstance(config, Hopper):
        is_able = config.block_m <= MAX_FUSED_NORM_ROWS and config.split_k == 1 and in_aligned_rows(problem.norm_weight)
    else:
        is_able = isinstance(config, Narrow)
    return isinstance(config, Vector) or (is_able and not problem.norm_needs_float32)


def _plan(config: Config, problem: Problem) -> Launch:
    fuses = _fuses_norm(config, problem)
    if problem.norm_weight and problem.k and not fuses:
        return after_norm(functools.partial(_plan, config), problem)
    product = config.plan(problem)
    return product if isinstance(config, Vector | Narrow) or fuses else without_norm(product)


def without_norm(product: Launch) -> Launch:
    """For a launch that does not take the norm's weight."""
    return lambda out, x, weight, bias, residual, norm_weight: product(out, x, weight, bias, residual)


def after_norm(plan: Callable[[Problem], Launch], problem: Problem) -> Launch:
    """With several rows, each program would repeat too much work: the norm gets its own kernel."""
    assert problem.norm_weight
    normed = Spec.dense(problem.x.shape, problem.x.dtype, problem.x.device)
    norm = rms_norm(normed, problem.x, problem.norm_weight, problem.eps)
    product = plan(problem._replace(x=normed, norm_weight=None))

    def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, norm_weight: Tensor) -> None:
        norm(workspace := normed.empty(), x, norm_weight)
        product(out, workspace, weight, bias, residual, None)

    return run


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
) -> Candidates:
    tensors = (out.matrix(), x.matrix(), weight.matrix(), bias, residual and residual.matrix(), norm_weight)
    problem = Problem(*tensors, activation, gated, eps, constant_weight)
    return candidates(problem, invariant.float_configs if is_batch_invariant() else configs, _plan)


def _across_bucket(problem: Problem, plan: Callable[[Problem], Launch]) -> Launch:
    """Compiling ahead goes by buckets of rows, within which the default varies. The first call asks for them all."""
    own, most = plan(problem), bucket(problem.rows)
    others = iter(range(most, most // 2, -max(most // 16, 32)))

    def run(*tensors: Tensor | None) -> None:
        if ahead.wanted is not None:
            for rows in others:
                plan(problem.with_rows(rows))(*tensors)
        own(*tensors)

    return run


def candidates(
    problem: Problem, configs: Callable[[Problem], Sequence[Any]], plan: Callable[[Any, Problem], Launch], *labels: str
) -> Candidates:
    """`configs` gives the default first and the fallback last."""
    _, x, weight, bias, residual, norm_weight, activation, gated, _, constant_weight = problem
    offered = configs(problem)
    options: dict[str, Callable[[], Launch]]
    options = {config_name(config): functools.partial(plan, config, problem) for config in offered}
    if problem.rows > FEW_ROWS:
        options[config_name(offered[0])] = lambda: _across_bucket(problem, lambda each: plan(configs(each)[0], each))
    steps = {"bias": bias, str(activation): activation != "none", "gated": gated, "residual": residual}
    traits = {**steps, "norm": norm_weight, "transposed": weight.strides[1] != 1, "constant": constant_weight}
    shape = f"{bucket(problem.rows)}x{problem.n}x{problem.k}"
    present = [trait for trait, has in traits.items() if has]
    name = " ".join([str(x.dtype).removeprefix("torch."), shape, *labels, *present])
    return Candidates(name, options, default=config_name(offered[0]), fallback=config_name(offered[-1]))
