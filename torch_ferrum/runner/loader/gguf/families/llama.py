"""Llama and its near relatives."""

from typing import Any

from torch_ferrum.runner.loader.gguf import tensors
from torch_ferrum.runner.loader.gguf.family import Family
from torch_ferrum.runner.loader.gguf.header import Entry, GgufHeader
from torch_ferrum.runner.loader.stored import Stored


class Llama(Family):
    """Mistral's and Mixtral's files say `llama` too."""

    def __init__(self, header: GgufHeader) -> None:
        super().__init__(header)
        self.model_type = "mixtral" if self.field("expert_count", int, 0) else "llama"

    def settings(self) -> dict[str, Any]:
        if self.model_type == "llama":
            return super().settings()
        return super().settings() | _routing(self, "num_local_experts")

    def restored(self, name: str, entry: Entry) -> Stored:
        if name.startswith(("attn_q.", "attn_k.")):
            return tensors.without_interleaving(entry, self.head_size)
        return super().restored(name, entry)


class Qwen2(Family):
    model_type = "qwen2"

    def check(self) -> None:
        super().check()
        self.expect("expert_count", 0)


class Qwen3(Qwen2):
    model_type = "qwen3"


class Qwen3Moe(Family):
    model_type = "qwen3_moe"

    def settings(self) -> dict[str, Any]:
        settings = super().settings() | _routing(self, "num_experts")
        inner_width = self.size("expert_feed_forward_length", self.inner_width() // settings["num_experts_per_tok"])
        return settings | {"moe_intermediate_size": inner_width, "norm_topk_prob": True}


def _routing(family: Family, count: str) -> dict[str, int]:
    family.expect("expert_shared_count", 0)
    return {count: family.size("expert_count"), "num_experts_per_tok": family.size("expert_used_count")}
