"""DeepSeek-V3 and GLM-4.7-Flash, which are both `deepseek2` to llama.cpp.

The converter cuts `kv_b_proj` into a stack of transposed matrices for the keys, and one for the values.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from gguf import ExpertGatingFuncType
from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf import tensors
from torch_ferrum.runner.loader.gguf.family import Family
from torch_ferrum.runner.loader.gguf.header import Entry, GgufHeader
from torch_ferrum.runner.loader.stored import Converted, Stored

_YARN_GAIN = "rope.scaling.yarn_log_multiplier"


class DeepSeek(Family):
    model_type = "deepseek_v3"
    layer_names: ClassVar = {
        **Family.layer_names,
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b")},
        **{f"attn_{name}_a_norm": f"self_attn.{name}_a_layernorm" for name in ("q", "kv")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }

    def __init__(self, header: GgufHeader) -> None:
        super().__init__(header)
        self.layers -= self.field("nextn_predict_layers", int, 0)
        self.rank, self.head_size = self.size("attention.kv_lora_rank"), self.size("rope.dimension_count")
        # Older files give the sizes of whole heads in the place of the latent's.
        key_size, self.value_size = (
            self.size(f"attention.{part}_length_mla", self.size(f"attention.{part}_length"))
            for part in ("key", "value")
        )
        self.key_size, self.yarn_gain = key_size - self.head_size, self.field(_YARN_GAIN, float, 0.0)
        self.fields = {name: value for name, value in self.fields.items() if not name.endswith(_YARN_GAIN)}

    def check(self) -> None:
        """GLM's files do not name their routing, but only the sigmoid's has a selection bias."""
        has_bias = any(name.endswith(".exp_probs_b.bias") for name in self.tensors)
        usual = ExpertGatingFuncType.SIGMOID if has_bias else ExpertGatingFuncType.SOFTMAX
        routing, name = self.field("expert_gating_func", int, int(usual)), f"{self.name}.expert_gating_func"
        require(routing == ExpertGatingFuncType.SIGMOID, f"the GGUF field {name}", "be 2, for the sigmoid", routing)
        self.expect("attention.causal", True)
        self.expect("attention.temperature_scale", 0)
        self.expect("rope.scaling.attn_factor", 1)

    def kv_heads(self) -> int:
        return self.heads

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.yarn_gain and settings["rope_parameters"]["rope_type"] == "yarn":
            settings["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * self.yarn_gain)
        return settings | {
            "q_lora_rank": self.field("attention.q_lora_rank", int, 0) or None,
            "kv_lora_rank": self.rank,
            "qk_nope_head_dim": self.key_size,
            "qk_rope_head_dim": self.head_size,
            "v_head_dim": self.value_size,
            "first_k_dense_replace": self.field("leading_dense_block_count", int, 0),
            "n_routed_experts": self.size("expert_count"),
            "num_experts_per_tok": self.size("expert_used_count"),
            "moe_intermediate_size": self.size("expert_feed_forward_length"),
            "n_shared_experts": self.field("expert_shared_count", int, 0),
            "n_group": self.field("expert_group_count", int, 0) or 1,
            "topk_group": self.field("expert_group_used_count", int, 0) or 1,
            "routed_scaling_factor": self.field("expert_weights_scale", float, 0.0) or 1.0,
            "norm_topk_prob": self.field("expert_weights_norm", bool, False),
        }

    def layer_weights(self, layer: int, part: str, entry: Entry) -> Iterator[tuple[str, Stored]]:
        if part not in ("attn_k_b.weight", "attn_v_b.weight"):
            yield from super().layer_weights(layer, part, entry)
        elif part == "attn_k_b.weight" and f"blk.{layer}.attn_kv_b.weight" not in self.tensors:
            yield f"{self.layer_path(layer)}.self_attn.kv_b_proj.weight", self._joined(layer)

    def _joined(self, layer: int) -> Converted:
        keys, values = (self.tensor(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        shapes = [[self.heads, self.rank, self.key_size], [self.heads, self.value_size, self.rank]]
        name, found = f"tensors blk.{layer}.attn_k_b and attn_v_b", [keys.shape, values.shape]
        require(found == shapes, name, f"have the shapes {shapes}", found)

        def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
            return iter(torch.cat([tensors.in_floats(keys).mT, tensors.in_floats(values)], 1).flatten(0, 1).split(rows))

        return Converted([self.heads * (self.key_size + self.value_size), self.rank], pieces)
