"""The fields that transformers' configs share."""

import math
from typing import Any

from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import Layer
from torch_ferrum.runner.models.rope import Rope

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def sizes(config: Any, *names: str) -> list[int]:
    for name in names:
        if (getattr(config, name) or 0) < 1:
            raise ValueError(f"the config's {name} must be positive, got {getattr(config, name)}")
    return [getattr(config, name) for name in names]


def decoder(
    config: Any,
    *,
    kind: type[Architecture] = Architecture,
    activation: str | None = None,
    partial_rope: bool = False,
    **own: Any,
) -> Architecture:
    """`own` holds the fields of `kind` in which the family differs from a plain one."""
    if not getattr(config, "is_causal", True):
        raise ValueError(f"unsupported option for {config.model_type}: is_causal is off, so it cannot generate text")
    activation = activation or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise ValueError(f"unsupported activation {activation!r}; supported: {', '.join(_ACTIVATIONS)}")
    vocabulary, width, layers, _ = sizes(
        config, "vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings"
    )
    heads, kv_heads = sizes(config, "num_attention_heads", "num_key_value_heads")
    if heads % kv_heads:
        raise ValueError(f"the config's num_key_value_heads must divide the {heads} heads")
    head_size = own.get("head_size") or getattr(config, "head_dim", None) or width // heads
    if "inner_width" not in own:
        (own["inner_width"],) = sizes(config, "intermediate_size")
    if "ropes" not in own:
        types = getattr(config, "layer_types", None) or ()
        with_own = sorted(config.rope_parameters.keys() & set(types))
        own["ropes"] = tuple(Rope.of(config, head_size, each, partial_rope) for each in with_own or [None])
        if with_own:
            own["layer_ropes"] = tuple(map(with_own.index, types))
    plain = {
        "layer": Layer,
        "decoder": Decoder,
        "vocabulary": vocabulary,
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "activation": _ACTIVATIONS[activation],
        "eps": config.rms_norm_eps,
        "tied": bool(config.tie_word_embeddings),
        "windows": (None,) * layers,
        "layer_ropes": (0,) * layers,
    }
    return kind(**plain | own)


def layer_types(config: Any, *known: str) -> list[str]:
    if unknown := set(config.layer_types) - {*known}:
        raise ValueError(f"unsupported layer type for {config.model_type}: {min(unknown)}")
    return config.layer_types


def windows(config: Any, by_layer: bool) -> tuple[int | None, ...]:
    """`by_layer` says whether the family heeds `layer_types`."""
    if not by_layer or not getattr(config, "layer_types", None):
        return (config.sliding_window,) * config.num_hidden_layers
    kinds = layer_types(config, "sliding_attention", "full_attention")
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds)


def logit_softcap(config: Any) -> float | None:
    if (limit := config.final_logit_softcapping) is not None and not 0 < limit < math.inf:
        raise ValueError(f"the config's final_logit_softcapping must be positive, got {limit}")
    return limit


def attention_bias(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}
