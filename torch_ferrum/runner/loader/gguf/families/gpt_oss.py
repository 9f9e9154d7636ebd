"""gpt-oss."""

from typing import Any, ClassVar

import torch

from torch_ferrum.runner.loader.gguf.family import Family


class GptOss(Family):
    model_type = "gpt_oss"
    layer_names: ClassVar = {
        **Family.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    }

    def check(self) -> None:
        super().check()
        self.expect("expert_shared_count", 0)
        self.expect("attention.sliding_window_pattern", 2)
        self.expect("rope.freq_base_swa", self.field("rope.freq_base", float, 10000.0))

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if settings["rope_parameters"]["rope_type"] == "yarn":
            settings["rope_parameters"].setdefault("truncate", False)  # as published; older files lack the field
        return settings | {
            "num_local_experts": self.size("expert_count"),
            "num_experts_per_tok": self.size("expert_used_count"),
            "sliding_window": self.size("attention.sliding_window"),
        }

    def inner_width(self) -> int:
        return self.size("expert_feed_forward_length")

    def dtype(self) -> torch.dtype:
        """Its activations outgrow float16."""
        return torch.float32 if super().dtype() == torch.float32 else torch.bfloat16
