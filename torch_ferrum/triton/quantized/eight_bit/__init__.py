"""quantized_gemm on Hopper's FP8 and int8 tensor cores: one kernel rounds x, and another multiplies."""

import functools

from torch import Tensor

from torch_ferrum.launch import Candidates, Launch
from torch_ferrum.triton.gemm import candidates
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.eight_bit.choices import configs, defaults_in_bucket
from torch_ferrum.triton.quantized.eight_bit.product import EightBit
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.compiler import ahead
from torch_ferrum.triton.runtime.fallback import first_that_loads


def rounding_candidates(weight: Packed, problem: Problem, activations: str, unrounded: Candidates) -> Candidates:
    """Tuning wants the same result from all, so the `unrounded` ones only take over if none of these loads."""
    offered = configs(weight.layout, problem)

    def plan(config: EightBit, problem: Problem) -> Launch:
        own = functools.partial(config.plan, weight, problem, activations)
        if config == offered[-1]:
            return first_that_loads([("", own), *unrounded.options.items()], report=lambda name, error: None)
        return _for_whole_bucket(own(), weight, problem, activations)

    return candidates(problem, offered, plan, str(weight.layout), f"by {activations}")


def _for_whole_bucket(launch: Launch, weight: Packed, problem: Problem, activations: str) -> Launch:
    """Compiling ahead goes by buckets of rows, within which the default varies."""

    def run(*tensors: Tensor | None) -> None:
        if ahead.wanted is not None:
            for config in defaults_in_bucket(weight.layout, problem):
                config.plan(weight, problem, activations)(*tensors)
        launch(*tensors)

    return run
