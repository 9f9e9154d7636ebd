"""Gemma 3 and 4."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf import tensors
from torch_ferrum.runner.loader.gguf.family import ROPE_DIVISORS, Family
from torch_ferrum.runner.loader.gguf.header import Entry
from torch_ferrum.runner.loader.stored import Converted, Stored

SLIDING, FULL = "sliding_attention", "full_attention"
_LAYERS_OF_27B = 62
"""Only this Gemma 3 scales its queries by another size than the heads'. Files do not say so."""
_NEVER_TURNS = 1e29
"""Gemma 4's files divide by more than this the frequencies that RoPE leaves out."""


class Gemma(Family):
    layer_names: ClassVar[Mapping[str, str]] = {
        **Family.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def settings(self) -> dict[str, Any]:
        self.field("rope.freq_base", float)  # files that name it otherwise must not get the default
        settings, types = super().settings(), self.layer_types()
        local = {"rope_type": "default", "rope_theta": self.field("rope.freq_base_swa", float, 10000.0)}
        return settings | {
            "layer_types": types,
            "sliding_window": self.size("attention.sliding_window", ... if SLIDING in types else 1),
            "rope_parameters": {SLIDING: local, FULL: settings["rope_parameters"]},
            "final_logit_softcapping": self.field("final_logit_softcapping", float, None) or None,
        }

    def layer_types(self) -> list[str]:
        name = "attention.sliding_window_pattern"
        if isinstance(self.field(name, object, None), list):
            slides = self.by_layer(name)
        else:
            period = self.size(name, 6) if self.field("attention.sliding_window", int, 0) else 1
            slides = [(layer + 1) % period for layer in range(self.layers)]
        return [SLIDING if each else FULL for each in slides]

    def by_layer(self, name: str) -> list[int]:
        """A field that holds one integer, or one for each layer."""
        values = self.field(name, object)
        values = values if isinstance(values, list) else [values] * self.layers
        fits = len(values) == self.layers and all(isinstance(value, int) for value in values)
        require(fits, f"the GGUF field {self.name}.{name}", f"hold one integer or {self.layers}", values[:8])
        return values

    def layer_head_size(self, layer: int) -> int:
        return self.head_size

    def layer_weights(self, layer: int, part: str, entry: Entry) -> Iterator[tuple[str, Stored]]:
        parts = {part: entry}
        if part.startswith("attn_qkv.") and layer < self.layers:  # from the converter's --fuse-qkv
            queries = self.heads * self.layer_head_size(layer)
            keys = max((entry.shape[0] - queries) // 2, 1)
            names = (part.replace("qkv", each) for each in "qkv")
            parts = dict(zip(names, tensors.split(f"blk.{layer}.{part}", entry, [queries, keys, keys]), strict=True))
        for name, each in parts.items():
            yield from super().layer_weights(layer, name, each)

    def dtype(self) -> torch.dtype:
        """Their activations can outgrow float16."""
        return torch.float32 if super().dtype() == torch.float32 else torch.bfloat16


class Gemma3(Gemma):
    model_type = "gemma3_text"

    def check(self) -> None:
        for name in ("attention.value_length", "rope.dimension_count"):
            self.expect(name, self.head_size)
        self.expect("attention.causal", True)
        require(ROPE_DIVISORS not in self.tensors, "a Gemma 3 file", "have no tensor", ROPE_DIVISORS)

    def settings(self) -> dict[str, Any]:
        scalar = self.width // self.heads if self.layers == _LAYERS_OF_27B else self.head_size
        return super().settings() | {"query_pre_attn_scalar": scalar}

    def restored(self, name: str, entry: Entry) -> Stored:
        if name.endswith("norm.weight"):
            return tensors.computed(name, entry, lambda weight: weight - 1)
        return super().restored(name, entry)


class Gemma4(Gemma):
    """The fields for heads describe the full layers. Those that end in `_swa` describe the others."""

    model_type = "gemma4_text"
    names: ClassVar[Mapping[str, str]] = {
        **Family.names,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_names: ClassVar[Mapping[str, str]] = {
        **Gemma.layer_names,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }
    experts = "experts"

    def check(self) -> None:
        for suffix in ("", "_swa"):
            for name in ("attention.value_length", "rope.dimension_count"):
                self.expect(name + suffix, self.size("attention.key_length" + suffix))
        self.expect("attention.causal", True)
        self.tensor(ROPE_DIVISORS)
        last = self.layer_types()[-1]
        require(last == FULL, f"the last layer in {self.name}.attention.sliding_window_pattern", "not slide", last)

    def settings(self) -> dict[str, Any]:
        settings, widths = super().settings(), self.by_layer("feed_forward_length")
        full = [layer for layer, kind in enumerate(settings["layer_types"]) if kind == FULL]
        own = {"head_dim": self.head_size, "num_key_value_heads": self.by_layer("attention.head_count_kv")[-1]}
        self._make_proportional(settings["rope_parameters"][FULL], settings.pop("rope_frequency_divisors"))
        settings |= {
            "head_dim": self.size("attention.key_length_swa"),
            "per_layer_config": dict.fromkeys(full, own),
            "attention_k_eq_v": self._lacks_values(full[0]),
            "num_kv_shared_layers": self.field("attention.shared_kv_layers", int, 0),
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": self.field("embedding_length_per_layer_input", int, 0),
            "vocab_size_per_layer_input": settings["vocab_size"],
        }
        if "blk.0.ffn_gate_inp.weight" in self.tensors:
            settings |= {"enable_moe_block": True, "moe_intermediate_size": self.size("expert_feed_forward_length")}
            settings |= {"num_experts": self.size("expert_count"), "top_k_experts": self.size("expert_used_count")}
        return settings

    def inner_width(self) -> int:
        return self.by_layer("feed_forward_length")[0]

    def kv_heads(self) -> int:
        types = self.layer_types()
        return self.by_layer("attention.head_count_kv")[types.index(SLIDING) if SLIDING in types else 0]

    def layer_head_size(self, layer: int) -> int:
        return self.head_size if self.layer_types()[layer] == FULL else self.size("attention.key_length_swa")

    def _lacks_values(self, layer: int) -> bool:
        return f"blk.{layer}.attn_v.weight" not in self.tensors and f"blk.{layer}.attn_qkv.weight" not in self.tensors

    def _make_proportional(self, rope: dict[str, Any], divisors: list[float]) -> None:
        turning = divisors.count(1)
        fits = all(divisor > _NEVER_TURNS for divisor in divisors[turning:])
        require(fits, f"tensor {ROPE_DIVISORS}", "hold ones, and then only huge numbers", divisors[turning:][:4])
        kind = rope["rope_type"]
        require(kind != "yarn", f"the GGUF field {self.name}.rope.scaling.type", "be none or linear", kind)
        rope |= {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}

    def weights(self) -> dict[str, Stored]:
        """A layer's scalar may be left out, and NVFP4 experts have taken their scales in."""
        ones = {f"{self.layer_path(layer)}.layer_scalar": _ones(1) for layer in range(self.layers)}
        return ones | super().weights()

    def layer_weights(self, layer: int, part: str, entry: Entry) -> Iterator[tuple[str, Stored]]:
        yield from super().layer_weights(layer, part, entry)
        if part == "ffn_down_exps.weight" and f"blk.{layer}.ffn_down_exps.scale" not in self.tensors:
            yield f"{self.layer_path(layer)}.router.per_expert_scale", _ones(entry.shape[0])


def _ones(count: int) -> Stored:
    return Converted([count], lambda rows, device: iter([torch.ones(count, device=device)]))
