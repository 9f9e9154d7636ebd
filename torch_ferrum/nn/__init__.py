"""`torch.nn` modules over the ops."""

from torch_ferrum.nn.attention import KVCache, PagedAttention, PagedBatch, Queries
from torch_ferrum.nn.embedding import Embedding
from torch_ferrum.nn.linear import GatedMLP, Linear
from torch_ferrum.nn.norm import LayerNorm, RMSNorm

__all__ = [
    "Embedding",
    "GatedMLP",
    "KVCache",
    "LayerNorm",
    "Linear",
    "PagedAttention",
    "PagedBatch",
    "Queries",
    "RMSNorm",
]
