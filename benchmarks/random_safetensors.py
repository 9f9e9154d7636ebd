"""Writes a transformers checkpoint of random weights, float or quantized, which ferrum and vLLM both load."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.shapes import SHAPES, Shape

DTYPE = torch.bfloat16
DEVIATION = 0.02
CONTEXT = 20480
GROUP = 128
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
}

Tensors = dict[str, Tensor]


def _floats(outputs: int, inputs: int) -> Tensors:
    return {"weight": (torch.randn(outputs, inputs) * DEVIATION).to(DTYPE)}


def _int4(outputs: int, inputs: int, words: tuple[int, int], stored_zero: int) -> Tensors:
    """Codes from 1 to 15 around a zero point of 8."""
    codes, shifts = torch.randint(1, 16, (8, *words)), 4 * torch.arange(8)[:, None, None]
    return {
        "qweight": (codes << shifts).sum(0).int(),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), stored_zero * 0x11111111).int(),
        "scales": (DEVIATION * (0.2 + 0.05 * torch.rand(inputs // GROUP, outputs))).half(),
    }


def _gptq(outputs: int, inputs: int) -> Tensors:
    groups = (torch.arange(inputs) // GROUP).int()
    return _int4(outputs, inputs, (inputs // 8, outputs), stored_zero=7) | {"g_idx": groups}


def _awq(outputs: int, inputs: int) -> Tensors:
    return _int4(outputs, inputs, (inputs, outputs // 8), stored_zero=8)


def _fp8(outputs: int, inputs: int) -> Tensors:
    weight = torch.randn(outputs, inputs) * DEVIATION
    scale = (weight.abs().amax(1, keepdim=True) / 440).to(DTYPE)  # short of 448, as the scale is rounded
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def _block_fp8(outputs: int, inputs: int) -> Tensors:
    blocks = torch.randn(outputs // GROUP, GROUP, inputs // GROUP, GROUP) * DEVIATION
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scale).to(torch.float8_e4m3fn)
    return {"weight": codes.view(outputs, inputs), "weight_scale_inv": scale[:, 0, :, 0]}


def _nvfp4(outputs: int, inputs: int) -> Tensors:
    """vLLM needs one scale for all the projections that it stacks. Random codes have a deviation of 2.9."""
    return {
        "weight_packed": torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8),
        "weight_scale": (64 + 128 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([128 * 2.9 / DEVIATION]),
    }


def _compressed(format: str, **schemes: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], **schemes}},
    }


class Format(NamedTuple):
    projection: Callable[[int, int], Tensors]
    bits: float
    config: dict[str, Any] | None = None


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_NVFP4 = {**_FP8, "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": False}
FORMATS = {
    "": Format(_floats, 16),
    "GPTQ": Format(
        _gptq, 4 + 20 / GROUP, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
    ),
    "AWQ": Format(
        _awq,
        4 + 20 / GROUP,
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    ),
    "BLOCK-FP8": Format(
        _block_fp8, 8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
    ),
    "FP8": Format(
        _fp8,
        8,
        _compressed(
            "float-quantized",
            weights={**_FP8, "strategy": "channel", "dynamic": False},
            input_activations={**_FP8, "strategy": "token", "dynamic": True},
        ),
    ),
    "NVFP4": Format(_nvfp4, 4.5, _compressed("nvfp4-pack-quantized", weights=_NVFP4)),
}
"""By the suffix of a model's name."""
NAMING = f"SHAPE or SHAPE:FORMAT, with a format among {', '.join(filter(None, FORMATS))}"


def _small_recurrent_weights(shape: Shape) -> dict[str, Tensors]:
    heads, channels = shape.recurrent_heads, shape.recurrent_widths[0]
    return {
        "linear_attn": {"A_log": torch.linspace(-5, 0, heads), "dt_bias": torch.zeros(heads, dtype=DTYPE)},
        "linear_attn.conv1d": {"weight": (torch.randn(channels, 1, 4) / 2).to(DTYPE)},
        "linear_attn.norm": {"weight": torch.ones(128, dtype=DTYPE)},
        **{f"linear_attn.in_proj_{gate}": _floats(heads, shape.hidden) for gate in "ab"},
    }


def _embedding_deviation(shape: Shape) -> float:
    if shape.experts[0] > 1:
        return 1  # smaller ones would drown in the first layers' output, and all tokens would pick the same experts
    if shape.recurrent_heads and not shape.tied:  # with a tied head, a loud embedding would only predict itself
        # Each random DeltaNet layer amplifies the rounding before it, so embeddings are as loud as all MLPs together.
        swiglu = 0.4 * DEVIATION**2 * shape.hidden
        return swiglu * DEVIATION * (shape.intermediate * shape.layers) ** 0.5
    return DEVIATION


def _with_images(text: dict[str, Any]) -> dict[str, Any]:
    """Qwen3.5 is published, and known to vLLM, only with a part that sees images. Its weights may be missing."""
    outer: dict[str, Any] = {name: text.pop(name) for name in ("architectures", "quantization_config") if name in text}
    if "ignore" in (settings := outer.get("quantization_config", {})):
        outer["quantization_config"] = settings | {"ignore": ["lm_head", "re:.*(in_proj_[ab]|gate)$"]}
    rope = {"rope_type": "default", "rope_theta": text.pop("rope_theta"), "partial_rotary_factor": 0.25}
    text |= {"rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}}
    outer |= {
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    return outer | {"text_config": text | {"mamba_ssm_dtype": "float32"}}


class Checkpoint(NamedTuple):
    name: str
    shape: Shape
    format: str

    @classmethod
    def named(cls, name: str) -> "Checkpoint":
        """From a name like `llama-8b` or `llama-8b:GPTQ`."""
        model, _, format = name.partition(":")
        known = [each for each, shape in SHAPES.items() if shape.family in _CLASSES]
        if model not in known or format not in FORMATS:
            raise ValueError(f"{name} is not {NAMING} and a shape among {', '.join(known)}")
        if format in ("GPTQ", "AWQ", "BLOCK-FP8") and any(inputs % GROUP for _, inputs in SHAPES[model].projections):
            raise ValueError(f"{name}: {format} needs widths that are multiples of {GROUP}")
        return cls(name, SHAPES[model], format)

    @property
    def stem(self) -> str:
        """For the names of files."""
        return self.name.replace(":", "-")

    @property
    def weight_bytes(self) -> int:
        shape = self.shape
        packed = sum(outputs * inputs for at in range(shape.layers) for _, outputs, inputs in self._projections(at))
        return int(packed * FORMATS[self.format].bits / 8) + (2 - shape.tied) * shape.head_weights * DTYPE.itemsize

    def write(self, folder: Path, device: torch.device) -> None:
        """The config comes last, so a folder that has one is complete, and is kept."""
        from safetensors.torch import save_file

        if (folder / "config.json").exists():
            return
        folder.mkdir(exist_ok=True)
        torch.manual_seed(0)
        files: dict[str, str] = {}
        with device:
            for index, tensors in enumerate(self._named_shards()):
                file = f"model-{index:05}.safetensors"
                save_file({name: tensor.cpu() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
                files |= dict.fromkeys(tensors, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        (folder / "config.json").write_text(json.dumps(self._config()))

    def _config(self) -> dict[str, Any]:
        family, quantization = self.shape.family, FORMATS[self.format].config
        config = {
            "model_type": family,
            "architectures": [_CLASSES[family]],
            **self.shape.config_fields(),
            "max_position_embeddings": CONTEXT,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "hidden_act": "silu",
            "torch_dtype": "bfloat16",
            "bos_token_id": 1,
            "eos_token_id": 2,
            **({"quantization_config": quantization} if quantization else {}),
        }
        return _with_images(config) if self.shape.recurrent_heads else config

    def _named_shards(self) -> Iterator[Tensors]:
        prefix = "model.language_model." if self.shape.recurrent_heads else "model."
        return ({name.replace("model.", prefix): each for name, each in shard.items()} for shard in self._shards())

    def _projections(self, layer: int) -> Iterator[tuple[str, int, int]]:
        """The name, outputs and inputs of each in a layer."""
        shape, (experts, _) = self.shape, self.shape.experts
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        if shape.is_recurrent(layer):
            channels, values = shape.recurrent_widths
            yield "linear_attn.in_proj_qkv", channels, shape.hidden
            yield "linear_attn.in_proj_z", values, shape.hidden
            yield "linear_attn.out_proj", shape.hidden, values
        else:
            for part, outputs in (("q", 2 * queries if shape.recurrent_heads else queries), ("k", keys), ("v", keys)):
                yield f"self_attn.{part}_proj", outputs, shape.hidden
            yield "self_attn.o_proj", shape.hidden, queries
        mlps = [f"mlp.experts.{index}" for index in range(experts)] if experts > 1 else ["mlp"]
        for mlp in mlps + ["mlp.shared_expert"] * shape.has_shared_expert:
            yield from ((f"{mlp}.{part}_proj", shape.intermediate, shape.hidden) for part in ("gate", "up"))
            yield f"{mlp}.down_proj", shape.hidden, shape.intermediate

    def _shards(self) -> Iterator[Tensors]:
        shape, (experts, _) = self.shape, self.shape.experts
        unit = 0 if shape.recurrent_heads else 1  # Qwen3.5 stores its norms less one
        embeddings = torch.randn(shape.vocabulary, shape.hidden) * _embedding_deviation(shape)
        yield {
            "model.embed_tokens.weight": embeddings.to(DTYPE),
            "model.norm.weight": torch.full((shape.hidden,), unit, dtype=DTYPE),
            **({} if shape.tied else {"lm_head.weight": _floats(shape.vocabulary, shape.hidden)["weight"]}),
        }
        norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), shape.hidden)
        if shape.family.startswith("qwen3"):
            norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), shape.head_size)
        for layer in range(shape.layers):
            modules = {name: {"weight": torch.full((width,), unit, dtype=DTYPE)} for name, width in norms.items()}
            if shape.is_recurrent(layer):
                del modules["self_attn.q_norm"], modules["self_attn.k_norm"]
                modules |= _small_recurrent_weights(shape)
            if shape.has_shared_expert:
                modules["mlp.shared_expert_gate"] = _floats(1, shape.hidden)
            modules |= {name: FORMATS[self.format].projection(*sizes) for name, *sizes in self._projections(layer)}
            for name, outputs, _ in self._projections(layer):
                if shape.family == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
                    modules[name]["bias"] = _floats(outputs, 1)["weight"].flatten()
            if experts > 1:
                modules["mlp.gate"] = _floats(experts, shape.hidden)
            yield {
                f"model.layers.{layer}.{name}.{field}": tensor
                for name, fields in modules.items()
                for field, tensor in fields.items()
            }
