"""OLMo 3, whose norms come after each block."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.nn.norm import Norm
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.families.common import attention_bias
from torch_ferrum.runner.models.families.llama import mistral
from torch_ferrum.runner.models.layers import Cache, Layer, add_normed, only


class JointNormAttention(nn.PagedAttention):
    """Its `q_norm` and `k_norm` span all heads."""

    q_norm: nn.RMSNorm
    k_norm: nn.RMSNorm

    def _project(self, x: Tensor, norm: Norm | None) -> Tensor:
        widths = [count * self.head_size for count in (self.heads, self.kv_heads, self.kv_heads)]
        q, k, v = self.qkv_proj(x, norm).split(widths, 1)
        return torch.cat([self.q_norm(q), self.k_norm(k), v], 1)

    def _head_options(self) -> dict[str, Any]:
        return {}


class PostNormLayer(Layer):
    Attention = JointNormAttention

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__(shape, index)
        del self.input_layernorm
        self.post_feedforward_layernorm = self.stream_norm(shape)
        self.self_attn.q_norm = self.Norm(shape.heads * shape.head_size, shape.eps)
        self.self_attn.k_norm = self.Norm(shape.kv_heads * shape.head_size, shape.eps)

    def forward(self, x: Tensor, batch: nn.PagedBatch, cache: Cache, rows: Tensor | None) -> Tensor:
        x = only(rows, add_normed(self.mixer(x, batch, cache), self.post_attention_layernorm, x))
        return add_normed(self.mlp(x), self.post_feedforward_layernorm, x)


def olmo3(config: Any) -> Architecture:
    return mistral(config, layer=PostNormLayer, **attention_bias(config))
