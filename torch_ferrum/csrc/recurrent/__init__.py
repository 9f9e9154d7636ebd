"""Layers that carry a state from one token to the next."""

from typing import Any

from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def causal_conv1d(*arguments: Any) -> Launch:
    *tensors, activation, accepted = arguments
    return native.launch("causal_conv1d", *tensors, accepted, ACTIVATIONS.index(activation))


def gated_delta_rule(*tensors: Spec | None) -> Launch:
    return native.launch("gated_delta_rule", *tensors)
