"""The `torch.compile` back end: it rewrites aten graphs into ferrum ops, and leaves the rest to Inductor."""

from torch_ferrum.compile.backend import backend
from torch_ferrum.compile.schedule import Schedule, explain

__all__ = ["Schedule", "backend", "explain"]
