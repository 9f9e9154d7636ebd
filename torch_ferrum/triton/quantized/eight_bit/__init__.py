"""quantized_gemm on Hopper's FP8 and int8 tensor cores: one kernel rounds x, and another multiplies."""

import functools

from torch_ferrum.launch import Candidates, Launch
from torch_ferrum.triton.gemm import candidates
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.eight_bit.choices import configs
from torch_ferrum.triton.quantized.eight_bit.product import EightBit
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.fallback import first_that_loads


def rounding_candidates(weight: Packed, problem: Problem, activations: str, unrounded: Candidates) -> Candidates:
    """Tuning wants the same result from all, so the `unrounded` ones only take over if none of these loads."""
    offered = functools.partial(configs, weight.layout)

    def plan(config: EightBit, problem: Problem) -> Launch:
        own = functools.partial(config.plan, weight, problem, activations)
        if config == offered(problem)[-1]:
            return first_that_loads([("", own), *unrounded.options.items()], report=lambda name, error: None)
        return own()

    return candidates(problem, offered, plan, str(weight.layout), f"by {activations}")
