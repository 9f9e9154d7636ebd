"""The sizes and options of a decoder, in the terms that all families share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch_ferrum.runner.models.rope import Rope, RopeSwitch

Shape = TypeVar("Shape", bound="Architecture")


class SigmoidRouting(NamedTuple):
    """As in `ops.top_k_sigmoid`."""

    groups: int
    top_groups: int
    scale: float


class Mixture(NamedTuple):
    """The experts that take the MLP's place in some layers."""

    layers: frozenset[int]
    experts: int
    top_k: int
    inner_width: int
    renormalize: bool = True
    shared_width: int = 0
    sigmoid: SigmoidRouting | None = None
    stored_interleaved: bool = False
    """Whether checkpoints stack the experts as gpt-oss's do."""


class Recurrence(NamedTuple):
    """The gated DeltaNet that takes attention's place in some layers."""

    layers: frozenset[int]
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A family with fields or weight names of its own derives a class from this one."""

    layer: Any
    """`Layer`, or a class derived from it."""
    decoder: Any
    """`Decoder`, or a class derived from it."""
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
    layer_ropes: tuple[int, ...]
    """For each layer, its place in `ropes`."""
    tied: bool
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees, or None for all."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None
    gated_attention: bool = False
    attention_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further arguments of `nn.PagedAttention`."""
    stored_stacked: bool = False
    """Whether checkpoints hold `qkv_proj` and `gate_up_proj` in one piece each."""
    logit_softcap: float | None = None
    mixture: Mixture | None = None
    recurrence: Recurrence | None = None
    has_predictor: bool = False
    """Whether its checkpoints may hold a `MultiTokenPredictor`."""
    layer_fields: Mapping[int, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """By index, the fields in which a layer differs from the others, such as `head_size`."""

    @property
    def context(self) -> int:
        return min(rope.context for rope in self.ropes)

    @property
    def rope_switch(self) -> RopeSwitch | None:
        return self.ropes[0].switch

    @property
    def rows_per_head(self) -> dict[str, int]:
        """Of the checkpoint's modules in attention that ranks cut by query head."""
        return dict.fromkeys(("q_proj", "q_gate_proj"), self.head_size)

    @property
    def saving_by_expansion(self) -> Callable[[int, int], float] | None:
        """With latent attention: the pairs of a query and a latent that it saves, by a prompt's new and all tokens."""
        return None

    @property
    def stored_constants(self) -> dict[str, tuple[int, ...]]:
        """The integer tensors that a checkpoint may hold though they follow from its config."""
        return {}

    def of_layer(self: Shape, index: int) -> Shape:
        return dataclasses.replace(self, layer_fields={}, **self.layer_fields.get(index, {}))

    def weight_name(self, stored: str) -> str | None:
        """The decoder's name for a checkpoint's weight, or None for one that it does not use."""
        return stored

    def stored_name(self, own: str) -> str:
        """The reverse of `weight_name`."""
        return own
