"""Fits the `cooperative` kernel's tile and splits to a product's rows, so that few rows and few SMs are idle."""

import itertools
from typing import NamedTuple

from torch_ferrum.launch import Launch, bucket
from torch_ferrum.triton.gemm.choices import MIN_SPLIT_K
from torch_ferrum.triton.gemm.fitted import in_waves
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.cooperative import PackedCooperative
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.device import hardware

_HEIGHTS, _MOST_SPLITS = range(64, 257, 32), 4

# Times are in those of multiplying one row of x by one column of a tile, as measured on an H200.
_EXTRA_ROWS, _DECODING_ROWS, _ROW_BESIDE_DECODING = 26, 88, 0.54
_EPILOGUE_K = 320
"""The part of K that takes as long as finishing a tile."""
_REDUCTION_LAUNCH_TIME, _REDUCTION_ELEMENT_TIME = 70_000, 0.035


class PackedFitted(NamedTuple):
    """One candidate for a whole bucket of rows, within which the best tile varies."""

    cluster: int
    split_k: int = 0
    """With 0, that is fitted too."""

    def plan(self, weight: Packed, problem: Problem) -> Launch:
        return self.tile(problem).plan(weight, problem)

    def tile(self, problem: Problem) -> PackedCooperative:
        heights = (height for height in _HEIGHTS if height <= bucket(problem.rows))
        splits = [self.split_k] if self.split_k else range(1, min(max(problem.k // MIN_SPLIT_K, 1), _MOST_SPLITS) + 1)
        tiles = (PackedCooperative(height, self.cluster, parts) for height, parts in itertools.product(heights, splits))
        return min(tiles, key=lambda tile: _time(tile, problem))


def _time(tile: PackedCooperative, problem: Problem) -> float:
    waves = in_waves(tile.works(problem.rows, problem.n), hardware(problem.x.device).sm_count // tile.cluster)
    step = max(tile.block_m + _EXTRA_ROWS, _DECODING_ROWS + _ROW_BESIDE_DECODING * tile.block_m)
    reduction = _REDUCTION_LAUNCH_TIME + _REDUCTION_ELEMENT_TIME * tile.split_k * problem.rows * problem.n
    return waves * step * (problem.k / tile.split_k + _EPILOGUE_K) + reduction * (tile.split_k > 1)
