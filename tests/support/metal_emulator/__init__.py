"""Runs unmodified Metal shaders on CPU tensors. It replaces one function of torch, and nothing in the package."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from metal_emulator.compiler import absence
from metal_emulator.library import Library
from torch_ferrum.ops.registry import serving_cpu
from torch_ferrum.testing import Backend


@contextlib.contextmanager
def emulating():
    """In this block, `torch.mps.compile_shader` works, and ferrum's ops on CPU tensors take the Metal back end."""
    if reason := absence():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with mock.patch.object(torch._C, "_mps_compileShader", Library, create=True), serving_cpu("mps"):
        yield


BACKEND = Backend("metal_emulator", torch.device("cpu"), active=emulating)
