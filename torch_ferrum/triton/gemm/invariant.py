"""The choices under `batch_invariant`.

Tensor cores add the products of 16 of K at a time to their accumulator, alike in `mma.sync` and `wgmma` and in tiles of
any shape. So kernels give equal bits if they walk K in order, and split it at the same places.
"""

from triton import cdiv

from torch_ferrum.launch import bucket
from torch_ferrum.triton.gemm import choices
from torch_ferrum.triton.gemm.choices import FEW_ROWS, MEDIUM_K, MIN_SPLIT_K
from torch_ferrum.triton.gemm.fitted import Fitted
from torch_ferrum.triton.gemm.hopper import Hopper
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Tiled
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

_STEP = 256
"""Splits meet at multiples of this, which every `block_k` divides."""


def _splits(problem: Problem, wanted: int) -> int:
    """Only Hopper's kernel can take splits in turn, without which many rows would need a vast workspace."""
    if hardware(problem.x.device).capability != 90 or problem.x.dtype.itemsize != 2:
        return 1
    most = min(wanted, problem.k // MIN_SPLIT_K)
    return next((count for count in range(most, 1, -1) if problem.k % (count * _STEP) == 0), 1)


def float_splits(problem: Problem) -> int:
    """As many as a cluster sums quickest for few rows."""
    sms_per_tile = hardware(problem.x.device).sm_count // cdiv(problem.n, 64)
    is_worth = problem.k >= MEDIUM_K and in_aligned_rows(problem.weight)
    return _splits(problem, 4 if sms_per_tile >= 8 else min(sms_per_tile, 2)) if is_worth else 1


def packed_splits(problem: Problem) -> int:
    """Decoding needs all the SMs."""
    return _splits(problem, min(2 * hardware(problem.x.device).sm_count // cdiv(problem.n, 64), 4))


def float_configs(problem: Problem) -> list[Hopper | Fitted | Tiled]:
    return configs(problem, float_splits(problem))


def configs(problem: Problem, splits: int) -> list[Hopper | Fitted | Tiled]:
    """The default first, the fallback last."""
    gpu, rows, itemsize = hardware(problem.x.device), bucket(problem.rows), problem.x.dtype.itemsize
    fallback = choices.fallback(rows, itemsize)._replace(split_k=splits)
    if not (gpu.capability == 90 and itemsize == 2 and in_aligned_rows(problem.x) and in_aligned_rows(problem.weight)):
        tiles = choices.tiled(gpu, rows, problem.n, problem.k, itemsize)
        return [*(tile._replace(split_k=splits) for tile in tiles), fallback]
    if rows <= FEW_ROWS:
        return [*_memory_bound(gpu, rows, problem, splits), fallback]
    return [*_compute_bound(gpu, rows, problem, splits), fallback]


def _memory_bound(gpu: Hardware, rows: int, problem: Problem, splits: int) -> list[Hopper]:
    offered = choices.memory_bound(gpu, rows, problem)
    plain = [each._replace(split_k=splits) for each in offered if not each.clustered]
    if splits == 2 or (splits == 4 and rows < FEW_ROWS):
        return [*(each._replace(split_k=splits) for each in offered if each.clustered), *plain]
    return plain


def _compute_bound(gpu: Hardware, rows: int, problem: Problem, splits: int) -> list[Hopper | Fitted]:
    return [
        each._replace(serial_splits=splits) if isinstance(each, Fitted) else each._replace(split_k=splits)
        for each in choices.compute_bound(gpu, rows, problem)
        if isinstance(each, Fitted) or each.split_k == 1
    ]
