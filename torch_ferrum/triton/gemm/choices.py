"""The kernels and tile shapes that suit a problem.

The candidates depend on the row count only through its bucket. Which is the default may vary within that.
"""

import torch
from triton import cdiv

from torch_ferrum.launch import bucket
from torch_ferrum.triton.gemm import fitted, swapped
from torch_ferrum.triton.gemm.fitted import Fitted, SwappedFitted
from torch_ferrum.triton.gemm.hopper import Hopper
from torch_ferrum.triton.gemm.narrow import Narrow
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Tiled
from torch_ferrum.triton.gemm.vector import MAX_UNROLLED_K, Vector
from torch_ferrum.triton.gemm.vendor import Cublas
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

Config = Vector | Narrow | Tiled | Hopper | Fitted | SwappedFitted | Cublas

FEW_ROWS = 64
"""Up to here, the time is that of reading the weight."""
MAX_NARROW_ROWS = MAX_FUSED_NORM_ROWS = 16
MIN_SPLIT_K = 512
"""The least of K that is worth a split."""
SHORT_K, MEDIUM_K, LONG_K = 1024, 2048, 4096
"""Where the best shapes change, as measured on an H100."""
SMALL_WEIGHT = 1 << 23
"""Up to this many elements, a launch costs a good part of the time to read the weight."""

_TINY_WEIGHT, _LARGE_WEIGHT = SMALL_WEIGHT // 2, 4 * SMALL_WEIGHT
_SMALL_N, _MEDIUM_N, _LARGE_N = 1024, 2048, 4096
_SMALL_X = 1 << 14
"""The elements of an x that each program can afford to read in full."""
_MAX_NARROW_K = {1: MAX_UNROLLED_K, 2: MAX_UNROLLED_K, 4: 16384, 8: LONG_K, 16: LONG_K}
"""By rows. The kernel unrolls its steps, which are shorter with fewer slices."""
_MAX_STAGES = 8

_TILE_SLOWNESS = {(128, 256, 64): 1.0, (128, 128, 64): 1.1, (128, 64, 128): 1.5, (64, 64, 128): 2.3}
"""The time of a multiplication by `block_m`, `block_n` and `block_k`."""
_LATER_WAVES_SLOWNESS = 1.2
"""Of all but the widest tiles, once they need a second wave."""
_REDUCTION_LAUNCH_COST, _REDUCTION_ELEMENT_COST = 1 << 23, 24
"""Of summing splits, in multiplications of one SM."""

_SWAPPED_ROWS = {*range(65, 97), *range(129, 193)}
_MAX_SWAPPED_SPLITS = 4

_MIN_EFFICIENCY = 0.85
"""What our tiles need to beat cuBLAS where there is nothing to fuse."""
_WASTEFUL_ROWS = range(129, 161)
"""They leave most of our second block of rows idle, while cuBLAS has blocks of any height."""
_MAX_ROWS_TO_FUSE_RESIDUAL = 256


def configs(problem: Problem) -> list[Config]:
    """The default first, the fallback last."""
    gpu, rows, (n, k) = hardware(problem.x.device), bucket(problem.rows), problem.weight.shape
    itemsize = problem.x.dtype.itemsize
    has_fast_path = itemsize == 2 and in_aligned_rows(problem.x) and in_aligned_rows(problem.weight)
    ours: list[Config]
    if rows == 1 and problem.weight.strides[1] == 1 and 0 < k <= MAX_UNROLLED_K:
        ours = [*_vectors(n, k, problem.constant_weight)]
    elif gpu.capability == 90 and has_fast_path and rows <= FEW_ROWS:
        ours = [*memory_bound(gpu, rows, problem)]
    elif gpu.capability == 90 and has_fast_path:
        ours = [*compute_bound(gpu, rows, problem)]
        if rows <= swapped.MOST_ROWS.value and problem.n_out % swapped.RUN == 0:
            fitting = SwappedFitted(1 + gpu.has_clusters, min(max(k // MIN_SPLIT_K, 1), _MAX_SWAPPED_SPLITS))
            ours.insert(0 if _swapped_wins(problem) else len(ours), fitting)
    else:
        ours = [*tiled(gpu, rows, n, k, itemsize)]
    if gpu.runs_gluon and has_fast_path and rows <= MAX_NARROW_ROWS and k <= _MAX_NARROW_K[rows]:
        narrow = _narrows(gpu, rows, problem)
        ours = [*narrow, *ours] if _narrow_wins(gpu, rows, problem) else [*ours, *narrow]
    if problem.x.device.type == "cuda" and k:
        ours.insert(0 if _cublas_wins(problem, ours[0]) else len(ours), Cublas())
    return [*ours, fallback(rows, itemsize)]


def fallback(rows: int, itemsize: int) -> Tiled:
    return Tiled(min(max(rows, 16), 64), 64, 64 // itemsize, warps=4, stages=2)


def _vectors(n: int, k: int, constant: bool) -> list[Vector]:
    def cut(block_n: int, block_k: int, warps: int, early: int, prefetch: int) -> Vector:
        together = 1 if constant else 2  # registers that hold early steps have none to spare
        return Vector(block_n, min(block_k, max(bucket(k), 256)), warps, early * constant, prefetch, together)

    if not constant:
        shape = (4, 1024, 4) if k <= SHORT_K else (2, 2048, 4) if n <= _SMALL_N else (4, 2048, 8)
        default = cut(*shape, early=0, prefetch=1024)
    elif k > SHORT_K and n * k < _TINY_WEIGHT:
        default = cut(4, 1024, warps=4, early=4, prefetch=0)  # the whole weight waits in registers
    elif k <= MEDIUM_K:
        default = cut(2 if k <= SHORT_K and n <= _LARGE_N else 4, 1024, warps=4, early=1, prefetch=256)
    elif k <= LONG_K:
        default = cut(4, 512, warps=2, early=4, prefetch=128)
    else:  # early steps also keep more loads in flight in the later waves
        default = cut(4, 2048, warps=8, early=4 if n * k > _LARGE_WEIGHT else 1, prefetch=512)
    shapes = (2, 1024, 4), (4, 1024, 4), (8, 1024, 4), (2, 2048, 4), (4, 2048, 8)
    return [default, *(cut(*shape, 1, prefetch) for shape in shapes for prefetch in (0, 1024))]


def _narrow_wins(gpu: Hardware, rows: int, problem: Problem) -> bool:
    n, k = problem.weight.shape
    if rows == 1:
        vector_is_faster = not problem.constant_weight or (SHORT_K < k <= MEDIUM_K and n > k)
        # A float32 norm weight takes registers that the narrow kernel misses once its programs fill several waves.
        has_wide_gains = problem.norm_weight is not None and problem.norm_weight.dtype != problem.x.dtype
        vector_is_faster |= has_wide_gains and MEDIUM_K < k < LONG_K and n > 2 * k
        return not (vector_is_faster or problem.norm_needs_float32)
    if rows <= 4:
        return True
    # Each program reads all of x, which tells once that and the weight are both large.
    is_small = n * k < _TINY_WEIGHT or (n * k <= SMALL_WEIGHT and rows * k <= _SMALL_X)
    is_one_wave = cdiv(n, 16) <= gpu.sm_count
    return is_small and (problem.constant_weight or is_one_wave)


def _narrows(gpu: Hardware, rows: int, problem: Problem) -> list[Narrow]:
    """A constant weight waits in registers. The fewer a kernel takes, the earlier the next can join it."""
    (n, k), slices = problem.weight.shape, max(8 // rows, 1)

    def cut(block_n: int, slices: int, registers: int) -> Narrow:
        """With the fewest warps whose threads hold a tile in that many registers each."""
        per_step = block_n * slices // 2
        warps = min(bucket(cdiv(k * block_n, 64 * registers)), 8)
        early = registers // per_step * problem.constant_weight
        stages = max(early, min(64 // per_step, 8 if rows > 2 else 4))
        return Narrow(block_n, slices, warps, stages, early, prefetch=512 * (rows == 1) if early else 1024)

    short, tall, registers = max(16 // slices, 4), 32 // slices, 64 if rows > 2 else 32
    if not problem.constant_weight:
        default = cut(short, slices, registers=8)
    elif n <= k:
        default = cut(short, slices, registers)
    elif rows > 1:
        default = cut(tall, slices, registers)
    elif k <= SHORT_K and cdiv(n, 16) > 2 * gpu.sm_count:
        default = cut(16, slices=2, registers=32)
    else:
        default = cut(4, slices=8, registers=16)
    return [default, *(cut(block_n, slices, each) for block_n in (16 // slices, tall) for each in (16, 32, 64))]


def _split_k(gpu: Hardware, tiles: int, k: int) -> int:
    """Enough splits to occupy each SM. Summing them costs a launch, which halving a short K does not repay."""
    splits = max(min(gpu.sm_count // tiles, k // MIN_SPLIT_K), 1)
    return 1 if splits == 2 and k <= LONG_K else splits


def _hopper_stages(gpu: Hardware, block_m: int, block_n: int, block_k: int) -> int:
    """As many as fit beside the epilogue, which passes 64 columns of float32, or twice 64 of 16 bits."""
    return gpu.stages(2 * (block_m + block_n) * block_k, _MAX_STAGES, reserved=max(block_m, 64) * 64 * 4)


def memory_bound(gpu: Hardware, rows: int, problem: Problem) -> list[Hopper]:
    (n, k), block_m, step = problem.weight.shape, max(rows, 8), 256 if rows < FEW_ROWS else 128
    prefetched = step if problem.constant_weight else 2 * step  # a constant weight also fills the stages early

    def cut(block_n: int, block_k: int, stages: int, split_k: int, clustered: bool = False) -> Hopper:
        prefetch = min(prefetched * 64 // block_n, k // split_k // 128 * 64)
        return Hopper(block_m, block_n, block_k, block_n // 16, stages, split_k, prefetch, clustered=clustered)

    # A deep pipeline has its SM to itself. Light ones leave room for the next kernel, but may crowd together.
    light_stages = 3 if rows < FEW_ROWS else 4
    deep, light = (64, step, _hopper_stages(gpu, block_m, 64, step)), (64, step, light_stages)
    wide = (128, 128, 3)  # reads half as much of x
    tiles, cluster = cdiv(n, 64), _cluster_size(gpu, rows, problem)
    split_k = 1 if rows <= MAX_FUSED_NORM_ROWS and k <= MEDIUM_K and n >= _MEDIUM_N else _split_k(gpu, tiles, k)
    clustered = [cut(64, step, light_stages + 1, max(cluster, 2), clustered=True)] * gpu.has_clusters
    waves = tiles * split_k / gpu.sm_count
    has_many_waves, has_nearly_empty_second_wave, leaves_sms_idle = waves > 2, 1 < waves < 1.3, 0.5 < waves <= 0.75
    if cluster > 1:
        default = clustered[0]
    elif problem.constant_weight:
        default = cut(*(wide if rows == FEW_ROWS and has_many_waves else deep), split_k)
    elif has_nearly_empty_second_wave and k >= 4 * MIN_SPLIT_K:
        default = cut(64, 256, stages=3, split_k=4)
    else:
        default = cut(*(light if leaves_sms_idle or has_many_waves else deep), split_k)
    return [default, *(cut(*shape, splits) for shape in (deep, light, wide) for splits in (1, 2, 4)), *clustered]


def _cluster_size(gpu: Hardware, rows: int, problem: Problem) -> int:
    """The splits that a cluster should sum, or 1. Fours are slow on a full card, and cannot hold 64 rows."""
    sms_per_tile = gpu.sm_count // cdiv(problem.n, 64)
    if not gpu.has_clusters or problem.norm_weight or problem.k < MEDIUM_K or sms_per_tile < 2:
        return 1
    if sms_per_tile >= 8 and rows < FEW_ROWS:
        return 4
    return 2 if sms_per_tile < 4 or problem.k < LONG_K else 1


def compute_bound(gpu: Hardware, rows: int, problem: Problem) -> list[Hopper | Fitted]:
    """By their estimated time. Smaller tiles waste less of the last wave, but wait longer for operands."""
    (n, k), timed = problem.weight.shape, []
    for (block_m, block_n, block_k), slowness in _TILE_SLOWNESS.items():
        tiles = cdiv(rows, block_m) * cdiv(n, block_n)
        if tiles > gpu.sm_count and block_n < 256:
            slowness *= _LATER_WAVES_SLOWNESS
        warps, stages = block_m // 16, _hopper_stages(gpu, block_m, block_n, block_k)
        for split_k in {1, _split_k(gpu, tiles, k)}:
            products = cdiv(tiles * split_k, gpu.sm_count) * block_m * block_n * cdiv(k, split_k) * slowness
            reduction = 0 if split_k == 1 else _REDUCTION_LAUNCH_COST + _REDUCTION_ELEMENT_COST * split_k * rows * n
            config = Hopper(block_m, block_n, block_k, warps, stages, split_k, buffers=2 if block_m > FEW_ROWS else 0)
            timed.append((products + reduction, config))
    fixed = [config for _, config in sorted(timed)]
    if not fitted.takes(problem):
        return [*fixed]
    fitting = [Fitted(1), *[Fitted(2)] * gpu.has_clusters]
    has_few_tiles = cdiv(rows, 128) * cdiv(n, 64) <= gpu.sm_count // 2
    return [*fixed, *fitting] if has_few_tiles else [*fitting, *fixed]


def _swapped_wins(problem: Problem) -> bool:
    """Where tiles of 128 rows would be far from full, and the product is long enough to hide a slower epilogue."""
    is_wasteful = problem.rows in _SWAPPED_ROWS
    return is_wasteful and (
        problem.weight.numel > _LARGE_WEIGHT or (problem.gated and problem.weight.numel > 2 * SMALL_WEIGHT)
    )


def tiled(gpu: Hardware, rows: int, n: int, k: int, itemsize: int) -> list[Tiled]:
    def cut(block_m: int, block_n: int, k_bytes: int, warps: int, split_k: int = 1) -> Tiled:
        stages = gpu.stages((block_m + block_n) * k_bytes, most=4)
        return Tiled(block_m, block_n, k_bytes // itemsize, warps, stages, split_k)

    if rows <= FEW_ROWS:
        block_m = max(rows, 16)
        return [cut(block_m, 32, 256, warps=4, split_k=_split_k(gpu, cdiv(n, 32), k)), cut(block_m, 64, 128, warps=4)]
    large, small = cut(128, 128, 64, warps=8), cut(64, 64, 128, warps=4)
    return [large, small] if cdiv(rows, 128) * cdiv(n, 128) >= gpu.sm_count else [small, large]


def _cublas_wins(problem: Problem, best: Config) -> bool:
    """On a large product that it can finish alone, unless our tiles fill the SMs almost exactly.

    In float32 it wins by so much that a second launch for the epilogue pays.
    """
    if problem.x.dtype == torch.float32 and problem.rows > 1 and problem.rows * problem.weight.numel > SMALL_WEIGHT:
        return True
    if problem.rows <= FEW_ROWS or isinstance(best, SwappedFitted):
        return False
    if isinstance(best, Fitted):
        if problem.rows in _WASTEFUL_ROWS and problem.weight.numel > 2 * SMALL_WEIGHT:
            return True
        return problem.only_adds and not problem.residual and best.efficiency(problem) < _MIN_EFFICIENCY
    # torch first copies a residual, which is slight only beside a long product.
    fuses_residual = problem.residual and (problem.rows <= _MAX_ROWS_TO_FUSE_RESIDUAL or problem.k <= LONG_K)
    return problem.only_adds and not (problem.norm_weight or fuses_residual)
