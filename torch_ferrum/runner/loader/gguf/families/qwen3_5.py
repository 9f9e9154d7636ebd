"""Qwen3.5, 3.6 and 3.8.

In a checkpoint, the value heads that share a key head are neighbours. The converter deals them out in rounds instead:
first one for each key head, then the next. It also stores norms with their 1 added, and `-exp(A_log)`.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy
import torch

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf import tensors
from torch_ferrum.runner.loader.gguf.family import Family
from torch_ferrum.runner.loader.gguf.header import Entry, GgufHeader
from torch_ferrum.runner.loader.stored import Stored

_PREDICTOR_NAMES = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}


class Dense(Family):
    model_type = "qwen3_5_text"
    layer_names: ClassVar = {
        **Family.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }

    def __init__(self, header: GgufHeader) -> None:
        super().__init__(header)
        self.predictors = self.field("nextn_predict_layers", int, 0)
        fits, name = 0 <= self.predictors < self.layers, f"the GGUF field {self.name}.nextn_predict_layers"
        require(fits, name, f"be below the {self.layers} blocks", self.predictors)
        self.layers -= self.predictors
        self.key_heads, self.value_heads = self.size("ssm.group_count"), self.size("ssm.time_step_rank")
        self.key_size, self.values = self.size("ssm.state_size"), self.size("ssm.inner_size")
        self.channels = 2 * self.key_heads * self.key_size + self.values
        self.is_recurrent = self._recurrent_layers()

    def _recurrent_layers(self) -> list[bool]:
        interval, blocks = self.size("full_attention_interval", 4), self.layers + self.predictors
        usual = [at < self.layers and (at + 1) % interval > 0 for at in range(blocks)]
        flags = self.field("attention.recurrent_layers", list, usual)
        name = f"the GGUF field {self.name}.attention.recurrent_layers"
        require(len(flags) == blocks, name, f"have an entry for each of the {blocks} blocks", len(flags))
        return flags

    def check(self) -> None:
        fits = self.value_heads % self.key_heads == 0 and self.values % self.value_heads == 0
        need = "divide ssm.inner_size, and be a multiple of ssm.group_count"
        require(fits, f"the GGUF field {self.name}.ssm.time_step_rank", need, self.value_heads)
        self.expect("attention.value_length", self.head_size)
        self.expect("attention.causal", True)
        self.expect("attention.scale", self.head_size**-0.5)
        if "cls.output.weight" in self.tensors:
            raise ValueError("unsupported GGUF file: it ends in cls.output, so it is not a causal language model")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        # RoPE's sections only matter for images: text has the same position in all of them.
        share = self.size("rope.dimension_count", self.head_size) / self.head_size
        settings["rope_parameters"]["partial_rotary_factor"] = share
        kinds = ["linear_attention" if flag else "full_attention" for flag in self.is_recurrent[: self.layers]]
        return settings | {
            "layer_types": kinds,
            "attention_bias": any(name.endswith(".attn_output.bias") for name in self.tensors),
            "partial_rotary_factor": share,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_size,
            "linear_value_head_dim": self.values // self.value_heads,
            "linear_conv_kernel_dim": self.size("ssm.conv_kernel"),
            "mtp_num_hidden_layers": self.predictors,
        }

    def layer_path(self, layer: int) -> str:
        return super().layer_path(layer) if layer < self.layers else f"mtp.layers.{layer - self.layers}"

    def layer_weights(self, layer: int, part: str, entry: Entry) -> Iterator[tuple[str, Stored]]:
        module, _, field = part.rpartition(".")
        if stacked := self._stacked(layer, module):
            for name, each in zip(
                stacked, tensors.split(f"blk.{layer}.{part}", entry, [*stacked.values()]), strict=True
            ):
                yield from super().layer_weights(layer, f"{name}.{field}", each)
        elif part in _PREDICTOR_NAMES:
            yield _PREDICTOR_NAMES[part], self.restored(part, entry)
        else:
            yield from super().layer_weights(layer, part, entry)

    def _stacked(self, layer: int, module: str) -> dict[str, int] | None:
        """The parts of a tensor that some converters join, and the rows of each."""
        if module == "attn_qkv" and not any(self.is_recurrent[layer : layer + 1]):
            keys = self.kv_heads() * self.head_size
            return {"attn_q": 2 * self.heads * self.head_size, "attn_k": keys, "attn_v": keys}
        return {
            "attn_qkv_gate": {"attn_qkv": self.channels, "attn_gate": self.values},
            "ssm_beta_alpha": {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads},
        }.get(module)

    def restored(self, name: str, entry: Entry) -> Stored:
        match name:
            case "attn_qkv.weight":
                return tensors.with_rows(entry, self._places(name, entry.shape[0], self.channels, self.values))
            case "attn_gate.weight":
                return tensors.with_rows(entry, self._places(name, entry.shape[0], self.values))
            case "ssm_out.weight":
                places = self._places(name, entry.shape[-1], self.values)
                return tensors.with_columns(entry, places, self.values // self.value_heads)
            case "ssm_conv1d.weight":
                places = self._places(name, entry.shape[0], self.channels, self.values)
                return tensors.computed(name, entry, lambda taps: taps[places, None])
            case "ssm_alpha.weight" | "ssm_beta.weight" | "ssm_dt.bias" | "ssm_a":
                places = self._places(name, entry.shape[0], self.value_heads)
                undone = (lambda rates: torch.log(-rates)) if name == "ssm_a" else torch.clone
                return tensors.computed(name, entry, lambda rows: undone(rows[places]))
            case "ffn_gate_inp_shexp.weight":
                return tensors.computed(name, entry, torch.atleast_2d)
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            return tensors.computed(name, entry, lambda weight: weight - 1)
        return super().restored(name, entry)

    def _places(self, name: str, size: int, expected: int, of_values: int = 0) -> numpy.ndarray:
        """Where the file has each of a checkpoint's rows or columns. The last `of_values`, or all, are value heads'."""
        require(size == expected, f"tensor {name}", f"have a side of {expected} to match the ssm fields", size)
        others, values = numpy.split(numpy.arange(size), [size - (of_values or size)])
        in_rounds = values.reshape(self.value_heads // self.key_heads, self.key_heads, -1)
        return numpy.concatenate([others, in_rounds.swapaxes(0, 1).ravel()])


class WithExperts(Dense):
    model_type = "qwen3_5_moe_text"

    def inner_width(self) -> int:
        return self.size("expert_shared_feed_forward_length")

    def settings(self) -> dict[str, Any]:
        self.expect("expert_weights_scale", 1)
        return super().settings() | {
            "num_experts": self.size("expert_count"),
            "num_experts_per_tok": self.size("expert_used_count"),
            "moe_intermediate_size": self.size("expert_feed_forward_length"),
            "shared_expert_intermediate_size": self.inner_width(),
        }
