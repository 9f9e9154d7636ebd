"""Where the 8-bit tensor cores take a product, and their tile shapes.

Times are counted in the bytes that an SM can copy from L2 meanwhile, which fits the times measured on an H100.
"""

from triton import cdiv

from torch_ferrum.launch import Spec, bucket
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.gemm.choices import MIN_SPLIT_K
from torch_ferrum.triton.gemm.output import ROWS
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.eight_bit.product import PIECE_ROWS, EightBit
from torch_ferrum.triton.runtime.device import hardware

_MIN_ROWS = {("fp8", "fp8"): 16, ("int8", "int8"): 16, ("int4", "fp8"): 128, ("int4", "int8"): 128}
"""By the weight's codes and the activations. In lower buckets, the kernels that round nothing are as fast."""
_MIN_GROUP = 128
_SHAPES = (64, 1), (64, 2), (128, 1), (128, 2), (192, 2), (256, 2)
"""`block_m` and the warpgroups."""
_MAX_STAGES = 12
_MIN_SHARED_ROWS = 512
"""From here on the card's power is the limit, and multicast saves some."""

_WEIGHT_TIME = 1.5
"""Of an element of the weight, over one of x."""
_MEMORY_SPEED = 45
"""Over that of one SM's copies."""
_EPILOGUE_K = 512
"""The part of K that takes as long as finishing a tile."""
_REDUCTION_LAUNCH_TIME, _REDUCTION_ELEMENT_TIME = 330_000, 0.3


def can_round(layout: Layout, x: Spec, activations: str) -> bool:
    is_able = hardware(x.device).capability == 90 and x.dtype.itemsize == 2
    return is_able and (layout.codes, activations) in _MIN_ROWS and layout.group >= _MIN_GROUP and not layout.subgroup


def is_faster(layout: Layout, problem: Problem, activations: str) -> bool:
    return can_round(layout, problem.x, activations) and bucket(problem.rows) >= _MIN_ROWS[layout.codes, activations]


def configs(layout: Layout, problem: Problem) -> list[EightBit]:
    """The same for a whole bucket of rows, but with the fastest for these rows first."""
    gpu, rows = hardware(problem.x.device), bucket(problem.rows)
    offered = []
    for tallest, warpgroups in _SHAPES:
        if tallest <= max(rows, PIECE_ROWS):
            block_m = min(tallest, rows)
            block_k = layout.group if block_m <= 2 * PIECE_ROWS else _MIN_GROUP
            tiles = cdiv(rows, block_m) * cdiv(problem.n, ROWS.value * warpgroups)
            for split_k in {1, max(min(gpu.sm_count // tiles, problem.k // MIN_SPLIT_K), 1)}:
                shares_x = gpu.has_clusters and warpgroups == 2 and rows >= _MIN_SHARED_ROWS
                config = EightBit(block_m, block_k, warpgroups, 1, split_k, cluster=2 if shares_x else 1)
                stages = gpu.stages(config.stage_bytes(layout), _MAX_STAGES, config.epilogue_bytes)
                offered.append(config._replace(stages=stages))
    return sorted(offered, key=lambda config: _time(config, layout, problem, problem.rows))


def _time(config: EightBit, layout: Layout, problem: Problem, rows: int) -> tuple[float, float, EightBit]:
    """In all, and then, to break ties, without the wait for memory. It changes only with each piece of rows."""
    rows = min(cdiv(rows, PIECE_ROWS) * PIECE_ROWS, bucket(rows))
    block_n = ROWS.value * config.warpgroups
    works = cdiv(rows, config.block_m) * cdiv(problem.n, block_n) * config.split_k
    tile = (config.block_m + _WEIGHT_TIME * block_n) * (problem.k / config.split_k + _EPILOGUE_K)
    copying = cdiv(works, hardware(problem.x.device).sm_count) * tile
    reading = problem.weight.numel * layout.bits / 8 / _MEMORY_SPEED
    reduction = _REDUCTION_LAUNCH_TIME + _REDUCTION_ELEMENT_TIME * config.split_k * rows * problem.n
    return max(copying, reading) + reduction * (config.split_k > 1), copying, config
