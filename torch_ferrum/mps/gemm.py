"""Matrix products: the kernels on offer for a problem, and the one that runs by default."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.mps.activation import ACTIVATIONS
from torch_ferrum.mps.kernel import TYPE_NAMES, Grid, Kernel, divide_up, in_quads, row_stride
from torch_ferrum.mps.norm import rms_norm

TILE_THREADS = 128
_TILES = ((16, 32), (32, 64), (64, 64))
_VECTOR_ROWS = 4
_SIMDGROUPS = (4, 2, 8)


class Problem(NamedTuple):
    out: Spec
    x: Spec
    weight: Spec
    bias: Spec | None
    activation: str
    residual: Spec | None
    gated: bool
    norm_weight: Spec | None
    eps: float

    def settings(self) -> dict[str, Any]:
        (rows, columns), depth = self.out.matrix().shape, self.x.shape[-1]
        return {
            "out_stride": row_stride(self.out),
            "x_stride": row_stride(self.x),
            "residual_stride": row_stride(self.residual),
            "weight_strides": self.weight.strides[:2],
            "rows": rows,
            "depth": depth,
            "columns": columns,
            "activation": ACTIVATIONS.index(self.activation),
            "eps": self.eps,
            "gated": self.gated,
            "has_bias": self.bias is not None,
            "has_residual": self.residual is not None,
            "has_norm": self.norm_weight is not None,
            "x_aligned": in_quads(self.x),
            "weight_aligned": in_quads(self.weight),
        }

    def name(self) -> str:
        rows, columns = self.out.matrix().shape
        steps = {"bias": self.bias, "gated": self.gated, "residual": self.residual, "norm": self.norm_weight}
        traits = {**steps, self.activation: self.activation != "none", "strided": not in_quads(self.x, self.weight)}
        shape = f"{bucket(rows)}x{columns * (1 + self.gated)}x{self.x.shape[-1]}"
        return " ".join([str(self.x.dtype).removeprefix("torch."), shape, *filter(traits.get, traits)])


VectorPlanner = Callable[[Problem, int, int], Launch]
"""Takes the rows of x that a threadgroup multiplies at once, and its simdgroups."""


def _tiles(problem: Problem, file: str, weights: str, height: int, width: int) -> Launch:
    x = problem.x
    if problem.norm_weight is None or not x.numel:
        rows, columns = problem.out.matrix().shape
        grid = Grid.of_groups(TILE_THREADS, divide_up(columns * (1 + problem.gated), width), divide_up(rows, height))
        return Kernel(f"{file}.multiply_tiles", (x.dtype, weights, height, width), grid, **problem.settings())
    # Every tile in a row of tiles would repeat the norm, so it gets its own kernel.
    normed = Spec.dense(x.shape, x.dtype, x.device)
    norm = rms_norm(normed, x, problem.norm_weight, problem.eps)
    product = _tiles(problem._replace(x=normed, norm_weight=None), file, weights, height, width)

    def run(out: Tensor, x: Tensor, *others: Tensor | None) -> None:
        norm(workspace := normed.empty(), x, others[-1])
        product(out, workspace, *others[:-1])

    return run


def candidates(name: str, problem: Problem, file: str, weights: str, vectors: VectorPlanner | None) -> Candidates:
    """`weights` names the type in the shader `file` that stages the weight for the tiled kernel."""
    rows = problem.out.matrix().shape[0]
    options = {
        f"tile-{height}x{width}": functools.partial(_tiles, problem, file, weights, height, width)
        for height, width in _TILES
        if height <= max(bucket(rows), _TILES[0][0])
    }
    default = fallback = list(options)[-1]
    if vectors and rows <= 4 * _VECTOR_ROWS and problem.x.numel and in_quads(problem.x, problem.norm_weight):
        together = min(bucket(rows), _VECTOR_ROWS)
        options |= {f"vector-{count}": functools.partial(vectors, problem, together, count) for count in _SIMDGROUPS}
        default = f"vector-{_SIMDGROUPS[0]}" if rows <= _VECTOR_ROWS else default
    return Candidates(name, options, default, fallback)


def _vectors(problem: Problem, together: int, simdgroups: int) -> Launch:
    rows, columns = problem.out.matrix().shape
    grid = Grid.of_simdgroups(divide_up(columns, 2 if problem.gated else 4), divide_up(rows, together), simdgroups)
    return Kernel("gemm.multiply_vectors", (problem.x.dtype, together), grid, **problem.settings())


def gemm(*arguments: Any) -> Candidates:
    problem = Problem(*arguments[:-1])  # `constant_weight` is of no use: Metal overlaps no dependent launches
    weights = f"DenseWeights<{TYPE_NAMES[problem.x.dtype]}>"
    return candidates(problem.name(), problem, "gemm", weights, _vectors if in_quads(problem.weight) else None)
