"""Kernels and tile shapes for a problem."""

import torch
from triton import cdiv

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import bucket
from torch_ferrum.quant.layout import BLOCK
from torch_ferrum.triton.gemm.choices import FEW_ROWS, LONG_K, MAX_NARROW_ROWS, MIN_SPLIT_K, SMALL_WEIGHT
from torch_ferrum.triton.gemm.invariant import packed_splits
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.vector import MAX_UNROLLED_K
from torch_ferrum.triton.quantized.decoded import Decoded
from torch_ferrum.triton.quantized.fitted import PackedFitted
from torch_ferrum.triton.quantized.hopper import PackedHopper
from torch_ferrum.triton.quantized.narrow import PackedNarrow
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.quantized.tiled import PackedTiled
from torch_ferrum.triton.quantized.vector import PackedVector
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

Config = PackedVector | PackedNarrow | PackedTiled | PackedHopper | PackedFitted | Decoded

_MAX_DECODED_BYTES = 1 << 30
_MIN_DECODED_ROWS = 257
"""From here on, decoding the weight once into memory is a candidate."""
_MAX_FUSED_ROWS = 4096
"""Up to here, it is quicker to decode the weight anew for each block of rows."""
_MANY_TILES_PER_SM, _VERY_MANY_TILES_PER_SM, _FEW_TILES_PER_SM = 4, 8, 2
_MAX_WARPS = 16
"""In a program, and in all the programs that share an SM."""
_MIN_TALL_OCCUPANCY = 0.7
"""The share of the SMs that blocks of 256 rows must occupy to be the default."""


def configs(weight: Packed, problem: Problem) -> list[Config]:
    """The default first, the fallback last."""
    gpu, rows = hardware(problem.x.device), bucket(problem.rows)
    unrolls = gpu.runs_gluon and problem.k <= MAX_UNROLLED_K and not is_batch_invariant()  # those share K among warps
    has_tensor_cores = problem.x.dtype != torch.float32 and in_aligned_rows(problem.x)
    offered: list[Config] = []
    if unrolls and rows == 1 and weight.layout.kind != "fp":
        offered += _vectors(gpu, weight, problem.gated)
    elif has_tensor_cores:
        offered += _narrows(gpu, weight, rows) if unrolls and rows <= MAX_NARROW_ROWS else []
        offered += _on_hopper(gpu, weight, problem) if gpu.capability == 90 else []
    is_slow_in_tiles = rows > 1 and problem.x.dtype == torch.float32
    fits_decoded = problem.weight.numel * problem.x.dtype.itemsize < _MAX_DECODED_BYTES
    if (rows >= _MIN_DECODED_ROWS or is_slow_in_tiles) and fits_decoded:
        offered.insert(int(bool(offered) and rows <= _MAX_FUSED_ROWS), Decoded())
    offered.append(PackedTiled(min(max(rows, 16), 64), 64, 64, warps=4, stages=3))
    return _invariant(offered, packed_splits(problem)) if is_batch_invariant() else offered


def _invariant(offered: list[Config], splits: int) -> list[Config]:
    """All with the same splits. For many rows only the decoded weight's product can take those in turn."""
    alike = [
        each._replace(split_k=splits) if isinstance(each, PackedHopper | PackedFitted | PackedTiled) else each
        for each in offered
    ]
    return sorted(alike, key=lambda each: not isinstance(each, Decoded)) if splits > 1 else alike


def _vectors(gpu: Hardware, weight: Packed, gated: bool) -> list[PackedVector]:
    """With many tiles, small programs all run at once. With few, each must have most of its weights in flight."""
    is_wide, bits = weight.records.shape[0] >= _MANY_TILES_PER_SM * gpu.sm_count, weight.layout.bits
    tiles, for_one_step = 2 if gated or is_wide else 1, max(bucket(weight.blocks) // 8, 1)

    def warps(steps: int, most: int = _MAX_WARPS) -> int:
        return min(max(for_one_step // steps, 1), most)

    if bits == 8:
        default = PackedVector(tiles, warps(2), 2 // tiles, 0)
    elif is_wide:
        default = PackedVector(tiles, warps(4), 2, 2)
    else:
        default = PackedVector(tiles, warps(2, 8), 4 if bits <= 4 and tiles == 1 else 2, 2)
    return [
        default,
        *(PackedVector(tiles, warps(steps), stages, 1) for steps, stages in ((1, 1), (2, 2), (4, 2), (8, 2))),
    ]


def _narrows(gpu: Hardware, weight: Packed, rows: int) -> list[PackedNarrow]:
    """Programs of two warps all run at once on a wide weight, if their registers need hold only small blocks."""
    tiles, for_one_step = weight.records.shape[0], max(bucket(weight.blocks) // 4, 1)

    def cut(warps: int, stages: int) -> PackedNarrow:
        return PackedNarrow(2, min(max(warps, for_one_step // 16), for_one_step, _MAX_WARPS), stages)

    is_small = weight.is_small
    is_very_wide = tiles >= _VERY_MANY_TILES_PER_SM * gpu.sm_count
    wide, plain = cut(2, 3) if is_small and is_very_wide else cut(4, 2), [cut(8, 2), cut(16, 2)]
    arranged = wide._replace(arranges=True)
    if tiles >= _MANY_TILES_PER_SM * gpu.sm_count:
        default = arranged if rows > 8 and is_very_wide else wide
    else:
        default = plain[tiles <= _FEW_TILES_PER_SM * gpu.sm_count and weight.blocks * BLOCK >= LONG_K]
    return [default, *plain, wide, wide._replace(tiles=4, stages=2), arranged]


def _on_hopper(gpu: Hardware, weight: Packed, problem: Problem) -> list[PackedHopper | PackedFitted]:
    """A small weight has too few of the cooperative kernel's tiles for one block of rows to fill the card."""
    fixed = _hoppers(gpu, weight, bucket(problem.rows))
    if problem.rows <= FEW_ROWS:
        return [*fixed]
    fitted = PackedFitted(2 if gpu.has_clusters else 1)
    return [*fixed, fitted] if problem.rows <= 128 and problem.weight.numel <= 3 * SMALL_WEIGHT else [fitted, *fixed]


def _hoppers(gpu: Hardware, weight: Packed, rows: int) -> list[PackedHopper]:
    """Eight warps share each copy of x, but four need fewer splits to occupy the SMs."""
    tiles, k, block_m = weight.records.shape[0], weight.blocks * BLOCK, min(max(rows, 8), 128)

    def programs(height: int, warps: int) -> int:
        return cdiv(rows, height) * cdiv(tiles, warps)

    def cut(warps: int, share: int = 1) -> PackedHopper:
        """With few rows, an SM has room for `share` programs."""
        splits = max(min(share * gpu.sm_count // programs(block_m, warps), k // MIN_SPLIT_K), 1)
        long = PackedHopper(block_m, 256, warps, 3, splits)
        neighbours = min(cdiv(programs(block_m, warps) * splits, gpu.sm_count), _MAX_WARPS // warps)
        if block_m < 128 and neighbours * long.shared_bytes(weight.layout) <= gpu.shared_bytes:
            return long
        return PackedHopper(block_m, 128, warps, 4, splits)

    small, large = cut(4, 2 if block_m <= 32 and tiles > gpu.sm_count else 1), cut(8)
    is_long = programs(block_m, 4) > gpu.sm_count or (block_m <= FEW_ROWS and k > LONG_K * cut(4).split_k) or rows > 128
    offered = [large, small] if is_long else [small, large]
    offered += [each._replace(split_k=2 * each.split_k) for each in offered if k >= 2 * each.split_k * MIN_SPLIT_K]
    if rows >= 256:
        offered.insert(
            0 if programs(256, 8) >= _MIN_TALL_OCCUPANCY * gpu.sm_count else 2,
            PackedHopper(256, 128, warps=8, stages=3),
        )
    return [each for each in offered if each.shared_bytes(weight.layout) <= gpu.shared_bytes]
