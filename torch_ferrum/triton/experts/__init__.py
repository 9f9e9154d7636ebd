"""Mixtures of experts: two products for each pair of a token and an expert, and then their weighted sum."""

import functools
from typing import Any

from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.mixture import MixtureCall, Planners, in_turn
from torch_ferrum.triton.activation import gated_activation
from torch_ferrum.triton.experts.by_pair import ByPair
from torch_ferrum.triton.experts.choices import Config, configs, rounding_config
from torch_ferrum.triton.experts.combine import combine
from torch_ferrum.triton.experts.grouped import Grouped
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.experts.reorder import reorder
from torch_ferrum.triton.experts.routing import top_k_sigmoid, top_k_softmax
from torch_ferrum.triton.norm import rms_norm
from torch_ferrum.triton.runtime.fallback import first_that_loads
from torch_ferrum.triton.runtime.launcher import config_name

__all__ = ["mixture_of_experts", "top_k_sigmoid", "top_k_softmax"]

_PLANNERS = Planners(rms_norm, reorder, gated_activation)


def mixture_of_experts(out: Spec, *arguments: Any) -> Candidates:
    call = MixtureCall(*arguments)
    (tokens, width), experts = out.shape, call.down.shape[0]
    parts = call.rows_for_pairs(width)
    total = combine(out, parts, call.ids, call.weights, call.residual, experts)

    def products(fuses_norm: bool) -> list[ExpertGemm]:
        return [ExpertGemm(*each) for each in call.products(parts, fuses_norm and call.shares_rows)]

    def plan(config: Config) -> Launch:
        own = products(fuses_norm=not isinstance(config, Grouped))
        sort = None if isinstance(config, ByPair) else config.sort(own[0])
        return in_turn(call, _PLANNERS, own, config.plan(own), sort, total)

    offered = configs(products(fuses_norm=True))
    options = {config_name(config): functools.partial(plan, config) for config in offered}
    sizes = f"{bucket(tokens)}x{width}x{call.inner_width} {call.ids.shape[1]} of {experts}"
    layouts = (call.gate_up_layout, call.down_layout, call.up and f"up {call.up_layout}")
    name = " ".join(filter(None, [str(out.dtype).removeprefix("torch."), sizes, *layouts]))
    if rounding := rounding_config(products(fuses_norm=True), call.activations):
        # Tuning wants the same result from all, so the others only take over if this does not load.
        own, in_order = config_name(rounding), [("", functools.partial(plan, rounding)), *options.items()]
        build = functools.partial(first_that_loads, in_order, report=lambda name, error: None)
        return Candidates(f"{name} by {call.activations}", {own: build}, default=own, fallback=own)
    return Candidates(name, options, default=config_name(offered[0]), fallback=config_name(offered[-1]))
