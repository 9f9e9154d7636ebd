"""Token embeddings."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops


class Embedding(torch.nn.Embedding):
    """A table with one row per id."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.embedding_lookup(self.weight, ids)
