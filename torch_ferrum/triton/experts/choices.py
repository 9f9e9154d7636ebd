"""The kernels and tile shapes that suit a mixture. They depend on the token count only through its bucket."""

import torch

from torch_ferrum.launch import bucket
from torch_ferrum.triton.experts.by_pair import ByPair, Vector
from torch_ferrum.triton.experts.grouped import Grouped, Tile
from torch_ferrum.triton.experts.problem import Product
from torch_ferrum.triton.gemm import vector
from torch_ferrum.triton.quantized import vector as quantized
from torch_ferrum.triton.runtime.device import hardware

Config = ByPair | Grouped

_MOST_PAIRS = 1024


def configs(first: Product, second: Product) -> list[Config]:
    """The default first, the fallback last."""
    pairs = bucket(first.x.shape[0]) * first.ids.shape[1]
    offered: list[Config] = [*_grouped(first, second, pairs)]
    if pairs <= _MOST_PAIRS:
        by_pair = list(map(ByPair, _vectors(first), _vectors(second)))
        # Pairs that share an expert each read it, which costs less than sorting only while that is rare.
        # Without tensor cores, a group's idle rows cost time too.
        share = 2 if first.x.dtype == torch.float32 else 1 / 2 if first.layout else 1 / 8
        wins = first.x.shape[0] == 1 or pairs <= share * first.experts
        offered = [*by_pair, *offered] if wins else [*offered, *by_pair]
    plain = Tile(64, 32, 4, 2)
    return [*offered, Grouped(16, plain, plain)]


def _vectors(product: Product) -> list[Vector]:
    depth, packed = product.x.shape[1], product.packed
    if depth > vector.LONGEST_UNROLLED:
        return []
    if packed is None:
        columns = min(max(depth & -depth, 256), 1024)
        shapes = ((2048 // columns, 1 + (columns > 256)), (4096 // columns, 4))
        return [vector.Vector(rows, columns, warps, 4, 0) for rows, warps in shapes]
    if packed.layout.kind == "fp" or not hardware(product.x.device).runs_gluon:
        return []
    for_one_step = max(bucket(packed.blocks) // 8, 1)
    shapes = ((2, 1), (2, 2)) if product.gate else ((1, 4), (2, 2))
    return [quantized.Vector(tiles, min(max(for_one_step // n, 1), 16), min(n, 3), min(n, 3)) for tiles, n in shapes]


def _grouped(first: Product, second: Product, pairs: int) -> list[Grouped]:
    """A group has room for about twice an expert's share, so that few experts are read twice."""
    gpu, itemsize = hardware(first.x.device), first.x.dtype.itemsize
    rows = min(max(bucket(2 * pairs // first.experts), 16), 256 // itemsize)

    def tiles(product: Product) -> list[Tile]:
        if product.layout:
            shapes = [(128, 64, 8), (64, 64, 4)]
        elif rows == 128:  # the arithmetic counts
            shapes = [(256, 64, 8), (128, 64, 8)]
        else:
            shapes = [(64, 256 // itemsize, 4), (128, 128 // itemsize, 4)]
        return [
            Tile(n, k, warps, 3 if 4 * (rows + n) * k * itemsize <= gpu.shared_bytes else 2) for n, k, warps in shapes
        ]

    return [Grouped(rows, *pair) for pair in zip(tiles(first), tiles(second), strict=True)]
