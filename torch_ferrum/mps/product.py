"""Launches of the kernels that multiply by a float or packed weight, or by a stack of experts."""

from typing import Any, NamedTuple

from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mixture import ClampedSwiGLU
from torch_ferrum.mps.activation import activation_settings
from torch_ferrum.mps.norm import rms_norm
from torch_ferrum.mps.runtime.launcher import (
    LANES,
    TYPE_NAMES,
    Grid,
    Shader,
    divide_up,
    in_quads,
    is_float32,
    is_wide,
    row_stride,
)
from torch_ferrum.quant.codebooks import table_words
from torch_ferrum.quant.layout import TILE, Layout

TILE_THREADS = 128


class OutputTile(NamedTuple):
    """The rows and columns of the output that one threadgroup computes."""

    m: int
    n: int


TILES = (OutputTile(16, 32), OutputTile(32, 64), OutputTile(64, 64))
_STREAMS = 4
"""The weight's rows that one simdgroup multiplies, as in gemm.metal."""


def packed_type(name: str) -> str:
    """The type in quantized.metal that decodes a layout."""
    layout = Layout.parse(name)
    scale = TYPE_NAMES[layout.scale_dtype]
    kind, table = "codebook" if layout.codebook else layout.kind, ", ".join(map(str, table_words(layout.levels, "i")))
    sizes = f"{layout.bits}, {layout.group}, {scale}, {layout.subgroup}"
    return f"Packed<Kind::is_{kind}, {sizes}, Factors::is_{layout.factors}, Codebook<{table}>>"


def expert_tiles(slots: int, experts: int, tile_m: int) -> int:
    """Enough tiles for the rows of every expert, as `sort_slots` numbers them."""
    return slots // tile_m + experts


class Product(NamedTuple):
    """Its launches take the first six tensors here, and the routes if there are `ids`; see gemm.h."""

    out: Spec
    x: Spec
    weight: Spec
    bias: Spec | None
    activation: str | ClampedSwiGLU
    residual: Spec | None
    gated: bool
    norm_weight: Spec | None
    eps: float
    layout: str | None = None
    ids: Spec | None = None

    def can_stream(self) -> bool:
        """Whether `by_vectors` applies."""
        return self.x.numel > 0 and in_quads(self.x, self.norm_weight, None if self.layout else self.weight)

    def by_vectors(self, together: int, simdgroups: int) -> Launch:
        """A threadgroup multiplies `together` rows at once, which must be 1 with experts."""
        rows, columns = self.out.matrix().shape
        if self.layout:
            grid = Grid.of_groups(simdgroups * LANES, divide_up(columns, TILE), divide_up(rows, together))
            kernel = self._kernel("quantized.multiply_records", grid, packed_type(self.layout), together)
        else:
            grid = Grid.of_simdgroups(
                divide_up(columns, _STREAMS // (1 + self.gated)), divide_up(rows, together), simdgroups
            )
            kernel = self._kernel("gemm.multiply_vectors", grid, together)
        return kernel if self.ids else lambda *tensors: kernel(*tensors, None)

    def by_tiles(self, tile: OutputTile) -> Launch:
        # Every tile in a row of tiles would repeat the norm, so it gets its own kernel.
        normed = Spec.dense(self.x.shape, self.x.dtype, self.x.device)
        norm = rms_norm(normed, self.x, self.norm_weight, self.eps) if self.norm_weight and normed.numel else None
        product = self._replace(x=normed if norm else self.x, norm_weight=None)._tile_kernel(tile)

        def run(
            out: Tensor,
            x: Tensor,
            weight: Tensor,
            bias: Tensor | None,
            residual: Tensor | None,
            norm_weight: Tensor | None,
            routes: Tensor | None = None,
        ) -> None:
            if norm:
                x, raw = normed.empty(), x
                norm(x, raw, norm_weight)
            product(out, x, weight, bias, residual, routes)

        return run

    def _tile_kernel(self, tile: OutputTile) -> Shader:
        rows, columns = self.out.matrix().shape
        tiles = expert_tiles(rows, self.weight.shape[0], tile.m) if self.ids else divide_up(rows, tile.m)
        grid = Grid.of_groups(TILE_THREADS, divide_up(columns * (1 + self.gated), tile.n), tiles)
        if self.layout:
            return self._kernel("quantized.multiply_tiles", grid, packed_type(self.layout), *tile)
        return self._kernel("gemm.multiply_tiles", grid, f"DenseWeights<{TYPE_NAMES[self.x.dtype]}>", *tile)

    def _kernel(self, path: str, grid: Grid, *template: Any) -> Shader:
        rows, columns = self.out.matrix().shape
        expert_stride, *weight_strides = self.weight.strides if self.ids else (0, *self.weight.strides)
        return Shader(
            path,
            (self.out.dtype, self.x.dtype, *template),
            grid,
            out_stride=row_stride(self.out),
            x_stride=row_stride(self.x),
            residual_stride=row_stride(self.residual),
            weight_strides=weight_strides[:2],
            expert_stride=expert_stride,
            rows=rows,
            K=self.x.shape[-1],
            columns=columns,
            experts=self.weight.shape[0] if self.ids else 0,
            slots_per_row=rows // self.x.shape[0] if self.ids else 1,
            **activation_settings(self.activation),
            eps=self.eps,
            gated=self.gated,
            has_bias=self.bias is not None,
            has_residual=self.residual is not None,
            has_norm=self.norm_weight is not None,
            float_norm=is_float32(self.norm_weight),
            x_aligned=in_quads(self.x),
            weight_aligned=in_quads(self.weight),
            wide_ids=is_wide(self.ids),
        )
