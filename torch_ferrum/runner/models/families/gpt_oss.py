"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

import dataclasses
import math
from typing import Any

import torch

from torch_ferrum import nn
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.families.common import attention_bias, decoder, windows
from torch_ferrum.runner.models.families.mixtures import mixture
from torch_ferrum.runner.models.layers import Layer


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOss(Architecture):
    alpha: float
    limit: float

    def weight_name(self, stored: str) -> str:
        return stored.replace(".mlp.router.", ".mlp.gate.")

    def stored_name(self, own: str) -> str:
        return own.replace(".mlp.gate.", ".mlp.router.")


class GptOssLayer(Layer):
    def _mlp(self, shape: Any, index: int) -> torch.nn.Module:
        sizes = (shape.width, shape.mixture.inner_width, shape.mixture.experts, shape.mixture.top_k)
        return nn.MixtureOfExperts(*sizes, "clamped_swiglu", bias=True, alpha=shape.alpha, limit=shape.limit)


def gpt_oss(config: Any) -> Architecture:
    """As in transformers, `hidden_act` has no say."""
    # Older releases of transformers have neither field.
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    for name, value in (("alpha", alpha), ("limit", limit)):
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"the config's swiglu_{name} must be positive and finite, got {value}")
    layers = range(config.num_hidden_layers)
    return decoder(
        config,
        kind=GptOss,
        layer=GptOssLayer,
        activation="silu",
        windows=windows(config, by_layer=True),
        mixture=mixture(config, layers, "num_local_experts", "intermediate_size", stored_interleaved=True),
        attention_options={"sinks": True},
        alpha=alpha,
        limit=limit,
        **attention_bias(config),
    )
