"""Fast, proven inference kernels for PyTorch. Importing this package registers `torch.ops.ferrum`."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_ferrum import collector

with collector.paused():
    from torch_ferrum import flash_attn as flash_attn
    from torch_ferrum import memory as memory
    from torch_ferrum import nn as nn
    from torch_ferrum.invariance import batch_invariant as batch_invariant
    from torch_ferrum.ops import *  # noqa: F403

if TYPE_CHECKING:
    from torch_ferrum.compile import explain as explain
    from torch_ferrum.nn.acceleration import accelerate as accelerate
    from torch_ferrum.runner import LLM as LLM

__version__ = "0.1.0"


# These import transformers or Inductor, which takes seconds.
_ON_FIRST_USE = {"LLM": "runner", "accelerate": "nn.acceleration", "explain": "compile"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
