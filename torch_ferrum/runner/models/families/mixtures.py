"""Mistral and Qwen3 with experts in place of their MLPs."""

from collections.abc import Iterable
from typing import Any

from torch_ferrum.runner.models.architecture import Architecture, Mixture
from torch_ferrum.runner.models.families.common import sizes
from torch_ferrum.runner.models.families.llama import mistral, qwen3


def mixture(config: Any, layers: Iterable[int], count: str, width: str, **options: Any) -> Mixture:
    """`count` and `width` name the config's fields for the experts' number and inner width."""
    experts, top_k, inner_width = sizes(config, count, "num_experts_per_tok", width)
    if top_k > experts:
        raise ValueError(f"the config's num_experts_per_tok must be at most its {experts} experts, got {top_k}")
    return Mixture(frozenset(layers), experts, top_k, inner_width, **options)


def mixtral(config: Any) -> Architecture:
    layers = range(config.num_hidden_layers)
    experts = mixture(config, layers, "num_local_experts", "intermediate_size")
    return mistral(config, windows_by_layer=False, mixture=experts)


def qwen3_moe(config: Any) -> Architecture:
    (step,) = sizes(config, "decoder_sparse_step")
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    experts = mixture(config, layers, "num_experts", "moe_intermediate_size", renormalize=config.norm_topk_prob)
    return qwen3(config, windows_by_layer=False, mixture=experts)
