"""Llama, and the families that differ from it only in options."""

from typing import Any

from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.families.common import attention_bias, decoder, windows


def llama(config: Any) -> Architecture:
    return decoder(config, mlp_bias=config.mlp_bias, **attention_bias(config))


def mistral(config: Any, windows_by_layer: bool = True, **own: Any) -> Architecture:
    return decoder(config, windows=windows(config, windows_by_layer), **own)


def qwen2(config: Any) -> Architecture:
    return mistral(config, qkv_bias=True)


def qwen3(config: Any, **own: Any) -> Architecture:
    return mistral(config, qk_norm=True, **attention_bias(config), **own)
