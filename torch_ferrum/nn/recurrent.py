"""Linear attention, whose memory does not grow with the sequence."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.attention import PagedBatch
from torch_ferrum.nn.linear import Linear
from torch_ferrum.nn.norm import Norm, RMSNorm, inner_eps


class RecurrentState(NamedTuple):
    """One layer's states, with a slot for each sequence. See `causal_conv1d` and `gated_delta_rule`."""

    inputs: Tensor
    memory: Tensor


class GatedDeltaNet(torch.nn.Module):
    """Qwen3.5's linear attention, called like `PagedAttention`. `in_proj` stacks q, k, v, the output gate, b and a."""

    float32_fields = ("A_log", "dt_bias")

    def __init__(
        self,
        width: int,
        key_heads: int,
        heads: int,
        key_size: int,
        value_size: int,
        *,
        taps: int = 4,
        activation: str = "silu",
        gate_activation: str = "silu",
        eps: float = 1e-6,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.heads, self.key_size, self.value_size, self.activation = heads, key_size, value_size, activation
        self.gate_activation = gate_activation
        keys, values = key_heads * key_size, heads * value_size
        self._qkv_widths, channels = (keys, keys, values), 2 * keys + values
        self.widths = (channels, values, heads, heads)
        self.in_proj = Linear(width, sum(self.widths), False, device, dtype)
        self.conv1d = torch.nn.Conv1d(channels, channels, taps, groups=channels, bias=False, device=device, dtype=dtype)
        self.A_log = torch.nn.Parameter(torch.zeros(heads, dtype=torch.float32, device=device))
        self.dt_bias = torch.nn.Parameter(torch.zeros(heads, dtype=torch.float32, device=device))
        self.norm = RMSNorm(value_size, eps, device=device, dtype=dtype)
        self.out_proj = Linear(values, width, False, device, dtype)

    def empty_state(self, slots: int) -> RecurrentState:
        channels, _, taps = self.conv1d.weight.shape
        memory = self.A_log.new_zeros((slots, self.heads, self.key_size, self.value_size), dtype=torch.float32)
        return RecurrentState(self.conv1d.weight.new_zeros((slots, taps - 1, channels)), memory)

    def forward(
        self,
        x: Tensor,
        batch: PagedBatch,
        state: RecurrentState,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Takes each sequence's state through its tokens in `x [tokens, width]`."""
        sequences, eps = batch.sequences, inner_eps("norm", self.norm)
        qkv, gate, b, a = self.in_proj(x, norm).split(self.widths, 1)
        inputs = (qkv, self.conv1d.weight[:, 0], state.inputs, *sequences, self.activation)
        qkv = batch.advance(functools.partial(ops.causal_conv1d, *inputs))
        sizes = (self.key_size, self.key_size, self.value_size)
        q, k, v = (part.unflatten(1, (-1, n)) for part, n in zip(qkv.split(self._qkv_widths, 1), sizes, strict=True))
        gates = (a, b, self.A_log.float(), self.dt_bias.float())
        out = batch.advance(functools.partial(ops.gated_delta_rule, q, k, v, *gates, state.memory, *sequences))
        normed = ops.gated_rms_norm(out.flatten(1), gate, self.norm.weight, eps, self.gate_activation)
        return self.out_proj(normed, residual=residual)
