"""The transformers config that a GGUF file's fields and tensors describe."""

import math
from typing import Any

import torch
import transformers

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf.header import GgufHeader, field
from torch_ferrum.runner.loader.stored import FLOATS

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
"""With transformers' `model_type` for each. Mistral's and Mixtral's files say `llama`."""
_EXPERT_COUNTS = {"mixtral": "num_local_experts", "qwen3_moe": "num_experts"}
ROPE_DIVISORS = "rope_freqs.weight"
_ROPE_SCALING = (
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "attn_factor",
)
_UNREAD_ROPE_SCALING = ("yarn_attn_factor", "yarn_ext_factor")
"""llama.cpp's converter copies them from a config, but for these architectures llama.cpp derives its own."""


def config_of(header: GgufHeader) -> Any:
    fields, tensors = header
    family = field(fields, "general.architecture", str)
    if family not in ARCHITECTURES:
        raise ValueError(f"unsupported architecture {family!r}; supported in GGUF files: {', '.join(ARCHITECTURES)}")
    own = {name.removeprefix(f"{family}."): value for name, value in fields.items() if name.startswith(f"{family}.")}

    def size(name: str, default: Any = ...) -> int:
        value = field(fields, f"{family}.{name}", int, default)
        require(0 < value < 2**31, f"the GGUF field {family}.{name}", "be positive and below 2 ** 31", value)
        return value

    layers, heads, width = size("block_count"), size("attention.head_count"), size("embedding_length")
    require(layers <= len(tensors), f"the GGUF field {family}.block_count", f"fit the {len(tensors)} tensors", layers)
    head_size = size("attention.key_length", max(width // heads, 1))
    for name in ("token_embd.weight", "blk.0.attn_q.weight"):
        if name not in tensors:
            raise ValueError(f"the GGUF file has no tensor {name}")
    queries = tensors["blk.0.attn_q.weight"]
    require(
        heads * head_size == queries.shape[0],
        "tensor blk.0.attn_q.weight",
        f"have {heads} heads of {head_size}",
        queries.shape,
    )
    fixed = {"attention.value_length": head_size, "rope.dimension_count": head_size}
    model_type = "mixtral" if family == "llama" and own.get("expert_count") else ARCHITECTURES[family]
    fixed |= {"expert_shared_count": 0} if model_type in _EXPERT_COUNTS else {"expert_count": 0}
    for name, value in {**fixed, "attention.causal": True}.items():
        require(own.get(name, value) == value, f"the GGUF field {family}.{name}", f"be {value}", own.get(name))

    settings = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": field(fields, f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(fields, family, size("context_length")),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "dtype": {"F32": torch.float32, "BF16": torch.bfloat16}.get(queries.type_name, torch.float16),
        **{f"{name}_token_id": field(fields, f"tokenizer.ggml.{name}_token_id", int, None) for name in ("bos", "eos")},
    }
    if model_type in _EXPERT_COUNTS:
        settings |= {_EXPERT_COUNTS[model_type]: size("expert_count"), "num_experts_per_tok": size("expert_used_count")}
    if model_type == "qwen3_moe":
        inner_width = size("expert_feed_forward_length", size("feed_forward_length") // size("expert_used_count"))
        settings |= {"moe_intermediate_size": inner_width, "norm_topk_prob": True}
    if divisors := tensors.get(ROPE_DIVISORS):  # the form in which Llama 3's RoPE scaling is stored
        fits = divisors.shape == [head_size // 2] and divisors.type_name in FLOATS
        require(fits, f"tensor {ROPE_DIVISORS}", f"hold {head_size // 2} floats", divisors.shape)
        settings["rope_frequency_divisors"] = divisors.data.read().tolist()
    try:
        return transformers.AutoConfig.for_model(model_type, **settings)
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(f"the GGUF file's fields are not a valid config: {error}") from error


def _rope(fields: dict[str, Any], family: str, context: int) -> dict[str, Any]:
    prefix = f"{family}.rope.scaling."
    for name in fields:
        if name.startswith(prefix) and name.removeprefix(prefix) not in _ROPE_SCALING + _UNREAD_ROPE_SCALING:
            raise ValueError(f"unsupported RoPE option: the GGUF field {name}")
    parameters = {"rope_type": "default", "rope_theta": field(fields, f"{family}.rope.freq_base", float, 10000.0)}
    factor = field(fields, f"{prefix}factor", float, field(fields, f"{family}.rope.scale_linear", float, 0.0))
    kind = field(fields, f"{prefix}type", str, "linear" if factor else "none")
    require(kind in ("none", "linear", "yarn"), f"the GGUF field {prefix}type", "be none, linear or yarn", kind)
    if kind != "none" and factor:
        parameters |= {"rope_type": kind, "factor": factor}
    if kind == "yarn" and factor:
        parameters["original_max_position_embeddings"] = field(fields, f"{prefix}original_context_length", int, context)
        for name, default in (("beta_fast", 32.0), ("beta_slow", 1.0)):
            parameters[name] = field(fields, f"{prefix}yarn_{name}", float, default)
    if (amplitude := field(fields, f"{prefix}attn_factor", float, 1.0)) != 1:
        require(
            parameters["rope_type"] == "yarn", f"the GGUF field {prefix}attn_factor", "be 1 without YaRN", amplitude
        )
        parameters["attention_factor"] = amplitude * (1 + 0.1 * math.log(max(factor, 1)))
    return parameters
