"""Kernels and tile shapes for a problem."""

import torch
from triton import cdiv

from torch_ferrum.launch import bucket
from torch_ferrum.quant.layout import BLOCK
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.vector import LONGEST_UNROLLED
from torch_ferrum.triton.quantized.decoded import Decoded
from torch_ferrum.triton.quantized.hopper import Hopper
from torch_ferrum.triton.quantized.narrow import Narrow
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.quantized.tiled import Tiled
from torch_ferrum.triton.quantized.vector import Vector
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

Config = Vector | Narrow | Tiled | Hopper | Decoded

_MAX_DECODED_BYTES = 1 << 30
_SHORTEST_SPLIT = 512


def configs(weight: Packed, problem: Problem) -> list[Config]:
    """The default first, the fallback last."""
    gpu, rows = hardware(problem.x.device), bucket(problem.rows)
    unrolls = gpu.runs_gluon and problem.depth <= LONGEST_UNROLLED
    has_tensor_cores = problem.x.dtype != torch.float32 and in_aligned_rows(problem.x)
    offered: list[Config] = []
    if unrolls and rows == 1 and weight.layout.kind != "fp":
        offered += _vectors(gpu, weight, problem.gated)
    elif has_tensor_cores:
        offered += _narrows(gpu, weight, rows) if unrolls and rows <= 16 else []
        offered += _hoppers(gpu, weight, rows) if gpu.capability == 90 else []
    is_slow_in_tiles = rows > 1 and problem.x.dtype == torch.float32
    if (rows > 256 or is_slow_in_tiles) and problem.weight.numel * problem.x.dtype.itemsize < _MAX_DECODED_BYTES:
        offered.insert(int(rows <= _fused_rows(offered)), Decoded())
    return [*offered, Tiled(min(max(rows, 16), 64), 64, 64, 4, 3)]


def _fused_rows(offered: list[Config]) -> int:
    """Up to how many rows it is quicker to decode the weight anew for each block of rows than once into memory."""
    tallest = max((config.block_m for config in offered if isinstance(config, Hopper)), default=0)
    return {256: 2048, 128: 512}.get(tallest, 0)


def _vectors(gpu: Hardware, weight: Packed, gated: bool) -> list[Vector]:
    """With many tiles, small programs all run at once. With few, each must have most of its weights in flight."""
    is_wide, bits = weight.records.shape[0] >= 4 * gpu.sm_count, weight.layout.bits
    tiles, for_one_step = 2 if gated or is_wide else 1, max(bucket(weight.blocks) // 8, 1)

    def warps(steps: int, most: int) -> int:
        return min(max(for_one_step // steps, 1), most)

    if bits == 8:
        default = Vector(tiles, warps(2, 16), 2 // tiles, 0)
    elif is_wide:
        default = Vector(tiles, warps(4, 16), 2, 2)
    else:
        default = Vector(tiles, warps(2, 8), 4 if bits <= 4 and tiles == 1 else 2, 2)
    return [default, *(Vector(tiles, warps(steps, 16), ahead, 1) for steps, ahead in ((1, 1), (2, 2), (4, 2), (8, 2)))]


def _narrows(gpu: Hardware, weight: Packed, rows: int) -> list[Narrow]:
    """Programs of two warps all run at once on a wide weight, if their registers need hold only small blocks."""
    tiles, for_one_step = weight.records.shape[0], max(bucket(weight.blocks) // 4, 1)

    def cut(warps: int, ahead: int) -> Narrow:
        return Narrow(2, min(max(warps, for_one_step // 16), for_one_step, 16), ahead)

    is_small = weight.layout.bits <= 4 and weight.layout.terms == 1
    wide, plain = cut(2, 3) if is_small and tiles >= 8 * gpu.sm_count else cut(4, 2), [cut(8, 2), cut(16, 2)]
    arranged = wide._replace(arranges=True)
    if tiles >= 4 * gpu.sm_count:
        default = arranged if rows > 8 and tiles >= 8 * gpu.sm_count else wide
    else:
        default = plain[tiles <= 2 * gpu.sm_count and weight.blocks >= 128]
    return [default, *plain, wide, wide._replace(tiles=4, ahead=2), arranged]


def _hoppers(gpu: Hardware, weight: Packed, rows: int) -> list[Hopper]:
    """Eight warps share each copy of x, but four need fewer splits to occupy the SMs."""
    tiles, depth, block_m = weight.records.shape[0], weight.blocks * BLOCK, min(max(rows, 8), 128)

    def programs(height: int, warps: int) -> int:
        return cdiv(rows, height) * cdiv(tiles, warps)

    def cut(warps: int, share: int = 1) -> Hopper:
        """With few rows, an SM has room for `share` programs."""
        splits = max(min(share * gpu.sm_count // programs(block_m, warps), depth // _SHORTEST_SPLIT), 1)
        long = Hopper(block_m, 256, warps, 3, splits)
        neighbours = min(cdiv(programs(block_m, warps) * splits, gpu.sm_count), 16 // warps)
        if block_m < 128 and neighbours * long.shared_bytes(weight.layout) <= gpu.shared_bytes:
            return long
        return Hopper(block_m, 128, warps, 4, splits)

    small, large = cut(4, 2 if block_m <= 32 and tiles > gpu.sm_count else 1), cut(8)
    is_long = programs(block_m, 4) > gpu.sm_count or (block_m <= 64 and depth > 4096 * cut(4).splits) or rows > 128
    offered = [large, small] if is_long else [small, large]
    offered += [each._replace(splits=2 * each.splits) for each in offered if depth >= 2 * each.splits * _SHORTEST_SPLIT]
    if rows >= 256:
        offered.insert(0 if programs(256, 8) >= 0.7 * gpu.sm_count else 2, Hopper(256, 128, 8, 3))
    return [each for each in offered if each.shared_bytes(weight.layout) <= gpu.shared_bytes]
