"""From a GGUF file's fields and tensors to a transformers config and weights, as far as all architectures agree."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import transformers

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf import tensors
from torch_ferrum.runner.loader.gguf.header import Entry, GgufHeader, field
from torch_ferrum.runner.loader.gguf.rope import rope_parameters
from torch_ferrum.runner.loader.stored import FLOATS, Stored
from torch_ferrum.runner.models.families import check_transformers_knows

ROPE_DIVISORS = "rope_freqs.weight"
_DEEPEST = 1024
"""Layers that a file may count without having tensors for them, as one with only a predictor does."""
_IN_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<part>.+)")
_EXPERTS = re.compile(r"ffn_(?P<kind>gate|up|down|gate_up)_exps\.(?P<field>weight|bias)")


class Family:
    """One value of `general.architecture`. A subclass says what differs, and undoes what llama.cpp's converter did."""

    model_type: str
    names: ClassVar[Mapping[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    """transformers' name for each of the file's, with or without its `.weight` or `.bias`."""
    layer_names: ClassVar[Mapping[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
        **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
        **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        "ffn_gate_inp": "mlp.gate",
    }
    """The same within a layer."""
    experts = "mlp.experts"

    def __init__(self, header: GgufHeader) -> None:
        self.fields, self.tensors = header.fields, tensors.with_scales(header.tensors)
        self.name = field(self.fields, "general.architecture", str)
        if "prism.hadamard.version" in self.fields:
            raise ValueError("the GGUF file's weights are rotated (prism.hadamard), which is not supported")
        self.heads, self.width = self.size("attention.head_count"), self.size("embedding_length")
        self.head_size = self.size("attention.key_length", max(self.width // self.heads, 1))
        self.layers = self.size("block_count")
        fits = self.layers <= max(len(self.tensors), _DEEPEST)
        require(fits, f"the GGUF field {self.name}.block_count", f"fit the {len(self.tensors)} tensors", self.layers)

    def field(self, name: str, kind: Any, default: Any = ...) -> Any:
        """One of the architecture's own. Without a default, it must be present."""
        return field(self.fields, f"{self.name}.{name}", kind, default)

    def size(self, name: str, default: Any = ...) -> int:
        value = self.field(name, int, default)
        require(0 < value < 2**31, f"the GGUF field {self.name}.{name}", "be positive and below 2 ** 31", value)
        return value

    def expect(self, name: str, value: object) -> None:
        """Refuses any other value of a field, which may be missing."""
        found = self.fields.get(f"{self.name}.{name}", value)
        require(found == value, f"the GGUF field {self.name}.{name}", f"be {value}", found)

    def tensor(self, name: str) -> Entry:
        if name not in self.tensors:
            raise ValueError(f"the GGUF file has no tensor {name}")
        return self.tensors[name]

    def config(self) -> Any:
        check_transformers_knows(self.model_type)
        self.check()
        settings = self.settings()
        try:
            return transformers.AutoConfig.for_model(self.model_type, **settings)
        except Exception as error:  # transformers' validators raise classes of their own
            raise ValueError(f"the GGUF file's fields are not a valid config: {error}") from error

    def check(self) -> None:
        """Refuses what `settings` does not express."""
        queries, need = self.tensor("blk.0.attn_q.weight").shape, f"have {self.heads} heads of {self.head_size}"
        require(queries[0] == self.heads * self.head_size, "tensor blk.0.attn_q.weight", need, queries)
        self.expect("attention.value_length", self.head_size)
        self.expect("rope.dimension_count", self.head_size)
        self.expect("attention.causal", True)

    def settings(self) -> dict[str, Any]:
        """The config's arguments."""
        tokens = {f"{name}_token_id": f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos")}
        settings = {
            "vocab_size": self.tensor("token_embd.weight").shape[0],
            "hidden_size": self.width,
            "intermediate_size": self.inner_width(),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads(),
            "head_dim": self.head_size,
            "max_position_embeddings": self.size("context_length"),
            "rms_norm_eps": self.field("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": rope_parameters(self.fields, self.name, self.size("context_length")),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": "blk.0.attn_output.bias" in self.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self.tensors,
            "dtype": self.dtype(),
            **{name: field(self.fields, key, int, None) for name, key in tokens.items()},
        }
        if divisors := self.tensors.get(ROPE_DIVISORS):  # the form in which Llama 3's RoPE scaling is stored
            fits = divisors.shape == [self.head_size // 2] and divisors.type_name in FLOATS
            require(fits, f"tensor {ROPE_DIVISORS}", f"hold {self.head_size // 2} floats", divisors.shape)
            settings["rope_frequency_divisors"] = divisors.data.read().tolist()
        return settings

    def inner_width(self) -> int:
        return self.size("feed_forward_length")

    def kv_heads(self) -> int:
        return self.size("attention.head_count_kv", self.heads)

    def dtype(self) -> torch.dtype:
        stored = self.tensors.get("blk.0.attn_q.weight") or self.tensor("token_embd.weight")
        return {"F32": torch.float32, "BF16": torch.bfloat16}.get(stored.type_name, torch.float16)

    def weights(self) -> dict[str, Stored]:
        """By their names in transformers' checkpoints, and as those hold them."""
        weights: dict[str, Stored] = {}
        for name, entry in self.tensors.items():
            if found := _IN_LAYER.fullmatch(name):
                weights.update(self.layer_weights(int(found["layer"]), found["part"], entry))
            elif name != ROPE_DIVISORS:
                weights[_renamed(name, self.names)] = self.restored(name, entry)
        return weights

    def layer_weights(self, layer: int, part: str, entry: Entry) -> Iterator[tuple[str, Stored]]:
        """The weights in the tensor `blk.<layer>.<part>`."""
        if (stack := _EXPERTS.fullmatch(part)) and len(entry.shape) == 2 + (stack["field"] == "weight"):
            projections = stack["kind"].split("_")
            for at, each in enumerate(tensors.unstacked(f"blk.{layer}.{part}", entry, len(projections))):
                module = f"{self.experts}.{at // len(projections)}.{projections[at % len(projections)]}_proj"
                yield f"{self.layer_path(layer)}.{module}.{stack['field']}", self.restored(part, each)
        else:
            yield f"{self.layer_path(layer)}.{_renamed(part, self.layer_names)}", self.restored(part, entry)

    def layer_path(self, layer: int) -> str:
        return f"model.layers.{layer}"

    def restored(self, name: str, entry: Entry) -> Stored:
        """Undoes the converter's changes to a tensor. In a layer, `name` lacks its `blk.<layer>.`."""
        return tensors.unchanged(entry)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    path, _, kind = name.rpartition(".")
    return names.get(name) or (f"{names[path]}.{kind}" if path in names else name)
