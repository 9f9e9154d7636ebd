"""Writes tiny checkpoints as GGUF files, arranged as llama.cpp's converter arranges them."""

import itertools

import pytest
import torch
import transformers
from safetensors.torch import load_file

gguf = pytest.importorskip("gguf")


def interleaved(weight, head_size):
    """Row i of a head goes beside row i + head_size / 2."""
    order = [at + half * head_size // 2 for at in range(head_size // 2) for half in (0, 1)]
    return weight.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)


class Converter:
    """For Llama and its near relatives. Another architecture overrides what differs."""

    def __init__(self, config):
        self.config = config
        self.architecture = {"mixtral": "llama", "qwen3_moe": "qwen3moe"}.get(config.model_type, config.model_type)

    def fields(self):
        """Without the architecture's prefix. None leaves one out."""
        config = self.config
        fields = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", None),
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(config.rope_parameters.get("rope_theta", 0)) or None,
        }
        if top_k := getattr(config, "num_experts_per_tok", None):
            fields |= {"expert_count": config.num_experts, "expert_used_count": top_k}
            fields["expert_feed_forward_length"] = getattr(config, "moe_intermediate_size", None)
        return fields

    def tensors(self, weights):
        """Yields the file's names and tensors. It may move the elements of matrices, but not change them."""
        for name, weight in with_stacked_experts(weights).items():
            is_paired = self.architecture == "llama" and ("q_proj" in name or "k_proj" in name)
            yield self.name(name), interleaved(weight, self.config.head_dim) if is_paired else weight

    def name(self, name):
        (architecture,) = (key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == self.architecture)
        names = gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers + 1)
        return names.get_name(name, (".weight", ".bias"))


def with_stacked_experts(weights):
    """With a tensor for each projection of all experts."""
    weights = dict(weights)
    for name in [name for name in weights if ".experts.0." in name]:
        names = itertools.takewhile(
            weights.__contains__, (name.replace("ts.0.", f"ts.{at}.") for at in itertools.count())
        )
        weights[name.replace("experts.0.", "experts.")] = torch.stack([weights.pop(each) for each in names])
    return weights


def write(folder, path, kind="F32", kinds=None, fields=None, tensors=None, converter=Converter, **options):
    """Converts a checkpoint. `kinds` gives other types by parts of names. Returns the weights that the file holds."""
    converter, weights = converter(transformers.AutoConfig.from_pretrained(folder)), _load(folder)
    writer = gguf.GGUFWriter(path, converter.architecture, **options)
    described = {f"{converter.architecture}.{name}": value for name, value in converter.fields().items()}
    for name, value in (described | (fields or {})).items():
        if isinstance(value, list) and value and isinstance(value[0], int) and value[0] >= 2**31:
            writer.add_key_value(name, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))

    # Converting the elements' numbers shows where each rounded value belongs.
    held = torch.cat([weight.flatten() for weight in weights.values()])
    places = dict(converter.tensors(_cut_like(weights, torch.arange(len(held), dtype=torch.float64))))
    for name, tensor in converter.tensors(weights):
        own = next((each for part, each in (kinds or {}).items() if part in name), kind) if tensor.dim() > 1 else "F32"
        data = gguf.quants.quantize(tensor.contiguous().numpy(), own := gguf.GGMLQuantizationType[own])
        if own.name != "F32":
            held[places[name].long()] = torch.tensor(gguf.quants.dequantize(data, own))
        if name not in (tensors or {}):
            writer.add_tensor(name, data, raw_dtype=own)
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return _cut_like(weights, held)


def _load(folder):
    """Mixtral's weights get Qwen's names."""
    weights = load_file(folder / "model.safetensors")
    for old, new in (("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")):
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    return weights


def _cut_like(weights, elements):
    parts = elements.split([weight.numel() for weight in weights.values()])
    return {name: part.view(weight.shape) for (name, weight), part in zip(weights.items(), parts, strict=True)}
