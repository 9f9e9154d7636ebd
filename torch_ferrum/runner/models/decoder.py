"""One decoder for every family. Its modules are named as in transformers' checkpoints."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_ferrum import interrupts, nn, ops
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.layers import Cache, Layer


class Decoder(torch.nn.Module):
    """Starts with weights that have only shapes, so that a checkpoint can be checked before any memory is taken."""

    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype, cache: str | None = None) -> None:
        super().__init__()
        self.shape, self.device, self.dtype = shape, device, dtype
        self.cache_dtype = torch.int8 if cache == "int8" else dtype
        with interrupts.under(torch.device("meta")):
            self._add_modules(shape)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.LatentAttention):
                module.constant_weight = True
        self.tie_weights()

    def _add_modules(self, shape: Architecture) -> None:
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = torch.nn.ModuleList(shape.layer(shape.of_layer(at), at) for at in range(len(shape.windows)))
        self.norm = shape.layer.stream_norm(shape)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def tie_weights(self) -> None:
        if self.shape.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(
        self, ids: Tensor, batches: Sequence[nn.PagedBatch], caches: Sequence[Cache], rows: Tensor | None = None
    ) -> Tensor:
        """The last hidden state of each token of `ids`, or only of those at `rows`. Each layer has a batch."""
        x = self.embed_tokens(ids)
        for at, (layer, batch, cache) in enumerate(zip(self.layers, batches, caches, strict=True), 1):
            x = layer(x, batch, cache, rows if at == len(caches) else None)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden, self.norm)
        return ops.softcap(logits, self.shape.logit_softcap) if self.shape.logit_softcap else logits

    @property
    def blocks(self) -> list[Layer]:
        """`layers`, with their type."""
        return cast(list[Layer], list(self.layers))

    def weights(self) -> dict[str, Tensor]:
        """Parameters and packed buffers in the order of their modules. A tied weight comes once."""
        state = self.state_dict(keep_vars=True)
        if self.shape.tied:
            del state["lm_head.weight"]
        return {name: each for name, each in state.items() if name.endswith(".weight") or isinstance(each, Parameter)}

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights().values())
