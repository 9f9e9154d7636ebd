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

    @property
    def projections(self) -> list[tuple[int, int]]:
        """Outputs and inputs of a layer's weights: QKV, output, gate with up, down."""
        qkv, attended = (self.heads + 2 * self.kv_heads) * self.head_size, self.heads * self.head_size
        hidden, intermediate = self.hidden, self.intermediate
        return [(qkv, hidden), (hidden, attended), (2 * intermediate, hidden), (hidden, intermediate)]

    @property
    def layer_weights(self) -> int:
        return self.layers * sum(outputs * inputs for outputs, inputs in self.projections)

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def cached_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size

    def config(self) -> Any:
        from transformers import AutoConfig

        sizes = dict(zip(_CONFIG_KEYS, self[1:], strict=True))
        return AutoConfig.for_model(self.family, **sizes, max_position_embeddings=8192)

    @classmethod
    def of(cls, config: Any) -> "Shape":
        sizes = {"head_dim": config.hidden_size // config.num_attention_heads}
        sizes |= {key: value for key in _CONFIG_KEYS if (value := getattr(config, key, None)) is not None}
        return cls(config.model_type, *(sizes[key] for key in _CONFIG_KEYS))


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
    "smollm2-135m": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
    "smollm2-360m": Shape("llama", 960, 2560, 32, 15, 5, 64, 49152, True),
    "qwen2.5-0.5b": Shape("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "llama-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "phi-3-mini": Shape("llama", 3072, 8192, 32, 32, 32, 96, 32064, False),
    "llama-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "llama-70b": Shape("llama", 8192, 28672, 80, 64, 8, 128, 128256, False),
}
