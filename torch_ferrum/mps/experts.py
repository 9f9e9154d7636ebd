"""Mixtures of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mixture import ExpertProduct, MixtureCall, Planners, in_turn
from torch_ferrum.mps.activation import gated_activation
from torch_ferrum.mps.norm import rms_norm
from torch_ferrum.mps.product import TILES, Product, expert_tiles
from torch_ferrum.mps.runtime.launcher import (
    QUAD,
    Grid,
    Shader,
    divide_up,
    in_quads,
    is_float32,
    is_wide,
    row_stride,
    team_size,
)

_SIMDGROUPS = 4
_SLOTS_PER_THREAD = 16
_WORDS_PER_TILE = 3
"""The size of `TileRows` in gemm.h."""


def _route(rule: str, logits: Spec, vector: Spec | None, top_k: int, renormalize: bool, **settings: Any) -> Launch:
    return Shader(
        f"routing.choose_by_{rule}",
        (logits.dtype,),
        Grid.of_simdgroups(1, logits.shape[0], together=1),
        logits_stride=row_stride(logits),
        experts=logits.shape[1],
        top_k=top_k,
        renormalize=renormalize,
        has_vector=vector is not None,
        float_vector=is_float32(vector),
        **settings,
    )


def top_k_softmax(
    weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool, expert_scales: Spec | None
) -> Launch:
    return _route("softmax", logits, expert_scales, top_k, renormalize, groups=1, top_groups=1, scale=1)


def top_k_sigmoid(weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool, *options: Any) -> Launch:
    bias, groups, top_groups, scale = options
    return _route("sigmoid", logits, bias, top_k, renormalize, groups=groups, top_groups=top_groups, scale=scale)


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


def _reorder(out: Spec, x: Spec, ids: Spec, order: Spec) -> Launch:
    (slots, width), sizes = out.shape, {"experts": order.shape[0], "top_k": ids.shape[1], "wide_ids": is_wide(ids)}
    grid = Grid.of_threads(width, slots)
    return Shader("experts.reorder_columns", (x.dtype,), grid, x_stride=row_stride(x), width=width, **sizes)


def _product(own: ExpertProduct) -> Product:
    steps = (own.bias, own.gate or "none", None, own.gate is not None, own.norm_weight, own.eps)
    return Product(own.out, own.x, own.stack, *steps, own.layout, own.ids)


def _without_residual(launch: Launch) -> Launch:
    return lambda out, x, stack, bias, norm_weight, routes: launch(out, x, stack, bias, None, norm_weight, routes)


def mixture_of_experts(out: Spec, *arguments: Any) -> Launch:
    call = MixtureCall(*arguments)
    (tokens, width), ids, experts = out.shape, call.ids, call.down.shape[0]
    products = call.products(call.rows_for_pairs(width, torch.float32), fuses_norm=call.shares_rows)
    planned = list(map(_product, products))
    # While few slots share an expert, each streams its own matrices, and nothing needs sorting.
    is_sparse = (tokens == 1 or ids.numel <= experts) and not is_batch_invariant()
    if is_sparse and all(each.can_stream() for each in planned):
        sort, launches = None, [each.by_vectors(1, _SIMDGROUPS) for each in planned]
    else:
        tile = next((tile for tile in TILES if ids.numel <= tile.m * experts), TILES[-1])
        sort, launches = _sorter(ids, experts, tile.m), [each.by_tiles(tile) for each in planned]
    combine = Shader(
        "experts.combine_slots",
        (out.dtype, call.weights.dtype),
        Grid.of_threads(divide_up(width, QUAD), tokens),
        width=width,
        residual_stride=row_stride(call.residual),
        experts=experts,
        top_k=ids.shape[1],
        has_residual=call.residual is not None,
        wide_ids=is_wide(ids),
        aligned=in_quads(out, call.residual),
    )
    planners = Planners(rms_norm, _reorder, gated_activation)
    return in_turn(call, planners, products, list(map(_without_residual, launches)), sort, combine)
