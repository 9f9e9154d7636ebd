"""Fast, proven inference kernels for PyTorch. Importing this package registers `torch.ops.ferrum`."""

from typing import TYPE_CHECKING, Any

from torch_ferrum import memory as memory
from torch_ferrum import nn as nn
from torch_ferrum.ops import *  # noqa: F403

if TYPE_CHECKING:
    from torch_ferrum.runner import LLM as LLM

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch_ferrum.runner import LLM  # imports transformers, which takes seconds

    return LLM
