"""The sizes and options of a decoder, in the terms that all families share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_ferrum.runner.models.rope import Rope


class Mixture(NamedTuple):
    """The experts that take the MLP's place in some layers."""

    layers: frozenset[int]
    experts: int
    top_k: int
    inner_width: int
    renormalize: bool = True
    shared_width: int = 0


class Recurrence(NamedTuple):
    """The gated DeltaNet that takes attention's place in some layers."""

    layers: frozenset[int]
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int


@dataclass(frozen=True)
class Architecture:
    layer: Any
    """`Layer`, or a class derived from it."""
    vocabulary: int
    width: int
    """`hidden_size` in a config."""
    inner_width: int
    """`intermediate_size`: that of the gated MLP, which is SwiGLU or GeGLU by its activation."""
    heads: int
    kv_heads: int
    """Fewer than `heads` with GQA."""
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
    gated_attention: bool = False
    mixture: Mixture | None = None
    recurrence: Recurrence | None = None

    @property
    def context(self) -> int:
        return min(rope.context for rope in self.ropes)
