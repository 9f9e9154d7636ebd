"""`torch.nn` modules over the ops."""

from torch_ferrum.nn.attention import KVCache, PagedAttention, PagedBatch, Queries
from torch_ferrum.nn.embedding import Embedding
from torch_ferrum.nn.linear import GatedMLP, Linear
from torch_ferrum.nn.norm import LayerNorm, RMSNorm
from torch_ferrum.nn.quantized import QuantizedEmbedding, QuantizedLinear, StackedLinear

__all__ = [
    "Embedding",
    "GatedMLP",
    "KVCache",
    "LayerNorm",
    "Linear",
    "PagedAttention",
    "PagedBatch",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "Queries",
    "RMSNorm",
    "StackedLinear",
]
