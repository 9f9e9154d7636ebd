"""Token embeddings."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops


class Embedding(torch.nn.Embedding):
    """A table with one row per id."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # there, `normal_` would import torch's compiler, which takes most of a second
            super().reset_parameters()

    def forward(self, ids: Tensor) -> Tensor:
        return ops.embedding_lookup(self.weight, ids)
