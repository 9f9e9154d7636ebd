"""The steps of hyper-connections."""

from typing import Any

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def inject_rms_norm(*arguments: Any) -> Launch:
    *tensors, eps = arguments
    return native.launch("inject_rms_norm", *tensors, float(eps))


def mix_streams(*tensors: Spec | None) -> Launch:
    return native.launch("mix_streams", *tensors)
