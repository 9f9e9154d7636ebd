"""Mixtures of experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.product import TILES, Product, expert_tiles
from torch_ferrum.mps.runtime.launcher import QUAD, Grid, Shader, divide_up, in_quads, is_wide, row_stride, team_size
from torch_ferrum.quant.layout import gated_width

_SIMDGROUPS = 4
_SLOTS_PER_THREAD = 16
_WORDS_PER_TILE = 3
"""The size of `TileRows` in gemm.h."""


def top_k_softmax(weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool) -> Launch:
    tokens, experts = logits.shape
    return Shader(
        "experts.choose_experts",
        (logits.dtype,),
        Grid.of_simdgroups(1, tokens, together=1),
        logits_stride=row_stride(logits),
        experts=experts,
        top_k=top_k,
        renormalize=renormalize,
    )


def _sorter(ids: Spec, experts: int, tile_m: int) -> Callable[[Tensor], Tensor]:
    """Makes the routes for tiles from the ids."""
    tiles = expert_tiles(ids.numel, experts, tile_m)
    routes = Spec.dense((_WORDS_PER_TILE * tiles + ids.numel,), torch.int32, ids.device)
    if routes.numel + tile_m >= 2**31:
        raise ValueError(f"on Metal, ids must have well under 2 ** 31 elements, got {list(ids.shape)}")
    grid = Grid.of_groups(team_size(divide_up(ids.numel, _SLOTS_PER_THREAD)), experts)
    settings = {"slots": ids.numel, "experts": experts, "tiles": tiles, "wide_ids": is_wide(ids)}
    kernel = Shader("experts.sort_slots", (tile_m,), grid, **settings)

    def sort(ids: Tensor) -> Tensor:
        kernel(result := routes.empty(), ids)
        return result

    return sort


def mixture_of_experts(
    out: Spec,
    x: Spec,
    ids: Spec,
    weights: Spec,
    gate_up: Spec,
    down: Spec,
    activation: str,
    residual: Spec | None,
    norm_weight: Spec | None,
    eps: float,
    gate_up_layout: str | None,
    down_layout: str | None,
) -> Launch:
    (tokens, width), experts, slots = x.shape, gate_up.shape[0], ids.numel
    hidden = Spec.dense((slots, gated_width(gate_up.shape[1], gate_up_layout)), x.dtype, x.device)
    parts = Spec.dense((slots, width), torch.float32, x.device)
    products = (
        Product(hidden, x, gate_up, None, activation, None, True, norm_weight, eps, gate_up_layout, ids),
        Product(parts, hidden, down, None, "none", None, False, None, eps, down_layout, ids),
    )
    # While few slots share an expert, each streams its own matrices, and nothing needs sorting.
    if (tokens == 1 or slots <= experts) and all(product.can_stream() for product in products):
        sort, (expand, contract) = None, (product.by_vectors(1, _SIMDGROUPS) for product in products)
    else:
        tile = next((tile for tile in TILES if slots <= tile.m * experts), TILES[-1])
        sort, (expand, contract) = _sorter(ids, experts, tile.m), (product.by_tiles(tile) for product in products)
    combine = Shader(
        "experts.combine_slots",
        (x.dtype, weights.dtype),
        Grid.of_threads(divide_up(width, QUAD), tokens),
        width=width,
        residual_stride=row_stride(residual),
        experts=experts,
        top_k=ids.shape[1],
        has_residual=residual is not None,
        wide_ids=is_wide(ids),
        aligned=in_quads(out, residual),
    )

    def run(out: Tensor, x: Tensor, ids: Tensor, *others: Tensor | None) -> None:
        weights, gate_up, down, residual, norm_weight = others
        routes = sort(ids) if sort else ids
        expand(gated := hidden.empty(), x, gate_up, None, None, norm_weight, routes)
        contract(results := parts.empty(), gated, down, None, None, None, routes)
        combine(out, results, ids, weights, residual)

    return run
