"""A decoder layer, put together from blocks. Its modules are named as in transformers' checkpoints."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.nn.norm import apply_unless_fusable
from torch_ferrum.runner.models.architecture import Architecture, Recurrence
from torch_ferrum.torch_internals import is_intercepted

_SKIP_TOKENS, _SKIP_TOKENS_PER_ROW = 128, 4
"""With fewer tokens in a step, picking the last ones and planning their attention costs more than it saves."""


class NoCache(NamedTuple):
    """What a layer has that reads another's cache."""


Cache = nn.KVCache | nn.LatentCache | nn.RecurrentState | NoCache


class CacheSpec(NamedTuple):
    """What a layer keeps of a sequence."""

    is_paged: bool
    """Something for each token, in pages. Otherwise one recurrent state, in a slot."""
    window: int | None = None
    """How many of the latest tokens it needs, or None for all."""


class OffsetNorm(nn.RMSNorm):
    """A norm whose checkpoint stores the weight less `offset`. It holds the whole weight, times `gain`, in float32."""

    float32_fields = ("weight",)

    def __init__(self, width: int, eps: float, gain: float = 1, offset: float = 1) -> None:
        super().__init__(width, eps)
        self.gain, self.offset = gain, offset

    def from_stored(self, weight: Tensor) -> Tensor:
        return (weight.float() + self.offset) * self.gain

    def to_stored(self) -> Tensor:
        return self.weight.float() / self.gain - self.offset


class Layer(torch.nn.Module):
    """A block that mixes tokens and an MLP, each with a norm before it. It is given `shape.of_layer(index)`.

    A module in it may list `float32_fields`, which keep that dtype, and define `stored_parts(child)`: the checkpoint's
    modules that a child stacks, and the rows of each.
    """

    Norm: type[nn.RMSNorm] = nn.RMSNorm
    Attention: type[nn.PagedAttention] = nn.PagedAttention

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.rope = shape.layer_ropes[index]
        self.input_layernorm = self.stream_norm(shape)
        if shape.recurrence and index in shape.recurrence.layers:
            self.cache_spec = CacheSpec(is_paged=False)
            self.linear_attn = _delta_net(shape, shape.recurrence)
        else:
            self.cache_spec = CacheSpec(is_paged=True, window=shape.windows[index])
            self.self_attn = self._attention(shape)
        self.post_attention_layernorm = self.stream_norm(shape)
        self.mlp = self._mlp(shape, index)

    @classmethod
    def stream_norm(cls, shape: Architecture) -> nn.RMSNorm:
        """A norm that reads the residual stream."""
        return cls.Norm(shape.width, shape.eps)

    @property
    def mixer(self) -> nn.PagedAttention | nn.GatedDeltaNet:
        return self.self_attn if self.cache_spec.is_paged else self.linear_attn

    def empty_cache(self, count: int, page_size: int, dtype: torch.dtype) -> Cache:
        """`count` pages, or slots."""
        if self.cache_spec.is_paged:
            return self.self_attn.empty_cache(count, page_size, dtype)
        return self.linear_attn.empty_state(count)

    def forward(self, x: Tensor, batch: nn.PagedBatch, cache: Cache, rows: Tensor | None) -> Tensor:
        if rows is not None and self._attends_only(rows, x, batch):
            x = self.self_attn(x, batch, cache, self.input_layernorm, residual=x, last=rows)
        else:
            x = only(rows, self.mixer(x, batch, cache, self.input_layernorm, residual=x))
        return self.mlp(x, self.post_attention_layernorm, residual=x)

    def _attends_only(self, rows: Tensor, x: Tensor, batch: nn.PagedBatch) -> bool:
        """Whether the other tokens just leave their keys and values. Shared prefixes put `rows` out of order."""
        is_plain = type(self.mixer) is nn.PagedAttention and not any(map(is_intercepted, self.mixer.modules()))
        pays = len(x) >= _SKIP_TOKENS + _SKIP_TOKENS_PER_ROW * len(rows)
        return pays and is_plain and batch.shared_prefixes is None

    def _attention(self, shape: Architecture) -> nn.PagedAttention:
        attention = self.Attention(
            shape.width,
            shape.heads,
            shape.kv_heads,
            shape.head_size,
            qkv_bias=shape.qkv_bias,
            output_bias=shape.output_bias,
            scale=shape.attention_scale,
            window=self.cache_spec.window,
            gated=shape.gated_attention,
            **shape.attention_options,
        )
        for part in attention.parts[:2] if shape.qk_norm else ():
            setattr(attention, f"{part}_norm", self.Norm(shape.head_size, shape.eps))
        return attention

    def _mlp(self, shape: Architecture, index: int) -> torch.nn.Module:
        if not (own := shape.mixture) or index not in own.layers:
            return nn.GatedMLP(shape.width, shape.inner_width, shape.activation, bias=shape.mlp_bias)
        sizes = (shape.width, own.inner_width, own.experts, own.top_k)
        options: dict[str, Any] = {"renormalize": own.renormalize, "shared_width": own.shared_width}
        if own.sigmoid:
            return nn.SigmoidMixtureOfExperts(*sizes, shape.activation, **options | own.sigmoid._asdict())
        return nn.MixtureOfExperts(*sizes, shape.activation, **options)


def _delta_net(shape: Architecture, own: Recurrence) -> nn.GatedDeltaNet:
    sizes = (shape.width, own.key_heads, own.heads, own.key_size, own.value_size)
    return nn.GatedDeltaNet(*sizes, taps=own.taps, activation=shape.activation, eps=shape.eps)


def add_normed(x: Tensor, norm: nn.RMSNorm, residual: Tensor, scale: Tensor | None = None) -> Tensor:
    x, fused = apply_unless_fusable(x, norm)
    if fused is None:
        return x + residual if scale is None else (x + residual) * scale
    return ops.rms_norm_add(x, residual, fused.weight, fused.eps, scale)


def only(rows: Tensor | None, x: Tensor) -> Tensor:
    return x if rows is None else ops.embedding_lookup(x, rows)
