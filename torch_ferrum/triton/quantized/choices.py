"""Kernels and tile shapes for a problem."""

import torch
import triton

from torch_ferrum.launch import bucket
from torch_ferrum.triton.device import hardware
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.kernel import in_aligned_rows
from torch_ferrum.triton.quantized.decoded import Decoded
from torch_ferrum.triton.quantized.hopper import Hopper
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.quantized.tiled import Tiled
from torch_ferrum.triton.quantized.vector import Vector

Config = Vector | Tiled | Hopper | Decoded

MAX_DECODED_BYTES = 1 << 30


def configs(weight: Packed, problem: Problem) -> list[Config]:
    """The default first, the fallback last."""
    gpu, rows = hardware(problem.x.device), bucket(problem.rows)
    offered: list[Config] = [Tiled(min(max(rows, 16), 64), 64, 64, 4, 3)]
    if rows > 256 and problem.weight.numel * problem.x.dtype.itemsize < MAX_DECODED_BYTES:
        offered.insert(0, Decoded())
    elif rows == 1 and weight.layout.kind != "fp" and not triton.knobs.runtime.interpret:
        offered.insert(0, Vector(2, 4))
    elif gpu.capability == 90 and problem.x.dtype != torch.float32 and in_aligned_rows(problem.x):
        offered.insert(
            0,
            Hopper(
                min(max(rows, 8), 128),
                128,
                8,
                4,
                1 if problem.weight.shape[0] > 8192 else min(4, triton.cdiv(problem.depth, 256)),
            ),
        )
    return offered
