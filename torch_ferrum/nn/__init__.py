"""`torch.nn` modules over the ops."""

from torch_ferrum.nn.attention import ExpandedPrompts, KVCache, PagedAttention, PagedBatch, Queries, SharedPrefixes
from torch_ferrum.nn.embedding import Embedding
from torch_ferrum.nn.experts import Experts, MixtureOfExperts, SigmoidMixtureOfExperts
from torch_ferrum.nn.latent import LatentAttention, LatentCache
from torch_ferrum.nn.linear import GatedMLP, Linear
from torch_ferrum.nn.norm import LayerNorm, RMSNorm
from torch_ferrum.nn.quantized import QuantizedEmbedding, QuantizedLinear, StackedLinear
from torch_ferrum.nn.recurrent import GatedDeltaNet, RecurrentState

__all__ = [
    "Embedding",
    "ExpandedPrompts",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "KVCache",
    "LatentAttention",
    "LatentCache",
    "LayerNorm",
    "Linear",
    "MixtureOfExperts",
    "PagedAttention",
    "PagedBatch",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "Queries",
    "RMSNorm",
    "RecurrentState",
    "SharedPrefixes",
    "SigmoidMixtureOfExperts",
    "StackedLinear",
]
