"""Fits the `cooperative` and `swapped` kernels' tiles to a product's rows, so that few rows and few SMs are idle."""

import itertools
from typing import NamedTuple

from triton import cdiv

from torch_ferrum.launch import Launch
from torch_ferrum.triton.gemm import swapped
from torch_ferrum.triton.gemm.cooperative import BLOCK_M, Cooperative
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.swapped import Swapped
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

_WIDTHS = range(64, 257, 32)
_EXTRA_COLUMNS, _COPY_TIME, _CLUSTER_TIME = 24, 0.58, 0.97
"""A step takes the time of this many more columns, or else of its copies, whose rows each take this much of that."""
_IDLE_SHARE = 0.6
"""What an idle SM loses. It draws little power, which lets the others run faster."""


def takes(problem: Problem) -> bool:
    is_aligned = all(in_aligned_rows(spec) for spec in (problem.out, problem.residual) if spec)
    return is_aligned and problem.rows > BLOCK_M.value // 2 and problem.n >= _WIDTHS[0]


def in_waves(works: int, workers: int) -> float:
    """The time of all, over that of one."""
    return works / workers + _IDLE_SHARE * (-works % workers) / workers


class Fitted(NamedTuple):
    """One candidate for a whole bucket of rows, within which the best tile varies."""

    largest_cluster: int
    serial_splits: int = 1

    def plan(self, problem: Problem) -> Launch:
        return self.tile(problem)._replace(serial_splits=self.serial_splits).plan(problem)

    def tile(self, problem: Problem) -> Cooperative:
        shapes = itertools.product((width for width in _WIDTHS if width <= problem.n), {1, self.largest_cluster})
        return min(itertools.starmap(Cooperative, shapes), key=lambda tile: _time(tile, problem))

    def efficiency(self, problem: Problem) -> float:
        """The share of the time in which the tensor cores do useful work."""
        return problem.rows * problem.n / hardware(problem.x.device).sm_count / _time(self.tile(problem), problem)


class SwappedFitted(NamedTuple):
    """As `Fitted`, in as few blocks of rows as can be, and with the splits that fill one wave."""

    cluster: int
    most_splits: int

    def plan(self, problem: Problem) -> Launch:
        return self.tile(problem).plan(problem)

    def tile(self, problem: Problem) -> Swapped:
        height, unit = cdiv(problem.rows, cdiv(problem.rows, swapped.MOST_ROWS.value)), swapped.ROW_UNIT.value
        whole = Swapped(height + -height % unit, self.cluster, split_k=1)
        fitting = hardware(problem.x.device).sm_count // self.cluster // whole.works(problem.rows, problem.n)
        return whole._replace(split_k=max(min(fitting, self.most_splits), 1))


def _time(tile: Cooperative, problem: Problem) -> float:
    """In multiplications of one SM, for each column of K."""
    waves = in_waves(tile.works(problem.rows, problem.n), hardware(problem.x.device).sm_count // tile.cluster)
    columns = max(tile.block_n + _EXTRA_COLUMNS, _COPY_TIME * (BLOCK_M.value + tile.block_n))
    return waves * BLOCK_M.value * columns * (_CLUSTER_TIME if tile.cluster > 1 else 1)
