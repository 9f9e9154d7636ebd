"""Random checkpoints of models that a `Shape` cannot describe. transformers gives their weights' names and sizes."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from benchmarks.random_safetensors import CONTEXT, DEVIATION, DTYPE, FORMATS, GROUP, Checkpoint, Tensors

_QUANTIZED = re.compile(
    r".*\.((self_attn|mlp|experts\.\d+|shared_experts?)\.(?!kv_b)\w+_proj(_with_mqa)?"
    r"|in_proj_(qkv|z)|linear_attn\.out_proj)"
)
"""ferrum holds `kv_b_proj` in floats anyway. With one in GPTQ, vLLM 0.26 fails on a prompt's second chunk."""
_MXFP4_BYTES = {"_proj_blocks": (0, 256), "_proj_scales": (119, 121)}
"""Their ranges. Random codes have a deviation of 2.9, and these scales are 2 ** -8 and 2 ** -7."""
_SIGMOID_ROUTED = ("glm4_moe_lite", "deepseek_v3")
"""Their experts have nearly equal weights. Where rounding swaps two, the change would swap more in each later layer,
so the routed experts' results are drawn small."""
_EMBEDDING_DEVIATIONS = dict.fromkeys(_SIGMOID_ROUTED, 1.25) | {"qwen4_exp_text": 0.5, "gpt_oss": 0.5}
"""Smaller ones would drown in the first layers' output, and all tokens would pick the same experts."""


def _sizes(width: int, inner_width: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (width, inner_width, layers, heads, kv_heads), strict=True), vocab_size=vocabulary)


def _gemma4(width: int, inner_width: int, layers: int, *heads: int, period: int = 6, **own: Any) -> dict[str, Any]:
    return {
        "model_type": "gemma4_text",
        **_sizes(width, inner_width, layers, heads[0], heads[1], 262144),
        "head_dim": 256,
        "global_head_dim": 512,
        "layer_types": ["sliding_attention" if (at + 1) % period else "full_attention" for at in range(layers)],
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        **own,
    }


def _large(full_kv_heads: int) -> dict[str, Any]:
    own = {"attention_k_eq_v": True, "num_global_key_value_heads": full_kv_heads}
    return own | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}


def _qwen4(kind: str, width: int, inner_width: int, layers: int, kv_heads: int, **own: Any) -> dict[str, Any]:
    indexer = {"n_heads": 4, "kv_heads": 1, "head_dim": 128, "budget": 2048, "compress_ratio": 4}
    return {
        "model_type": kind,
        **_sizes(width, inner_width, layers, 24, kv_heads, 248320),
        **{f"indexer_{name}": value for name, value in indexer.items()},
        "linear_num_value_heads": 48,
        "partial_rotary_factor": 0.25,
        "output_gate_type": "sigmoid",
        **own,
    }


def _flash_next(layers: int) -> dict[str, Any]:
    """Its n-gram table has a tenth of the published rows, which would take 102 GB."""
    widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 640)
    ngrams = {"ple_layer_ids": [2], "ngram_vocab_size_base": 2_000_000, "eos_token_id": 248044}
    return _qwen4("qwen4_exp_text", 2560, 640, layers, 2, num_experts=512, num_experts_per_tok=10, **widths, **ngrams)


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    """Its experts are in MXFP4, and it takes no other format. YaRN stretches it only as far as the benchmarks go."""
    yarn = {"rope_type": "yarn", "factor": CONTEXT / 4096, "original_max_position_embeddings": 4096, "truncate": False}
    return {
        "model_type": "gpt_oss",
        "num_hidden_layers": layers,
        "num_local_experts": experts,
        "rope_parameters": yarn | {"rope_theta": 150000.0, "beta_fast": 32.0, "beta_slow": 1.0},
        "quantization_config": {"quant_method": "mxfp4"},
    }


_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
CONFIGS: dict[str, dict[str, Any]] = {
    "gemma4-e2b": _gemma4(1536, 6144, 35, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "gemma4-e4b": _gemma4(2560, 10240, 42, 8, 2, num_kv_shared_layers=18),
    "gemma4-12b": _gemma4(3840, 15360, 48, 16, 8, **_large(1)),
    "gemma4-26b-a4b": _gemma4(2816, 2112, 30, 16, 8, **_large(2), **_EXPERTS),
    "gemma4-31b": _gemma4(5376, 21504, 60, 32, 16, **_large(4)),
    "glm-4.7-flash": {"model_type": "glm4_moe_lite", "first_k_dense_replace": 1},  # transformers' defaults
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "deepseek-v3-2-layers": {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1},
    "qwen3.8-flash-next": _flash_next(48),
    "qwen3.8-flash-next-8-layers": _flash_next(8),
    "qwen4-27b": _qwen4("qwen4_text", 5120, 17408, 64, 4),  # none is published, so it has Qwen3.5-27B's sizes
    "ministral3-8b": {"model_type": "ministral3", **_sizes(4096, 14336, 34, 32, 8, 131072)},
    "olmo3-7b": {"model_type": "olmo3", **_sizes(4096, 11008, 32, 32, 32, 100278)},
    "phi4-14b": {"model_type": "phi3", **_sizes(5120, 17920, 40, 40, 10, 100352)},
    "smollm3-3b": {"model_type": "smollm3", **_sizes(2048, 11008, 36, 16, 4, 128256)},
}


class Sizes(NamedTuple):
    """What the benchmark of engines needs of a `Shape`."""

    vocabulary: int
    cached_per_token: int
    state_bytes: int = 0


def _model(name: str, **changes: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        config = AutoConfig.for_model(**CONFIGS[name] | changes, max_position_embeddings=CONTEXT)
        return AutoModelForCausalLM.from_config(config)


def _weights(model: Any) -> dict[str, torch.Size]:
    """With a matrix for each expert."""
    shapes: dict[str, torch.Size] = {}
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        if weight.dim() == 3 and model.config.model_type == "gpt_oss":
            blocks = (len(weight), weight.shape[2], weight.shape[1] // 32)
            shapes |= {f"{name}_blocks": torch.Size((*blocks, 16)), f"{name}_scales": torch.Size(blocks)}
        elif weight.dim() == 3 and ".experts." in name:
            path, _, stack = name.removesuffix("_proj").rpartition(".")
            for expert, part in itertools.product(range(len(weight)), parts := stack.split("_")):
                shapes[f"{path}.{expert}.{part}_proj.weight"] = weight[0].chunk(len(parts))[0].shape
        elif not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            shapes[name] = weight.shape
    return shapes


class PublishedCheckpoint(Checkpoint):
    @classmethod
    def named(cls, name: str) -> Checkpoint:
        model, _, format = name.partition(":")
        if model not in CONFIGS or format not in FORMATS or (format and "quantization_config" in CONFIGS[model]):
            return Checkpoint.named(name)
        weights = _weights(meta := _model(model))
        if format == "GPTQ" and any(shape[1] % GROUP for each, shape in weights.items() if _QUANTIZED.match(each)):
            raise ValueError(f"{name}: GPTQ needs widths that are multiples of {GROUP}")
        keys = sum(shape[0] for each, shape in weights.items() if ".k_proj." in each)
        stacked = sum(shape[0] - meta.config.hidden_size for each, shape in weights.items() if ".qkv_proj." in each)
        latents = sum(shape[0] for each, shape in weights.items() if ".kv_a_proj_with_mqa." in each)
        sizes: Any = Sizes(meta.config.vocab_size, 2 * keys + stacked + latents)
        return cls(name, sizes, format)

    @property
    def _model_name(self) -> str:
        return self.name.partition(":")[0]

    @property
    def weight_bytes(self) -> int:
        weights, bits = _weights(_model(self._model_name)), FORMATS[self.format].bits

        def width(name: str) -> float:
            return 8 if name.endswith(tuple(_MXFP4_BYTES)) else bits if _QUANTIZED.match(name) else 16

        return int(sum(shape.numel() * width(name) for name, shape in weights.items()) / 8)

    def _config(self) -> dict[str, Any]:
        """With the keys that Gemma 4 was published with, in the place of those that transformers makes of them."""
        model, quantization = _model(self._model_name), FORMATS[self.format].config
        fields = {name: value for name, value in model.config.to_diff_dict().items() if name != "per_layer_config"}
        fields |= CONFIGS[self._model_name] | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
        if "global_head_dim" in fields:  # vLLM 0.26 reads `head_dim` from the whole model's config
            fields["allow_global_per_layer_attribute_access"] = True
        if quantization and "ignore" in quantization:
            quantization = quantization | {"ignore": ["lm_head", "re:.*(router|per_layer|kv_b_proj)"]}
        return fields | ({"quantization_config": quantization} if quantization else {})

    def _named_shards(self) -> Iterator[Tensors]:
        weights = _weights(_model(self._model_name))
        if CONFIGS[self._model_name].get("num_kv_shared_layers"):  # published files hold the unused keys and values too
            weights = _weights(_model(self._model_name, num_kv_shared_layers=0)) | weights
        for _, names in itertools.groupby(weights, lambda name: name.split(".")[:3]):
            yield {key: tensor for name in names for key, tensor in self._draw(name, weights[name]).items()}

    def _draw(self, name: str, shape: torch.Size) -> Tensors:
        for suffix, bounds in _MXFP4_BYTES.items():
            if name.endswith(suffix):
                return {name: torch.randint(*bounds, shape, dtype=torch.uint8)}
        if name.endswith(".bias"):
            return {name: torch.zeros(shape, dtype=DTYPE)}
        family = CONFIGS[self._model_name]["model_type"]
        if found := _QUANTIZED.match(name):
            fields = FORMATS[self.format].projection(*shape)
            if family in _SIGMOID_ROUTED and re.search(r"\.experts\.\d+\.down_proj", name):
                factor = next((field for field in fields if "scale" in field), "weight")
                fields[factor] = (fields[factor].float() / 4).to(fields[factor].dtype)
            return {f"{found[0]}.{field}": each for field, each in fields.items()}
        if ".embed_tokens." in name:
            return {name: torch.randn(shape, dtype=DTYPE) * _EMBEDDING_DEVIATIONS.get(family, DEVIATION)}
        if len(shape) > 1:
            return {name: torch.randn(shape, dtype=DTYPE) * (0.5 if ".conv1d." in name else DEVIATION)}
        if "qwen4" in family and ".linear_attn.norm." not in name:
            return {name: torch.zeros(shape, dtype=DTYPE)}  # it stores its norms less one
        # As in trained models, Gemma 4's keys and the norms after blocks are small, or rounding would grow.
        is_small = "gemma4" in self.name and re.search(r"\.(k_norm|post_\w+norm)\.", name)
        return {name: torch.full(shape, 0.1 if is_small else 1, dtype=DTYPE)}
