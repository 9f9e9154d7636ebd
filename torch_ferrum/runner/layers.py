"""The kinds of decoder layer. Their modules are named as in transformers' checkpoints."""

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.runner.architecture import Architecture


class OffsetNorm(nn.RMSNorm):
    """A norm whose checkpoint stores the weight less one. It holds the whole weight, times `gain`."""

    def __init__(self, width: int, eps: float, gain: float = 1) -> None:
        super().__init__(width, eps)
        self.gain = gain

    def from_stored(self, weight: Tensor) -> Tensor:
        return (weight.float() + 1) * self.gain

    def to_stored(self) -> Tensor:
        return self.weight.float() / self.gain - 1


class Layer(torch.nn.Module):
    """Attention and an MLP, each with a norm before it."""

    def __init__(self, shape: Architecture, window: int | None) -> None:
        super().__init__()
        self.input_layernorm = self.stream_norm(shape)
        self.self_attn = nn.PagedAttention(
            shape.width,
            shape.heads,
            shape.kv_heads,
            shape.head_size,
            qkv_bias=shape.qkv_bias,
            output_bias=shape.output_bias,
            qk_norm_eps=shape.eps if shape.qk_norm else None,
            scale=shape.attention_scale,
            window=window,
        )
        self.post_attention_layernorm = self.stream_norm(shape)
        self.mlp = nn.GatedMLP(shape.width, shape.inner_width, shape.activation, bias=shape.mlp_bias)

    @staticmethod
    def stream_norm(shape: Architecture) -> nn.RMSNorm:
        """A norm that reads the residual stream."""
        return nn.RMSNorm(shape.width, shape.eps)

    def forward(self, x: Tensor, batch: nn.PagedBatch, cache: nn.KVCache, rows: Tensor | None) -> Tensor:
        x = _only(rows, self.self_attn(x, batch, cache, self.input_layernorm, residual=x))
        return self.mlp(x, self.post_attention_layernorm, residual=x)


class SandwichLayer(Layer):
    """Gemma's layer, with a norm after each block too.

    Gemma multiplies its embeddings by `sqrt(width)`, and its residual stream outgrows float16. Only norms read that
    stream, so ours is smaller by this very factor throughout: the embeddings stay as they are, and the norms that write
    to it are scaled down.
    """

    def __init__(self, shape: Architecture, window: int | None) -> None:
        super().__init__(shape, window)
        self.self_attn.q_norm, self.self_attn.k_norm = (OffsetNorm(shape.head_size, shape.eps) for _ in "qk")
        self.pre_feedforward_layernorm = self.stream_norm(shape)
        self.post_attention_layernorm = OffsetNorm(shape.width, shape.eps, gain=shape.width**-0.5)
        self.post_feedforward_layernorm = OffsetNorm(shape.width, shape.eps, gain=shape.width**-0.5)

    @staticmethod
    def stream_norm(shape: Architecture) -> nn.RMSNorm:
        return OffsetNorm(shape.width, shape.eps / shape.width)

    def forward(self, x: Tensor, batch: nn.PagedBatch, cache: nn.KVCache, rows: Tensor | None) -> Tensor:
        ops.add_inplace(x, self.post_attention_layernorm(self.self_attn(x, batch, cache, self.input_layernorm)))
        x = _only(rows, x)
        ops.add_inplace(x, self.post_feedforward_layernorm(self.mlp(x, self.pre_feedforward_layernorm)))
        return x


def _only(rows: Tensor | None, x: Tensor) -> Tensor:
    return x if rows is None else ops.embedding_lookup(x, rows)
