"""Qwen4's residual connections: several streams, which each block reads and writes through learned gates."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.nn.norm import inner_eps
from torch_ferrum.runner.models.layers import OffsetNorm, only


class Streams(NamedTuple):
    """`values [tokens, streams, width]`, and the last block's result, which the next norm adds to them."""

    values: Tensor
    update: Tensor | None = None
    gates: Tensor | None = None

    def normed(self, norm: OffsetNorm) -> tuple[Tensor, Tensor]:
        """Each stream's norm, by its own part of the weight, and the streams with the update added."""
        weight, eps = norm.weight.view(self.values.shape[1:]), inner_eps("a norm of the streams", norm)
        return ops.inject_rms_norm(self.values, weight, self.update, self.gates, eps)

    def only(self, rows: Tensor | None) -> "Streams":
        if rows is None:
            return self
        values = only(rows, self.values.flatten(1)).unflatten(1, self.values.shape[1:])
        return Streams(values, *(None if part is None else only(rows, part) for part in self[1:]))


class HyperConnection(torch.nn.Module):
    """Mixes the streams into a block's input. With `injects`, it also gives the gates for that block's result."""

    def __init__(self, width: int, streams: int, rank: int, eps: float, injects: bool = True) -> None:
        super().__init__()
        # Whatever reads the normed streams divides by their number, so the norm does it for all.
        self.hc_norm = OffsetNorm(streams * width, eps, gain=1 / streams)
        self.input_mix_weight_down = nn.Linear(streams * width, rank, False, activation="silu")
        self.input_mix_weight_up = nn.Linear(rank, streams * width, False, activation="sigmoid")
        self.block_inject_weight = torch.nn.Linear(streams * width, streams, False) if injects else None

    def forward(self, streams: Streams) -> tuple[Tensor, Tensor, Tensor]:
        """The block's input, and the `values` and `gates` that make `Streams` with its result."""
        normed, values = streams.normed(self.hc_norm)
        shares = self.input_mix_weight_up(self.input_mix_weight_down(normed.flatten(1))).view(normed.shape)
        gate_weight = None if self.block_inject_weight is None else self.block_inject_weight.weight
        mixed, gates = ops.mix_streams(normed, shares, gate_weight)
        return mixed, values, gates
