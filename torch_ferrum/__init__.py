"""Fast, proven inference kernels for PyTorch. Importing this package registers `torch.ops.ferrum`."""

from torch_ferrum.ops import *  # noqa: F403

__version__ = "0.1.0"
