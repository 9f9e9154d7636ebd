"""Matrix products: the kernels on offer for a problem, and the one that runs by default."""

import functools
from typing import Any

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Candidates, bucket
from torch_ferrum.mps.product import TILES, Product
from torch_ferrum.mps.runtime.launcher import in_quads

_VECTOR_ROWS = 4
"""The rows of x that share one pass over the weight."""
_MAX_STREAMED_ROWS = 4 * _VECTOR_ROWS
_DEFAULT_SIMDGROUPS = 4
_SIMDGROUPS = (_DEFAULT_SIMDGROUPS, 2, 8)


def _name(product: Product) -> str:
    out, x, weight, bias, activation, residual, gated, norm_weight, _, layout, _ = product
    rows, columns = out.matrix().shape
    steps = {"bias": bias, "gated": gated, "residual": residual, "norm": norm_weight}
    traits = {**steps, str(activation): activation != "none", "strided": not in_quads(x, weight)}
    shape = f"{bucket(rows)}x{columns * (1 + gated)}x{x.shape[-1]}"
    name = " ".join([str(x.dtype).removeprefix("torch."), shape, *filter(traits.get, traits)])
    return f"{layout} {name}" if layout else name


def candidates(product: Product) -> Candidates:
    rows = product.out.matrix().shape[0]
    options = {
        f"tile-{tile.m}x{tile.n}": functools.partial(product.by_tiles, tile)
        for tile in TILES
        if tile.m <= max(bucket(rows), min(TILES).m)
    }
    default = fallback = list(options)[-1]
    if rows <= _MAX_STREAMED_ROWS and product.can_stream() and not is_batch_invariant():  # all tiles sum in one order
        together = min(bucket(rows), _VECTOR_ROWS)
        options |= {f"vector-{count}": functools.partial(product.by_vectors, together, count) for count in _SIMDGROUPS}
        default = f"vector-{_DEFAULT_SIMDGROUPS}" if rows <= _VECTOR_ROWS else default
    return Candidates(_name(product), options, default, fallback)


def gemm(*arguments: Any) -> Candidates:
    return candidates(Product(*arguments[:-1]))  # `constant_weight` is of no use: Metal overlaps no dependent launches
