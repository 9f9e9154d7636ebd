"""Qwen3.5's text models: mostly gated DeltaNet, with gated attention in between."""

from typing import Any

from torch_ferrum.runner.models.architecture import Architecture, Recurrence
from torch_ferrum.runner.models.families.common import attention_bias, decoder, layer_types, sizes
from torch_ferrum.runner.models.families.mixtures import mixture
from torch_ferrum.runner.models.layers import Layer, OffsetNorm

_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_FIXED = {"output_gate_type": ("silu", "swish"), "attn_output_gate": (True,)}
"""Published configs have these, though transformers does not read them."""


class OffsetLayer(Layer):
    Norm = OffsetNorm


def dense(
    config: Any, attention_kinds: tuple[str, ...] = ("full_attention",), layer: type = OffsetLayer, **own: Any
) -> Architecture:
    kinds = layer_types(config, "linear_attention", *attention_kinds)
    layers = frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention")
    recurrence = Recurrence(layers, *sizes(config, *(f"linear_{name}" for name in _SIZES)))
    if recurrence.heads % recurrence.key_heads:
        raise ValueError(f"the config's linear_num_key_heads must divide the {recurrence.heads} value heads")
    if config.model_type.startswith("qwen3_5"):  # and not a family that builds on it
        own["has_predictor"] = True
        for name, usual in _FIXED.items():
            if getattr(config, name, usual[0]) not in usual:
                raise ValueError(f"unsupported option for {config.model_type}: {name} is {getattr(config, name)!r}")
    own |= {"qk_norm": True, "gated_attention": True, **attention_bias(config)}
    return decoder(config, partial_rope=True, layer=layer, recurrence=recurrence if layers else None, **own)


def with_experts(config: Any, renormalize: bool = True, **own: Any) -> Architecture:
    layers, (shared,) = range(config.num_hidden_layers), sizes(config, "shared_expert_intermediate_size")
    experts = mixture(
        config, layers, "num_experts", "moe_intermediate_size", renormalize=renormalize, shared_width=shared
    )
    return dense(config, mixture=experts, inner_width=shared, **own)
