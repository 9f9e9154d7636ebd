"""The kernels and tile shapes that suit a problem.

Shapes depend on the row count only through its bucket, so that a new prompt length compiles nothing.
"""

import torch
from triton import cdiv

from torch_ferrum.launch import bucket
from torch_ferrum.triton.device import Hardware, hardware
from torch_ferrum.triton.gemm.hopper import Hopper
from torch_ferrum.triton.gemm.narrow import Narrow
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Tiled
from torch_ferrum.triton.gemm.vector import LONGEST_UNROLLED, Vector
from torch_ferrum.triton.gemm.vendor import Cublas
from torch_ferrum.triton.kernel import in_aligned_rows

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
        ours = [*_streaming(gpu, rows, n, depth, problem.constant_weight)]
    elif gpu.capability == 90 and packed:
        ours = [*_multiplying(gpu, rows, n, depth)]
    else:
        ours = [*_plain(gpu, rows, n, depth, problem.x.dtype.itemsize)]
    if gpu.runs_gluon and packed and 1 < rows <= 16 and depth <= 4096:
        # Folding the norm in saves a launch, which repays a slower pass over a larger weight.
        wins = n * depth <= _SMALL_WEIGHT * (3.5 if problem.norm_weight and rows <= 8 else 1)
        narrow = _narrow(n * depth, problem.constant_weight)
        ours = [*narrow, *ours] if wins else [*ours, *narrow]
    if problem.x.device.type == "cuda" and depth:
        ours.insert(0 if _cublas_wins(problem, gpu, ours[0]) else len(ours), Cublas())
    return [*ours, Tiled(min(max(rows, 16), 64), 64, 64 // problem.x.dtype.itemsize, 4, 2)]


def _vectors(n: int, depth: int, constant: bool) -> list[Vector]:
    def cut(rows: int, columns: int, warps: int, early: int, prefetch: int) -> Vector:
        return Vector(rows, min(columns, max(bucket(depth), 256)), warps, early * constant, prefetch)

    if not constant:
        default = cut(4, 2048, 8, 0, 1024) if depth <= 4096 else cut(2, 2048, 4, 0, 1024)
    elif depth > 1024 and n * depth < _SMALL_WEIGHT // 2:
        default = cut(4, 2048, 8, 4, 0)  # the whole weight waits in registers
    else:
        default = cut(4, 1024, 4, 1, depth) if depth < 4096 else cut(4, 2048, 8, 1, 0)
    shapes = (2, 1024, 4), (4, 1024, 4), (8, 1024, 4), (2, 2048, 4), (4, 2048, 8)
    return [default, *(cut(*shape, 1, prefetch) for shape in shapes for prefetch in (0, 1024))]


def _narrow(size: int, constant: bool) -> list[Narrow]:
    shallow, deep, long = Narrow(16, 64, 8, 2), Narrow(16, 64, 8, 4), Narrow(16, 128, 8, 1)
    default = long if not constant else deep if size <= _SMALL_WEIGHT else shallow
    return [default, shallow, deep, long, Narrow(32, 64, 8, 2)]


def _splits(gpu: Hardware, tiles: int, depth: int) -> int:
    """Enough to occupy each processor. Summing them costs a launch, which halving a short depth does not repay."""
    splits = max(min(gpu.processors // tiles, depth // _SHORTEST_SPLIT), 1)
    return 1 if splits == 2 and depth <= 4096 else splits


def _ring(gpu: Hardware, block_m: int, block_n: int, block_k: int, share: float = 0.86) -> int:
    """The stages that fit in this share of a processor's shared memory."""
    return min(int(gpu.shared_bytes * share) // (2 * (block_m + block_n) * block_k), 8)


def _streaming(gpu: Hardware, rows: int, n: int, depth: int, constant: bool) -> list[Hopper]:
    """Few rows: the time is that of reading the weight."""
    block_m, tiles = max(rows, 8), cdiv(n, 64)
    splits = _splits(gpu, tiles, depth)
    shapes = [(128, _ring(gpu, block_m, 64, 128)), (256, 3), (128, 4)]
    # Few programs need a deep ring each. Many do better to leave room for the next kernel's.
    block_k, stages = shapes[0 if tiles <= gpu.processors // 2 else 1 if rows < 64 else 2]
    wanted = [(block_k, stages, splits), *((k, ring, parts) for k, ring in shapes for parts in (1, 2, 4))]
    # A constant weight fills the ring early instead.
    ahead = 0 if constant else 512 if rows < 64 else 256
    return [Hopper(block_m, 64, k, 4, ring, parts, min(ahead, depth // parts // 128 * 64)) for k, ring, parts in wanted]


def _multiplying(gpu: Hardware, rows: int, n: int, depth: int) -> list[Hopper]:
    """Many rows, by their estimated time. Smaller tiles waste less of the last wave, but wait longer for operands."""
    slowness = {(128, 256, 64): 1.0, (128, 128, 64): 1.1, (128, 64, 128): 1.5, (64, 64, 128): 2.3}
    timed = []
    for (block_m, block_n, block_k), factor in slowness.items():
        tiles = cdiv(rows, block_m) * cdiv(n, block_n)
        if tiles > gpu.processors and block_n < 256:
            factor *= 1.2  # measured: small tiles run slower after the first wave
        warps, stages = block_m // 16, _ring(gpu, block_m, block_n, block_k)
        for splits in {1, _splits(gpu, tiles, depth)}:
            products = cdiv(tiles * splits, gpu.processors) * block_m * block_n * cdiv(depth, splits) * factor
            summing = 0 if splits == 1 else (1 << 23) + 24 * splits * rows * n
            config = Hopper(block_m, block_n, block_k, warps, stages, splits, 0, 2 if block_m > FEW_ROWS else 0)
            timed.append((products + summing, config))
    return [config for _, config in sorted(timed)]


def _plain(gpu: Hardware, rows: int, n: int, depth: int, itemsize: int) -> list[Tiled]:
    if rows <= FEW_ROWS:
        block_m, splits = max(rows, 16), _splits(gpu, cdiv(n, 32), depth)
        return [Tiled(block_m, 32, 256 // itemsize, 4, 4, splits), Tiled(block_m, 64, 128 // itemsize, 4, 4)]
    large, small = Tiled(128, 128, 64 // itemsize, 8, 4), Tiled(64, 64, 128 // itemsize, 4, 4)
    return [large, small] if cdiv(rows, 128) * cdiv(n, 128) >= gpu.processors else [small, large]


def _cublas_wins(problem: Problem, gpu: Hardware, best: Config) -> bool:
    """On a large product with nothing to fuse, unless our widest tiles fill the processors almost exactly.

    In float32 it wins by so much that a second launch for the epilogue pays.
    """
    if problem.x.dtype == torch.float32 and problem.rows > 1 and problem.rows * problem.weight.numel > _SMALL_WEIGHT:
        return True
    if problem.has_epilogue or problem.norm_weight or problem.rows <= FEW_ROWS:
        return False
    if not isinstance(best, Hopper) or best.block_n < 256:
        return True
    waves = cdiv(cdiv(problem.rows, best.block_m) * cdiv(problem.width, best.block_n), gpu.processors)
    return problem.out.numel < 0.96 * waves * gpu.processors * best.block_m * best.block_n or problem.rows < 1024
