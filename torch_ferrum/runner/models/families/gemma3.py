"""Gemma 3's text models."""

from typing import Any

from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.families.llama import qwen3
from torch_ferrum.runner.models.layers import Cache, Layer, OffsetNorm, add_normed, only


class SandwichLayer(Layer):
    """Has a norm after each block too.

    Gemma multiplies its embeddings by `sqrt(width)`, and its residual stream outgrows float16. Only norms read that
    stream, so ours is smaller by this very factor throughout: the embeddings stay as they are, and the norms that write
    to it are scaled down.
    """

    Norm = OffsetNorm

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__(shape, index)
        self.pre_feedforward_layernorm = self.stream_norm(shape)
        self.post_attention_layernorm = OffsetNorm(shape.width, shape.eps, gain=shape.width**-0.5)
        self.post_feedforward_layernorm = OffsetNorm(shape.width, shape.eps, gain=shape.width**-0.5)

    @classmethod
    def stream_norm(cls, shape: Architecture) -> nn.RMSNorm:
        return OffsetNorm(shape.width, shape.eps / shape.width)

    def forward(self, x: Tensor, batch: nn.PagedBatch, cache: Cache, rows: Tensor | None) -> Tensor:
        x = only(rows, add_normed(self.mixer(x, batch, cache, self.input_layernorm), self.post_attention_layernorm, x))
        return add_normed(self.mlp(x, self.pre_feedforward_layernorm), self.post_feedforward_layernorm, x)


def gemma3(config: Any) -> Architecture:
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, name):
            raise ValueError(f"unsupported option for {config.model_type}: {name}")
    if config.query_pre_attn_scalar <= 0:
        raise ValueError(f"the config's query_pre_attn_scalar must be positive, got {config.query_pre_attn_scalar}")
    scale = config.query_pre_attn_scalar**-0.5
    return qwen3(config, layer=SandwichLayer, activation=config.hidden_activation, attention_scale=scale)
