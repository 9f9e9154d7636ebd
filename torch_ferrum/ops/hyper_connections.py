"""The steps of hyper-connections, in which a model has several residual streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define

MAX_WIDTH = 16384


def inject_rms_norm(
    streams: Tensor, weight: Tensor, update: Tensor | None = None, gates: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Adds `update [tokens, W]` to each of `streams [tokens, C, W]`, times its own of `gates [tokens, C]`.

    Returns the RMS norm of each sum, with its row of the float32 `weight [C, W]`, and the sums.
    """
    return _inject_rms_norm(streams, weight, update, gates, eps)


def mix_streams(streams: Tensor, shares: Tensor, gate_weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The sum over C of `streams * shares`, both `[tokens, C, W]`, and the gates for `inject_rms_norm`.

    They are `2 * sigmoid(streams.flatten(1) @ gate_weight.T)`. Without that weight `[C, C * W]`, they have no columns.
    """
    return _mix_streams(streams, shares, gate_weight)


def _inject_reference(
    streams: Tensor, weight: Tensor, update: Tensor | None, gates: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = streams.clone() if update is None or gates is None else streams + update[:, None] * gates[:, :, None]
    return (F.rms_norm(total.to(weight.dtype), total.shape[2:], eps=eps) * weight).to(total.dtype), total


def _mix_reference(streams: Tensor, shares: Tensor, gate_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    logits = streams[:, :0, 0] if gate_weight is None else F.linear(streams.flatten(1), gate_weight)
    return (streams * shares).sum(1), 2 * logits.sigmoid()


def _check_streams(streams: Tensor) -> None:
    checks.tensor("streams", streams, ("tokens", "C", "W"), *checks.FLOATS)
    fits = streams.shape[1] > 0 and 0 < streams.shape[2] <= MAX_WIDTH
    checks.require(fits, "streams", f"have at least one stream, of 1 to {MAX_WIDTH} columns", streams.shape)


def _check_inject(
    streams: Tensor, weight: Tensor, update: Tensor | None, gates: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    _check_streams(streams)
    tokens, count, width = streams.shape
    checks.tensor("weight", weight, (count, width), torch.float32)
    checks.tensor("update", update, (tokens, width), streams.dtype)
    checks.tensor("gates", gates, (tokens, count), streams.dtype)
    if (update is None) != (gates is None):
        raise ValueError(f"gates must come with update, got {None if gates is None else 'no update'}")
    checks.epsilon(eps)
    return streams.new_empty(streams.shape), streams.new_empty(streams.shape)


def _check_mix(streams: Tensor, shares: Tensor, gate_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    _check_streams(streams)
    tokens, count, width = streams.shape
    checks.tensor("shares", shares, streams.shape, streams.dtype)
    checks.tensor("gate_weight", gate_weight, (count, count * width), streams.dtype)
    return streams.new_empty((tokens, width)), streams.new_empty((tokens, 0 if gate_weight is None else count))


_inject_rms_norm = define(
    "inject_rms_norm(Tensor streams, Tensor weight, Tensor? update=None, Tensor? gates=None, float eps=1e-6) "
    "-> (Tensor, Tensor)",
    _check_inject,
    _inject_reference,
    {"streams": layout.vectors},
)
_mix_streams = define(
    "mix_streams(Tensor streams, Tensor shares, Tensor? gate_weight=None) -> (Tensor, Tensor)",
    _check_mix,
    _mix_reference,
    {},
)
