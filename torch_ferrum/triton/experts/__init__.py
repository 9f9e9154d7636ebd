"""Mixtures of experts: two products for each pair of a token and an expert, and then their weighted sum."""

import functools
from collections.abc import Callable

from torch import Tensor

from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.quant.layout import gated_width
from torch_ferrum.triton.experts.by_pair import ByPair
from torch_ferrum.triton.experts.choices import Config, configs
from torch_ferrum.triton.experts.combine import combine
from torch_ferrum.triton.experts.grouped import Grouped
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.experts.routing import top_k_softmax
from torch_ferrum.triton.norm import rms_norm
from torch_ferrum.triton.runtime.launcher import config_name

__all__ = ["mixture_of_experts", "top_k_softmax"]

Products = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], None]
"""Takes the second product's output, the first's, x, ids, gate_up, down and norm_weight."""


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
) -> Candidates:
    (tokens, width), experts, inner = x.shape, down.shape[0], gated_width(gate_up.shape[1], gate_up_layout)
    hidden, parts = (Spec.dense((ids.numel, columns), x.dtype, x.device) for columns in (inner, width))
    first = ExpertGemm(hidden, x.matrix(), gate_up, gate_up_layout, ids, norm_weight, eps, activation)
    second = ExpertGemm(parts, hidden, down, down_layout, ids)
    total = combine(out, parts, ids, weights, residual, experts)
    new_hidden, new_parts = hidden.allocator(), parts.allocator()

    def plan(config: Config) -> Launch:
        products = _by_pair(config, first, second) if isinstance(config, ByPair) else _grouped(config, first, second)

        def run(out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *rest: Tensor) -> None:
            gate_up, down, residual, norm_weight = rest
            products(parts := new_parts(), new_hidden(), x, ids, gate_up, down, norm_weight)
            total(out, parts, ids, weights, residual)

        return run

    offered = configs(first, second)
    options = {config_name(config): functools.partial(plan, config) for config in offered}
    sizes = f"{bucket(tokens)}x{width}x{inner} {ids.shape[1]} of {experts}"
    name = " ".join(filter(None, [str(x.dtype).removeprefix("torch."), sizes, gate_up_layout, down_layout]))
    return Candidates(name, options, default=config_name(offered[0]), fallback=config_name(offered[-1]))


def _by_pair(config: ByPair, first: ExpertGemm, second: ExpertGemm) -> Products:
    widen, narrow = config.plan(first, second)

    def run(parts: Tensor, hidden: Tensor, x: Tensor, ids: Tensor, *weights: Tensor | None) -> None:
        gate_up, down, norm_weight = weights
        widen(hidden, x, gate_up, ids, norm_weight)
        narrow(parts, hidden, down, ids, None)

    return run


def _grouped(config: Grouped, first: ExpertGemm, second: ExpertGemm) -> Products:
    normed = Spec.dense(first.x.shape, first.x.dtype, first.x.device)
    norm = first.norm_weight and rms_norm(normed, first.x, first.norm_weight, first.eps)
    widen, narrow = config.plan(first._replace(x=normed) if norm else first, second)
    sort, new_table = config.sort(first), config.table(first).allocator()

    def run(parts: Tensor, hidden: Tensor, x: Tensor, ids: Tensor, *weights: Tensor | None) -> None:
        gate_up, down, norm_weight = weights
        rows = normed.empty() if norm else x
        if norm:
            norm(rows, x, norm_weight)
        sort(table := new_table(), ids)
        widen(hidden, rows, gate_up, table)
        narrow(parts, hidden, down, table)

    return run
