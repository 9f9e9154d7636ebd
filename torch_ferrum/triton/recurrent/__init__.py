"""Layers that carry a state from one token to the next."""

from torch_ferrum.triton.recurrent.convolution import causal_conv1d
from torch_ferrum.triton.recurrent.delta import gated_delta_rule

__all__ = ["causal_conv1d", "gated_delta_rule"]
