"""The sizes of public models, for benchmarks on random weights."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    family: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    experts: tuple[int, int] = (1, 1)
    """How many there are, and how many a token uses. `intermediate` is the width of one."""
    recurrent_heads: int = 0
    """With these, three layers in four are gated DeltaNet, with 16 key heads and all heads of 128.

    Such a mixture also has a shared expert.
    """

    @property
    def projections(self) -> list[tuple[int, int]]:
        """Outputs and inputs of a layer's weights: QKV, output, gate with up, down."""
        qkv, attended = (self.heads + 2 * self.kv_heads) * self.head_size, self.heads * self.head_size
        hidden, intermediate = self.hidden, self.intermediate
        return [(qkv, hidden), (hidden, attended), (2 * intermediate, hidden), (hidden, intermediate)]

    @property
    def layer_weights(self) -> int:
        """Those that one token meets."""
        qkv, output, gate_up, down = (outputs * inputs for outputs, inputs in self.projections)
        (count, used), values = self.experts, 128 * self.recurrent_heads
        mlp = (used + self.has_shared_expert) * (gate_up + down) + self.hidden * count * (count > 1)
        recurrent = self.hidden * (2 * 16 * 128 + 3 * values + 2 * self.recurrent_heads)
        attention = qkv + output * (2 if values else 1)  # Qwen3.5's also has a gate
        return self.layers * mlp + self.attention_layers * attention + (self.layers - self.attention_layers) * recurrent

    @property
    def attention_layers(self) -> int:
        return self.layers // 4 if self.recurrent_heads else self.layers

    @property
    def has_shared_expert(self) -> bool:
        return self.recurrent_heads > 0 and self.experts[0] > 1

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrent_heads > 0 and layer % 4 < 3

    @property
    def recurrent_widths(self) -> tuple[int, int]:
        """The channels of the convolution, and those of them that are values."""
        return 128 * (2 * 16 + self.recurrent_heads), 128 * self.recurrent_heads

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent states, in a 16-bit model."""
        channels, values = self.recurrent_widths
        return (self.layers - self.attention_layers) * (4 * 128 * values + 2 * 3 * channels)

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def cached_per_token(self) -> int:
        return 2 * self.attention_layers * self.kv_heads * self.head_size

    def config_fields(self) -> dict[str, Any]:
        sizes: dict[str, Any] = dict(zip(_CONFIG_KEYS, self[1:], strict=False))
        if self.experts[0] > 1:
            sizes |= {"num_experts": self.experts[0], "num_experts_per_tok": self.experts[1]}
            sizes |= {"moe_intermediate_size": self.intermediate, "norm_topk_prob": True}
        if self.recurrent_heads:
            sizes["linear_num_value_heads"] = self.recurrent_heads
        if self.has_shared_expert:
            sizes["shared_expert_intermediate_size"] = self.intermediate
        return sizes

    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(self.family, **self.config_fields(), max_position_embeddings=8192)

    @classmethod
    def of(cls, config: Any) -> "Shape":
        sizes = {"head_dim": config.hidden_size // config.num_attention_heads}
        sizes |= {key: value for key in _CONFIG_KEYS if (value := getattr(config, key, None)) is not None}
        sizes["intermediate_size"] = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        experts = (getattr(config, "num_experts", 1), getattr(config, "num_experts_per_tok", 1))
        usual = cls(config.model_type, *(sizes[key] for key in _CONFIG_KEYS))
        return usual._replace(experts=experts, recurrent_heads=getattr(config, "linear_num_value_heads", 0))


_CONFIG_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)

SHAPES = {
    "tiny": Shape("qwen3", 64, 128, 2, 4, 2, 16, 512, False),
    "tiny-qwen2": Shape("qwen2", 256, 256, 2, 2, 1, 128, 512, False),
    "tiny-moe": Shape("qwen3_moe", 128, 128, 2, 4, 2, 32, 512, False, experts=(4, 2)),
    "tiny-hybrid": Shape("qwen3_5_text", 128, 128, 4, 4, 2, 32, 512, False, recurrent_heads=16),
    "smollm2-135m": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
    "smollm2-360m": Shape("llama", 960, 2560, 32, 15, 5, 64, 49152, True),
    "qwen2.5-0.5b": Shape("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "llama-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "phi-3-mini": Shape("llama", 3072, 8192, 32, 32, 32, 96, 32064, False),
    "llama-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "llama-70b": Shape("llama", 8192, 28672, 80, 64, 8, 128, 128256, False),
    "qwen2.5-1.5b": Shape("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True),
    "qwen2.5-7b": Shape("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False),
    "qwen3-14b": Shape("qwen3", 5120, 17408, 40, 40, 8, 128, 151936, False),
    "moe-1b-a400m": Shape("qwen3_moe", 1024, 512, 24, 16, 8, 64, 49152, True, experts=(32, 8)),
    "qwen3-30b-a3b": Shape("qwen3_moe", 2048, 768, 48, 32, 4, 128, 151936, False, experts=(128, 8)),
    "mixtral-8x7b": Shape("mixtral", 4096, 14336, 32, 32, 8, 128, 32000, False, experts=(8, 2)),
    "qwen3.5-0.8b": Shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, True, recurrent_heads=16),
    "qwen3.5-9b": Shape("qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320, False, recurrent_heads=32),
    "qwen3.5-27b": Shape("qwen3_5_text", 5120, 17408, 64, 24, 4, 256, 248320, False, recurrent_heads=48),
    "qwen3.5-35b-a3b": Shape("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, False, (256, 8), 32),
}
