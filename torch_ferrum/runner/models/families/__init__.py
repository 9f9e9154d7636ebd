"""The model families, each of which turns a transformers config into an `Architecture`."""

from collections.abc import Callable
from typing import Any

import transformers

from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mixtures,
    olmo3,
    qwen3_5,
    qwen4,
)

FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.mistral,
    "ministral3": llama.ministral3,
    "phi3": llama.phi3,
    "smollm3": llama.smollm3,
    "olmo3": olmo3.olmo3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.unified,
    "gpt_oss": gpt_oss.gpt_oss,
    "mixtral": mixtures.mixtral,
    "qwen3_moe": mixtures.qwen3_moe,
    "qwen3_5_text": qwen3_5.dense,
    "qwen3_5_moe_text": qwen3_5.with_experts,
    "qwen4_text": qwen4.dense,
    "qwen4_moe_text": qwen4.with_experts,
    "qwen4_exp_text": qwen4.with_experts,
    "deepseek_v3": deepseek.deepseek_v3,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
}
"""By `model_type`."""
TEXT_PARTS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_moe": "qwen4_moe_text",
    "qwen4_exp": "qwen4_exp_text",
}
"""By `model_type`, the models that also see images, and the family of their text part, unless that names its own."""
WITH_SIZES_BY_LAYER = ("gemma4_text", "gemma4_unified_text")
"""The families that heed `per_layer_config`."""


def architecture_of(config: Any) -> Architecture:
    check_family(config.model_type, config.architectures)
    shape = FAMILIES[config.model_type](config)
    if any(rope.switch != shape.rope_switch for rope in shape.ropes):
        raise ValueError(f"unsupported RoPE for {config.model_type}: longrope in only some layers")
    return shape


def check_family(model_type: object, classes: list[str] | None) -> None:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"unsupported architecture {model_type!r}; supported: {', '.join(FAMILIES)}")
    if classes and not any(name.endswith("ForCausalLM") for name in classes):
        raise ValueError(f"unsupported architecture {classes[0]}: it is not a causal language model")


def check_transformers_knows(model_type: str) -> None:
    if model_type in (*FAMILIES, *TEXT_PARTS) and model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{model_type} models need a newer transformers than {transformers.__version__}")
