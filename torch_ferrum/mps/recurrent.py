"""Layers that carry a state from one token to the next."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.mps.activation import ACTIVATIONS
from torch_ferrum.mps.runtime.launcher import LANES, QUAD, Grid, Shader, divide_up, in_quads, is_wide, team_size

_LANE_ROWS = 16
"""Of the delta rule's state, as in recurrent.metal."""
_MAX_SIMDGROUPS = 4


class _Batch(NamedTuple):
    state: Spec
    slots: Spec
    seq_lens: Spec
    cu_seqlens: Spec | None
    accepted: Spec | None

    def launch(self, name: str, out: Spec, size: int, grid: Grid, **values: Any) -> Launch:
        """Of a kernel whose template takes `size`, and whose last buffer is the count of sound boundaries."""
        batch = {
            "slot_count": self.state.shape[0],
            "tokens": out.shape[0],
            "sequences": self.slots.numel,
            "has_boundaries": self.cu_seqlens is not None,
            "has_accepted": self.accepted is not None,
            "wide_slots": is_wide(self.slots),
            "wide_lengths": is_wide(self.seq_lens),
            "wide_boundaries": is_wide(self.cu_seqlens),
            "wide_accepted": is_wide(self.accepted),
        }
        kernel = Shader(f"recurrent.{name}", (out.dtype, size), grid, batch=batch, **values)
        if self.cu_seqlens is None:
            return lambda *tensors: kernel(*tensors, None)
        index, team = "long" if is_wide(self.cu_seqlens) else "int", Grid.of_groups(team_size(self.cu_seqlens.numel))
        count = Shader("recurrent.count_sound_boundaries", (index,), team, **batch)
        counter = Spec.dense((1,), torch.int32, out.device)

        def run(*tensors: Tensor | None) -> None:
            count(sound := counter.empty(), tensors[-2])
            kernel(*tensors, sound)

        return run


def causal_conv1d(out: Spec, x: Spec, weight: Spec, *others: Any) -> Launch:
    *sequences, activation, accepted = others
    batch, (tokens, channels) = _Batch._make([*sequences, accepted]), x.shape
    return batch.launch(
        "convolve_tokens",
        out,
        weight.shape[1],
        Grid.of_threads(divide_up(channels, QUAD), tokens),
        channels=channels,
        x_stride=x.strides[0],
        state_strides=batch.state.strides[:2],
        activation=ACTIVATIONS.index(activation),
        aligned=in_quads(out, x, batch.state),
    )


def gated_delta_rule(
    out: Spec, q: Spec, k: Spec, v: Spec, a: Spec, b: Spec, a_log: Spec, dt_bias: Spec, *others: Any
) -> Launch:
    batch, (_, key_heads, key_size), (_, heads, value_size) = _Batch(*others), q.shape, v.shape
    row_lanes = bucket(divide_up(key_size, _LANE_ROWS))
    simdgroups = divide_up(value_size, QUAD * LANES // row_lanes)
    spans = batch.slots.numel + (2 if batch.cu_seqlens else 0)
    return batch.launch(
        "apply_delta_rule",
        out,
        row_lanes,
        Grid((simdgroups * LANES, heads, spans), (min(simdgroups, _MAX_SIMDGROUPS) * LANES, 1, 1)),
        q_strides=q.strides[:2],
        k_strides=k.strides[:2],
        v_strides=v.strides[:2],
        a_stride=a.strides[0],
        b_stride=b.strides[0],
        state_strides=batch.state.strides[:3],
        heads=heads,
        group=heads // key_heads,
        key_size=key_size,
        value_size=value_size,
        keys_aligned=in_quads(q, k),
        values_aligned=in_quads(out, v, batch.state),
    )
