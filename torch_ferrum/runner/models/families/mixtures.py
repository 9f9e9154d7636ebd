"""Mistral and Qwen3 with experts in place of their MLPs."""

from collections.abc import Iterable
from typing import Any

from torch_ferrum.runner.models.architecture import Architecture, Mixture
from torch_ferrum.runner.models.families.common import sizes
from torch_ferrum.runner.models.families.llama import mistral, qwen3


def mixture(
    config: Any, layers: Iterable[int], count: str, width: str, top_k: str = "num_experts_per_tok", **options: Any
) -> Mixture:
    """`count`, `width` and `top_k` name the config's fields for the experts' number, inner width and use."""
    experts, used, inner_width = sizes(config, count, top_k, width)
    if used > experts:
        raise ValueError(f"the config's {top_k} must be at most its {experts} experts, got {used}")
    return Mixture(frozenset(layers), experts, used, inner_width, **options)


def mixtral(config: Any) -> Architecture:
    layers = range(config.num_hidden_layers)
    experts = mixture(config, layers, "num_local_experts", "intermediate_size")
    return mistral(config, windows_by_layer=False, mixture=experts)


def qwen3_moe(config: Any) -> Architecture:
    (step,) = sizes(config, "decoder_sparse_step")
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    experts = mixture(config, layers, "num_experts", "moe_intermediate_size", renormalize=config.norm_topk_prob)
    return qwen3(config, windows_by_layer=False, mixture=experts)
