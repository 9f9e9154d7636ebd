"""The angles of rotary position embedding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# The other types change their frequencies as a sequence grows, which would make the cached keys stale.
TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")


class RopeSwitch(NamedTuple):
    """With LongRoPE, a sequence that outgrows `short_context` has other angles at all its positions.

    Row p of a table serves a sequence that ends at position p. A long one finds its earlier positions from
    `first_long_row` on.
    """

    short_context: int
    first_long_row: int


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    amplitude: float
    context: int
    """The number of positions that the model is made for."""
    switch: RopeSwitch | None = None
    long_frequencies: Tensor | None = None

    @classmethod
    def of(cls, config: Any, head_size: int, layer_type: str | None = None, partial: bool = False) -> "Rope":
        """`layer_type` picks from a config that has parameters for each. `partial` lets it rotate part of a head."""
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        context = config.max_position_embeddings
        kind = parameters["rope_type"]
        if kind not in TYPES:
            raise ValueError(f"unsupported RoPE type {kind!r}; supported: {', '.join(TYPES)}")
        share = parameters.get("partial_rotary_factor", 1)
        rotated = int(head_size * share)
        if share != 1 and kind != "proportional" and not (partial and 0 < rotated <= head_size and rotated % 2 == 0):
            raise ValueError(f"unsupported RoPE option for {config.model_type}: partial_rotary_factor")
        divisors = torch.tensor(getattr(config, "rope_frequency_divisors", 1.0))  # from a GGUF file
        if kind == "default":
            frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated)
            return cls(frequencies / divisors, 1, context)
        if kind == "yarn" and parameters.get("factor"):
            # Qwen's instructions for long inputs add the factor and leave max_position_embeddings as it was.
            context = max(context, int(parameters["original_max_position_embeddings"] * parameters["factor"]))
        if kind == "proportional" and not 0 <= share <= 1:
            raise ValueError(f"the config's partial_rotary_factor must be from 0 to 1, got {share}")
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        if kind == "longrope" and (short := parameters["original_max_position_embeddings"]) < context:
            long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=context, layer_type=layer_type)
            return cls(frequencies, amplitude, context, RopeSwitch(short, context), long_frequencies)
        return cls(frequencies / divisors, amplitude, context)

    @classmethod
    def none(cls, context: int) -> "Rope":
        """For layers without positions: one pair that never turns."""
        return cls(torch.zeros(1), 1, context)

    def table(self, rows: int, device: torch.device) -> Tensor:
        """The `cos_sin` of `qk_norm_rope`. The angles are rounded to float32, as they were in training."""
        steps = torch.arange(rows, dtype=torch.float32, device=device)[:, None]
        angles = steps * self.frequencies.to(device)
        if self.switch and self.long_frequencies is not None:
            short, first_long_row = self.switch
            angles[short:] = steps[short:] % first_long_row * self.long_frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.amplitude)
