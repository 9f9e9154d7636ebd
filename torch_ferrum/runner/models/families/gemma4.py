"""Gemma 4's text models: dense, with experts beside each MLP, or small with an embedding for each layer."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.runner.models.architecture import Architecture, Mixture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.families.common import attention_bias, decoder, logit_softcap, sizes, windows
from torch_ferrum.runner.models.families.mixtures import mixture
from torch_ferrum.runner.models.layers import Cache, Layer, NoCache, OffsetNorm, add_normed, only
from torch_ferrum.runner.models.rope import Rope

_BY_LAYER = {"head_dim", "num_key_value_heads"}
_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(Architecture):
    """The experts of its `mixture` are in every layer, beside the MLP."""

    caching_layers: int
    """The later ones read the cache of the last of these that has their type."""
    layer_input_width: int
    """Of the embedding that each layer has for a token, or 0."""

    def weight_name(self, stored: str) -> str | None:
        if (found := _KEYS_AND_VALUES.match(stored)) and int(found[1]) >= self.caching_layers:
            return None  # published checkpoints hold these, unused
        return re.sub(r"\.router\.scale$", ".router.norm.weight", stored)

    def stored_name(self, own: str) -> str:
        return own.replace(".router.norm.weight", ".router.scale")


class Router(torch.nn.Module):
    def __init__(self, shape: Architecture, own: Mixture) -> None:
        super().__init__()
        self.top_k = own.top_k
        self.norm = OffsetNorm(shape.width, shape.eps, gain=shape.width**-0.5, offset=0)
        self.proj = nn.Linear(shape.width, own.experts, bias=False)
        self.per_expert_scale = torch.nn.Parameter(torch.empty(own.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.top_k_softmax(self.proj(x, self.norm), self.top_k, True, self.per_expert_scale)


class Gemma4Layer(Layer):
    def __init__(self, shape: Gemma4, index: int) -> None:
        super().__init__(shape, index)
        self.index, self.has_experts, self.activation = index, shape.mixture is not None, shape.activation
        self.pre_feedforward_layernorm = self.stream_norm(shape)
        self.post_feedforward_layernorm = self.stream_norm(shape)
        self.layer_scalar = torch.nn.Parameter(torch.empty(1))
        if own := shape.mixture:
            self.router = Router(shape, own)
            self.experts = nn.Experts(own.experts, shape.width, own.inner_width, shape.activation)
            self.pre_feedforward_layernorm_2 = self.stream_norm(shape)
            self.post_feedforward_layernorm_1 = self.stream_norm(shape)
            self.post_feedforward_layernorm_2 = self.stream_norm(shape)
        if shape.layer_input_width:
            self.per_layer_input_gate = nn.Linear(shape.width, shape.layer_input_width, bias=False)
            self.per_layer_projection = nn.Linear(shape.layer_input_width, shape.width, bias=False)
            self.post_per_layer_input_norm = self.stream_norm(shape)

    @property
    def shares_cache(self) -> bool:
        return self.self_attn.parts == "q"

    def empty_cache(self, count: int, page_size: int, dtype: torch.dtype) -> Cache:
        return NoCache() if self.shares_cache else super().empty_cache(count, page_size, dtype)

    def forward(
        self, x: Tensor, batch: nn.PagedBatch, cache: Cache, rows: Tensor | None, own_input: Tensor | None = None
    ) -> Tensor:
        x = only(rows, add_normed(self.mixer(x, batch, cache, self.input_layernorm), self.post_attention_layernorm, x))
        if own_input is None:
            return add_normed(self._feed_forward(x), self.post_feedforward_layernorm, x, self.layer_scalar)
        x = add_normed(self._feed_forward(x), self.post_feedforward_layernorm, x)
        gated = ops.gated_activation(self.per_layer_input_gate(x), self.activation, only(rows, own_input))
        return add_normed(self.per_layer_projection(gated), self.post_per_layer_input_norm, x, self.layer_scalar)

    def _feed_forward(self, x: Tensor) -> Tensor:
        dense = self.mlp(x, self.pre_feedforward_layernorm)
        if not self.has_experts:
            return dense
        dense, (weights, ids) = self.post_feedforward_layernorm_1(dense), self.router(x)
        sparse = self.experts(x, ids, weights, self.pre_feedforward_layernorm_2)
        return add_normed(sparse, self.post_feedforward_layernorm_2, dense)


class Gemma4Decoder(Decoder):
    shape: Gemma4

    def _add_modules(self, shape: Any) -> None:
        super()._add_modules(shape)
        if width := shape.layer_input_width:
            self.embed_tokens_per_layer = nn.Embedding(shape.vocabulary, len(self.layers) * width)
            self.per_layer_model_projection = nn.Linear(shape.width, len(self.layers) * width, bias=False)
            self.per_layer_projection_norm = nn.RMSNorm(width, shape.eps)

    def forward(
        self, ids: Tensor, batches: Sequence[nn.PagedBatch], caches: Sequence[Cache], rows: Tensor | None = None
    ) -> Tensor:
        """`rows` must be the sequences' last tokens. Only these pass through the layers that cache nothing."""
        x, width = self.embed_tokens(ids), self.shape.layer_input_width
        inputs = self._layer_inputs(ids, x) if width else None
        ops.scale_inplace(x, self.shape.width**0.5)
        latest: dict[int, Cache] = {}
        layers, only_last_tokens = cast(list[Gemma4Layer], self.blocks), False
        for at, (layer, batch, cache) in enumerate(zip(layers, batches, caches, strict=True), 1):
            if not layer.shares_cache:
                latest[layer.rope] = cache
            elif rows is not None and not batch.shared_prefixes:  # with those, `rows` are in another order
                x, inputs = only(rows, x), None if inputs is None else only(rows, inputs)
                rows, only_last_tokens = None, True
            batch = batch._replace(queries=None) if only_last_tokens else batch
            own_input = None if inputs is None else inputs.narrow(1, layer.index * width, width)
            x = layer(x, batch, latest[layer.rope], rows if at == len(caches) else None, own_input)
        return x

    def _layer_inputs(self, ids: Tensor, embeddings: Tensor) -> Tensor:
        """`[tokens, layers * width]`."""
        width = self.shape.layer_input_width
        projected = self.per_layer_model_projection(embeddings)
        inputs = self.per_layer_projection_norm(projected.view(-1, width)).view(projected.shape)
        ops.add_inplace(inputs, self.embed_tokens_per_layer(ids), width**0.5)
        ops.scale_inplace(inputs, 0.5**0.5)
        return inputs


def gemma4(config: Any) -> Architecture:
    width, experts = config.hidden_size_per_layer_input or 0, None
    if width < 0:
        raise ValueError(f"the config's hidden_size_per_layer_input must not be negative, got {width}")
    if width and config.vocab_size_per_layer_input != config.vocab_size:
        raise ValueError(f"the config's vocab_size_per_layer_input must be its vocab_size, {config.vocab_size}")
    if config.enable_moe_block:
        experts = mixture(config, (), "num_experts", "moe_intermediate_size", top_k="top_k_experts")
    return unified(config, width, experts)


def unified(config: Any, layer_input_width: int = 0, experts: Mixture | None = None) -> Architecture:
    if config.use_bidirectional_attention == "all":
        raise ValueError(f"unsupported option for {config.model_type}: use_bidirectional_attention for text")
    if others := (config.per_layer_attributes or set()) - _BY_LAYER:
        raise ValueError(f"unsupported option for {config.model_type}: {min(others)} in per_layer_config")
    layer_windows, types = windows(config, by_layer=True), config.layer_types
    caching = len(types) - config.num_kv_shared_layers
    if not 0 < caching <= len(types) or set(types[:caching]) != set(types):
        raise ValueError("the config's num_kv_shared_layers must leave a layer of each type with a cache of its own")
    by_type = {kind: config.per_layer_config[kind] for kind in sorted(set(types))}
    own = {
        "kind": Gemma4,
        "layer": Gemma4Layer,
        "decoder": Gemma4Decoder,
        "activation": config.hidden_activation,
        "ropes": tuple(Rope.of(each, sizes(each, "head_dim")[0], kind) for kind, each in by_type.items()),
        "layer_ropes": tuple(map([*by_type].index, types)),
        "windows": layer_windows,
        "qk_norm": True,
        "attention_scale": 1.0,
        "logit_softcap": logit_softcap(config),
        "mixture": experts,
        "caching_layers": caching,
        "layer_input_width": layer_input_width,
        **attention_bias(config),
    }
    shapes = {kind: decoder(each, **own) for kind, each in by_type.items()}

    def fields(index: int) -> dict[str, Any]:
        shape, shares = shapes[types[index]], index >= caching
        parts = "q" if shares else "qk" if config.attention_k_eq_v and types[index] == "full_attention" else "qkv"
        return {
            "head_size": shape.head_size,
            "kv_heads": shape.kv_heads,
            "inner_width": shape.inner_width * (2 if shares and config.use_double_wide_mlp else 1),
            "attention_options": {"parts": parts, "v_norm": True},
        }

    return dataclasses.replace(shapes["full_attention"], layer_fields={at: fields(at) for at in range(len(types))})
