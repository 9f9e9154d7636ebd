"""The kernels and tile shapes that suit a problem.

Shapes depend on the row count only through its bucket, so that a new prompt length compiles nothing.
"""

import torch
from triton import cdiv

from torch_ferrum.launch import bucket
from torch_ferrum.triton.gemm.hopper import Hopper
from torch_ferrum.triton.gemm.narrow import Narrow
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Tiled
from torch_ferrum.triton.gemm.vector import LONGEST_UNROLLED, Vector
from torch_ferrum.triton.gemm.vendor import Cublas
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

Config = Vector | Narrow | Tiled | Hopper | Cublas

FEW_ROWS = 64
_SHORTEST_SPLIT = 512
_SMALL_WEIGHT = 1 << 23
"""Up to this many elements, a launch costs a good part of the time to read the weight."""


def configs(problem: Problem) -> list[Config]:
    """The default first, the fallback last."""
    gpu, rows, (n, depth) = hardware(problem.x.device), bucket(problem.rows), problem.weight.shape
    aligned = in_aligned_rows(problem.x) and in_aligned_rows(problem.weight)
    packed = problem.x.dtype != torch.float32 and aligned
    ours: list[Config]
    if rows == 1 and problem.weight.strides[1] == 1 and 0 < depth <= LONGEST_UNROLLED:
        ours = [*_vectors(n, depth, problem.constant_weight)]
    elif gpu.capability == 90 and packed and rows <= FEW_ROWS:
        ours = [*_streaming(gpu, rows, problem)]
    elif gpu.capability == 90 and packed:
        ours = [*_multiplying(gpu, rows, n, depth)]
    else:
        ours = [*_plain(gpu, rows, n, depth, problem.x.dtype.itemsize)]
    if gpu.runs_gluon and packed and rows <= 16 and depth <= _longest_narrow(rows):
        narrow = _narrows(gpu, rows, problem)
        ours = [*narrow, *ours] if _narrow_wins(gpu, rows, problem) else [*ours, *narrow]
    if problem.x.device.type == "cuda" and depth:
        ours.insert(0 if _cublas_wins(problem, gpu, ours[0]) else len(ours), Cublas())
    return [*ours, Tiled(min(max(rows, 16), 64), 64, 64 // problem.x.dtype.itemsize, 4, 2)]


def _vectors(n: int, depth: int, constant: bool) -> list[Vector]:
    def cut(rows: int, columns: int, warps: int, early: int, prefetch: int) -> Vector:
        together = 1 if constant else 2  # registers that hold early steps have none to spare
        return Vector(rows, min(columns, max(bucket(depth), 256)), warps, early * constant, prefetch, together)

    if not constant:
        shape = (4, 1024, 4) if depth <= 1024 else (2, 2048, 4) if n <= 1024 else (4, 2048, 8)
        default = cut(*shape, 0, 1024)
    elif depth > 1024 and n * depth < _SMALL_WEIGHT // 2:
        default = cut(4, 1024, 4, 4, 0)  # the whole weight waits in registers
    elif depth <= 2048:
        default = cut(2 if depth <= 1024 and n <= 4096 else 4, 1024, 4, 1, 256)
    elif depth <= 4096:
        default = cut(4, 512, 2, 4, 128)
    else:  # early steps also keep more loads in flight in the later waves
        default = cut(4, 2048, 8, 4 if n * depth > 4 * _SMALL_WEIGHT else 1, 512)
    shapes = (2, 1024, 4), (4, 1024, 4), (8, 1024, 4), (2, 2048, 4), (4, 2048, 8)
    return [default, *(cut(*shape, 1, prefetch) for shape in shapes for prefetch in (0, 1024))]


def _longest_narrow(rows: int) -> int:
    """The kernel unrolls its steps, which are shorter with fewer folds."""
    return {1: LONGEST_UNROLLED, 2: LONGEST_UNROLLED, 4: 16384}.get(rows, 4096)


def _narrow_wins(gpu: Hardware, rows: int, problem: Problem) -> bool:
    n, depth = problem.weight.shape
    if rows == 1:
        vector_is_faster = not problem.constant_weight or (1024 < depth <= 2048 and n > depth)
        return not (vector_is_faster or problem.norm_needs_float32)
    if rows <= 4:
        return True
    # Each program reads all of x, which tells once that and the weight are both large.
    is_small = n * depth <= _SMALL_WEIGHT and (2 * n * depth < _SMALL_WEIGHT or rows * depth <= 1 << 14)
    return is_small and (problem.constant_weight or n <= 16 * gpu.sm_count)


def _narrows(gpu: Hardware, rows: int, problem: Problem) -> list[Narrow]:
    """A constant weight waits in registers. The fewer a kernel takes, the earlier the next can join it."""
    (n, depth), folds = problem.weight.shape, max(8 // rows, 1)

    def cut(block_n: int, folds: int, registers: int) -> Narrow:
        """With the fewest warps whose threads hold a tile in that many registers each."""
        per_step = block_n * folds // 2
        warps = min(bucket(cdiv(depth * block_n, 64 * registers)), 8)
        early = registers // per_step * problem.constant_weight
        stages = max(early, min(64 // per_step, 8 if rows > 2 else 4))
        return Narrow(block_n, folds, warps, stages, early, 512 * (rows == 1) if early else 1024)

    short, tall, registers = max(16 // folds, 4), 32 // folds, 64 if rows > 2 else 32
    if not problem.constant_weight:
        default = cut(short, folds, 8)
    elif n <= depth:
        default = cut(short, folds, registers)
    elif rows > 1:
        default = cut(tall, folds, registers)
    else:
        default = cut(16, 2, 32) if depth <= 1024 and n > 32 * gpu.sm_count else cut(4, 8, 16)
    return [default, *(cut(block_n, folds, each) for block_n in (16 // folds, tall) for each in (16, 32, 64))]


def _splits(gpu: Hardware, tiles: int, depth: int) -> int:
    """Enough to occupy each SM. Summing them costs a launch, which halving a short depth does not repay."""
    splits = max(min(gpu.sm_count // tiles, depth // _SHORTEST_SPLIT), 1)
    return 1 if splits == 2 and depth <= 4096 else splits


def _ring(gpu: Hardware, block_m: int, block_n: int, block_k: int) -> int:
    """The stages that fit in an SM's shared memory beside the epilogue's."""
    return min(int(gpu.shared_bytes * 0.89) // (2 * (block_m + block_n) * block_k), 8)


def _streaming(gpu: Hardware, rows: int, problem: Problem) -> list[Hopper]:
    """Few rows: the time is that of reading the weight."""
    (n, depth), block_m, step = problem.weight.shape, max(rows, 8), 256 if rows < 64 else 128
    prefetched = step if problem.constant_weight else 2 * step  # a constant weight also fills the ring early

    def cut(block_n: int, block_k: int, stages: int, splits: int, clustered: bool = False) -> Hopper:
        ahead = min(prefetched * 64 // block_n, depth // splits // 128 * 64)
        return Hopper(block_m, block_n, block_k, block_n // 16, stages, splits, ahead, clustered=clustered)

    # A deep ring has its SM to itself. Light ones leave room for the next kernel, but may crowd together.
    deep, light = (64, step, _ring(gpu, block_m, 64, step)), (64, step, 3 if rows < 64 else 4)
    wide = (128, 128, 3)  # reads half as much of x
    tiles, members = cdiv(n, 64), _members(gpu, rows, problem)
    splits = 1 if rows <= 16 and depth <= 2048 <= n else _splits(gpu, tiles, depth)
    clustered = [cut(64, step, 4 if rows < 64 else 5, max(members, 2), True)] * gpu.has_clusters
    waves = tiles * splits / gpu.sm_count
    if members > 1:
        default = clustered[0]
    elif problem.constant_weight:
        default = cut(*(wide if rows == 64 and waves > 2 else deep), splits)
    elif 1 < waves < 1.3 and depth >= 4 * _SHORTEST_SPLIT:
        default = cut(64, 256, 3, 4)  # evens out a second wave that would be nearly empty
    else:
        default = cut(*(light if 0.5 < waves <= 0.75 or waves > 2 else deep), splits)
    return [default, *(cut(*shape, parts) for shape in (deep, light, wide) for parts in (1, 2, 4)), *clustered]


def _members(gpu: Hardware, rows: int, problem: Problem) -> int:
    """The splits that a cluster should sum, or 1. Fours are slow on a full card, and cannot hold 64 rows."""
    tiles, depth = cdiv(problem.weight.shape[0], 64), problem.depth
    room = gpu.sm_count // tiles
    if not gpu.has_clusters or problem.norm_weight or depth < 4 * _SHORTEST_SPLIT or room < 2:
        return 1
    if room >= 8 and rows < 64:
        return 4
    return 2 if room < 4 or depth < 8 * _SHORTEST_SPLIT else 1


def _multiplying(gpu: Hardware, rows: int, n: int, depth: int) -> list[Hopper]:
    """Many rows, by their estimated time. Smaller tiles waste less of the last wave, but wait longer for operands."""
    slowness = {(128, 256, 64): 1.0, (128, 128, 64): 1.1, (128, 64, 128): 1.5, (64, 64, 128): 2.3}
    timed = []
    for (block_m, block_n, block_k), factor in slowness.items():
        tiles = cdiv(rows, block_m) * cdiv(n, block_n)
        if tiles > gpu.sm_count and block_n < 256:
            factor *= 1.2  # measured: small tiles run slower after the first wave
        warps, stages = block_m // 16, _ring(gpu, block_m, block_n, block_k)
        for splits in {1, _splits(gpu, tiles, depth)}:
            products = cdiv(tiles * splits, gpu.sm_count) * block_m * block_n * cdiv(depth, splits) * factor
            summing = 0 if splits == 1 else (1 << 23) + 24 * splits * rows * n
            config = Hopper(block_m, block_n, block_k, warps, stages, splits, 0, 2 if block_m > FEW_ROWS else 0)
            timed.append((products + summing, config))
    return [config for _, config in sorted(timed)]


def _plain(gpu: Hardware, rows: int, n: int, depth: int, itemsize: int) -> list[Tiled]:
    if rows <= FEW_ROWS:
        block_m, splits = max(rows, 16), _splits(gpu, cdiv(n, 32), depth)
        return [Tiled(block_m, 32, 256 // itemsize, 4, 4, splits), Tiled(block_m, 64, 128 // itemsize, 4, 4)]
    large, small = Tiled(128, 128, 64 // itemsize, 8, 4), Tiled(64, 64, 128 // itemsize, 4, 4)
    return [large, small] if cdiv(rows, 128) * cdiv(n, 128) >= gpu.sm_count else [small, large]


def _cublas_wins(problem: Problem, gpu: Hardware, best: Config) -> bool:
    """On a large product that it can finish alone, unless our widest tiles fill the SMs almost exactly.

    In float32 it wins by so much that a second launch for the epilogue pays.
    """
    if problem.x.dtype == torch.float32 and problem.rows > 1 and problem.rows * problem.weight.numel > _SMALL_WEIGHT:
        return True
    if problem.norm_weight or problem.rows <= FEW_ROWS:
        return False
    # torch first copies a residual, which is slight only beside a long product.
    if not problem.only_adds or (problem.residual and (problem.rows <= 256 or problem.depth <= 4096)):
        return False
    if not isinstance(best, Hopper) or best.block_n < 256:
        return True
    waves = cdiv(cdiv(problem.rows, best.block_m) * cdiv(problem.width, best.block_n), gpu.sm_count)
    return problem.out.numel < 0.96 * waves * gpu.sm_count * best.block_m * best.block_n or problem.rows < 1024
