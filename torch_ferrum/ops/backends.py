"""Which back end serves which device. Each is imported on its first call."""

import functools
import importlib
import logging
from types import ModuleType

import torch

PACKAGES = {"cpu": "torch_ferrum.csrc", "cuda": "torch_ferrum.triton", "mps": "torch_ferrum.mps"}
OLDEST_CAPABILITY = (8, 0)
"""The CUDA kernels need bfloat16 and asynchronous copies."""


def objection(device: torch.device) -> str | None:
    """Why there are no kernels for this device, if so."""
    if device.type not in PACKAGES:
        return f"torch_ferrum has kernels for {', '.join(PACKAGES)}, not for {device.type}"
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    if torch.version.hip:  # ROCm's torch calls its GPUs cuda
        return "torch_ferrum has kernels for NVIDIA's GPUs, and this torch is built for ROCm"
    gpu = torch.cuda.get_device_properties(device)  # a constant to Dynamo, which traces this
    if (capability := (gpu.major, gpu.minor)) < OLDEST_CAPABILITY:
        needed, present = ("sm_{}{}".format(*each) for each in (OLDEST_CAPABILITY, capability))
        return f"torch_ferrum needs a GPU of {needed} or later, and the {gpu.name} is {present}"
    return None


def module(device: torch.device, name: str) -> ModuleType:
    """The device's planners for the op family `name`, or its `advantage`, `runtime.capture` or `runtime.device`."""
    if reason := objection(device):
        raise (RuntimeError if device.type in PACKAGES else ValueError)(reason)
    return importlib.import_module(f"{PACKAGES[device.type]}.{name}")


def best_device() -> torch.device:
    """The current CUDA GPU if it has kernels, else the CPU. Metal is untried on a Mac, so it must be asked for."""
    if torch.cuda.is_available():
        gpu = torch.device("cuda", torch.cuda.current_device())
        if not (reason := objection(gpu)):
            return gpu
        _warn_once(f"Using the CPU: {reason}.")
    return torch.device("cpu")


_warn_once = functools.cache(logging.getLogger("torch_ferrum").warning)
