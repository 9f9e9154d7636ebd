"""Tile shapes for a problem."""

import torch
import triton

from torch_ferrum.launch import bucket
from torch_ferrum.triton.device import hardware
from torch_ferrum.triton.gemm.hopper import Hopper
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Tiled
from torch_ferrum.triton.gemm.vector import Vector
from torch_ferrum.triton.kernel import in_aligned_rows

Config = Vector | Tiled | Hopper


def configs(problem: Problem) -> list[Config]:
    """The default first, the fallback last."""
    gpu, rows, n = hardware(problem.x.device), bucket(problem.rows), problem.weight.shape[0]
    fallback = Tiled(min(max(rows, 16), 64), 64, 128 // problem.x.dtype.itemsize, 4, 3)
    if rows == 1 and problem.weight.strides[1] == 1 and 0 < problem.depth <= 32768:
        k = min(max(bucket(problem.depth), 256), 2048 if problem.depth <= 8192 else 4096)
        return [Vector(4, k, 4 if k < 4096 else 8, 1, 1024), fallback]
    if (
        gpu.capability == 90
        and problem.x.dtype != torch.float32
        and in_aligned_rows(problem.x)
        and in_aligned_rows(problem.weight)
    ):
        if rows <= 64:
            splits = min(max(gpu.processors // triton.cdiv(n, 64), 1), triton.cdiv(problem.depth, 512))
            return [Hopper(max(rows, 8), 64, 128, 4, 4, splits, 512), fallback]
        if triton.cdiv(n, 256) * rows // 128 < gpu.processors * 3 // 4:
            return [Hopper(128, 128, 64, 8, 6, 1, 0, 2), fallback]
        return [Hopper(128, 256, 64, 8, 4, 1, 0, 2), fallback]
    return [fallback]
