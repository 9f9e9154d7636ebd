"""What a transformers config says about the model to build."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_ferrum.runner.rope import Rope

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    activation: str
    eps: float
    ropes: tuple[Rope, ...]
    """One for all layers, or a second for those with a window."""
    tied: bool
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees, or None for all."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None
    sandwich_norms: bool = False
    """See `SandwichLayer`."""

    @property
    def context(self) -> int:
        return min(rope.context for rope in self.ropes)

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        check_family(config.model_type, config.architectures)
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation not in _ACTIVATIONS:
            raise ValueError(f"unsupported activation {activation!r}; supported: {', '.join(_ACTIVATIONS)}")
        for name in (*_SIZES, "num_key_value_heads", "max_position_embeddings"):
            if getattr(config, name) < 1:
                raise ValueError(f"the config's {name} must be positive, got {getattr(config, name)}")
        if config.num_attention_heads % config.num_key_value_heads:
            raise ValueError(f"the config's num_key_value_heads must divide the {config.num_attention_heads} heads")
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope_kinds = sorted(config.rope_parameters.keys() & set(getattr(config, "layer_types", None) or ()))
        return cls(
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            inner_width=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            activation=_ACTIVATIONS[activation],
            eps=config.rms_norm_eps,
            ropes=tuple(Rope.of(config, head_size, kind) for kind in rope_kinds or [None]),
            tied=bool(config.tie_word_embeddings),
            **FAMILIES[config.model_type](config),
        )


def check_family(model_type: object, classes: list[str] | None) -> None:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"unsupported architecture {model_type!r}; supported: {', '.join(FAMILIES)}")
    if classes and not any(name.endswith("ForCausalLM") for name in classes):
        raise ValueError(f"unsupported architecture {classes[0]}: it is not a causal language model")


def _windows(config: Any) -> tuple[int | None, ...]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds)


def _attention_bias(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _gemma3(config: Any) -> dict[str, Any]:
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, name):
            raise ValueError(f"unsupported option for {config.model_type}: {name}")
    if config.query_pre_attn_scalar <= 0:
        raise ValueError(f"the config's query_pre_attn_scalar must be positive, got {config.query_pre_attn_scalar}")
    own = {"sandwich_norms": True, "qk_norm": True, "attention_scale": config.query_pre_attn_scalar**-0.5}
    return {"windows": _windows(config), **own, **_attention_bias(config)}


FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": lambda c: {"windows": (None,) * c.num_hidden_layers, "mlp_bias": c.mlp_bias, **_attention_bias(c)},
    "mistral": lambda c: {"windows": _windows(c)},
    "qwen2": lambda c: {"windows": _windows(c), "qkv_bias": True},
    "qwen3": lambda c: {"windows": _windows(c), "qk_norm": True, **_attention_bias(c)},
    "gemma3_text": _gemma3,
}
"""By `model_type`, the fields of `Architecture` in which families differ."""
