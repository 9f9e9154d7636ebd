"""Llama, and the families that differ from it only in options."""

import dataclasses
from typing import Any

from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.families.common import attention_bias, decoder, windows
from torch_ferrum.runner.models.rope import Rope


def llama(config: Any, **own: Any) -> Architecture:
    return decoder(config, mlp_bias=config.mlp_bias, **attention_bias(config), **own)


def smollm3(config: Any) -> Architecture:
    """Some layers have no RoPE. Despite its name, `no_rope_layers` is 1 for those that do."""
    shape, count = llama(config, windows=windows(config, by_layer=True)), config.num_hidden_layers
    if len(config.no_rope_layers) < count:
        raise ValueError(f"the config's no_rope_layers must have an entry for each of the {count} layers")
    places = tuple(int(not has_rope) for has_rope in config.no_rope_layers[:count])
    return dataclasses.replace(shape, ropes=(*shape.ropes, Rope.none(shape.context)), layer_ropes=places)


def mistral(config: Any, windows_by_layer: bool = True, **own: Any) -> Architecture:
    return decoder(config, windows=windows(config, windows_by_layer), **own)


def ministral3(config: Any) -> Architecture:
    """Queries grow with the logarithm of their position, as in Llama 4."""
    names = ("llama_4_scaling_beta", "original_max_position_embeddings")
    growth, step = map(config.rope_parameters.get, names)
    if not isinstance(growth, int | float) or not isinstance(step, int) or step < 1:
        raise ValueError(f"the config's rope_parameters must hold {names[0]} and a positive {names[1]}")
    options = {"q_growth": float(growth), "q_growth_step": step}
    return mistral(config, windows_by_layer=False, attention_options=options)


def phi3(config: Any) -> Architecture:
    window = config.sliding_window
    if window is not None and window >= config.max_position_embeddings:  # their way to say that there is none
        window = None
    return decoder(config, windows=(window,) * config.num_hidden_layers, partial_rope=True, stored_stacked=True)


def qwen2(config: Any) -> Architecture:
    return mistral(config, qkv_bias=True)


def qwen3(config: Any, **own: Any) -> Architecture:
    return mistral(config, qk_norm=True, **attention_bias(config), **own)
