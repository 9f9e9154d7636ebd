"""The kernels and tile shapes that suit a mixture. They depend on the token count only through its bucket."""

import torch

from torch_ferrum.launch import bucket
from torch_ferrum.triton.experts.by_pair import AnyVector, ByPair
from torch_ferrum.triton.experts.grouped import ExpertTile, Grouped
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm import vector
from torch_ferrum.triton.quantized import vector as quantized
from torch_ferrum.triton.runtime.device import hardware

Config = ByPair | Grouped

_MOST_PAIRS = 1024
_PAIRS_PER_EXPERT = {"float32": 2, "packed": 1 / 2, "16 bits": 1 / 8}
"""Up to which `ByPair` wins. Pairs that share an expert each read it, which costs less than sorting only while that
is rare. Without tensor cores, a group's idle rows cost time too."""


def configs(first: ExpertGemm, second: ExpertGemm) -> list[Config]:
    """The default first, the fallback last."""
    pairs = bucket(first.x.shape[0]) * first.ids.shape[1]
    offered: list[Config] = [*_grouped(first, second, pairs)]
    if pairs <= _MOST_PAIRS:
        by_pair = list(map(ByPair, _vectors(first), _vectors(second)))
        kind = "float32" if first.x.dtype == torch.float32 else "packed" if first.layout else "16 bits"
        wins = first.x.shape[0] == 1 or pairs <= _PAIRS_PER_EXPERT[kind] * first.experts
        offered = [*by_pair, *offered] if wins else [*offered, *by_pair]
    plain = ExpertTile(64, 32, warps=4, stages=2)
    return [*offered, Grouped(16, plain, plain)]


def _vectors(product: ExpertGemm) -> list[AnyVector]:
    k, packed = product.x.shape[1], product.packed
    if k > vector.MAX_UNROLLED_K:
        return []
    if packed is None:
        columns = min(max(k & -k, 256), 1024)
        shapes = ((2048 // columns, 1 + (columns > 256)), (4096 // columns, 4))
        return [vector.Vector(rows, columns, warps, 4, 0) for rows, warps in shapes]
    if packed.layout.kind == "fp" or not hardware(product.x.device).runs_gluon:
        return []
    for_one_step = max(bucket(packed.blocks) // 8, 1)
    shapes = ((2, 1), (2, 2)) if product.gate else ((1, 4), (2, 2))
    return [
        quantized.PackedVector(tiles, min(max(for_one_step // n, 1), 16), min(n, 3), min(n, 3)) for tiles, n in shapes
    ]


def _grouped(first: ExpertGemm, second: ExpertGemm, pairs: int) -> list[Grouped]:
    """A group has room for about twice an expert's share, so that few experts are read twice."""
    gpu, itemsize = hardware(first.x.device), first.x.dtype.itemsize
    rows = min(max(bucket(2 * pairs // first.experts), 16), 256 // itemsize)

    def cut(block_n: int, block_k: int, warps: int) -> ExpertTile:
        stage = (rows + block_n) * block_k * itemsize
        return ExpertTile(block_n, block_k, warps, max(gpu.stages(stage, most=3, reserved=stage), 2))

    def tiles(product: ExpertGemm) -> list[ExpertTile]:
        if product.layout:
            shapes = [(128, 64, 8), (64, 64, 4)]
        elif rows == 128:  # the arithmetic counts
            shapes = [(256, 64, 8), (128, 64, 8)]
        else:
            shapes = [(64, 256 // itemsize, 4), (128, 128 // itemsize, 4)]
        return [cut(*shape) for shape in shapes]

    return [Grouped(rows, *pair) for pair in zip(tiles(first), tiles(second), strict=True)]
