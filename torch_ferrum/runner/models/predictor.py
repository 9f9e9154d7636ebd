"""Multi-token prediction: a layer that a checkpoint brings for drafting its own next tokens."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import Cache, CacheSpec


class LastHidden(NamedTuple):
    states: Tensor
    """`[slots, 1, width]`."""


class _Delay:
    """Gives each token the hidden state of the token before it. That is a convolution, whose slot holds the last."""

    cache_spec, rope = CacheSpec(is_paged=False), 0

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self._taps = torch.tensor([[1, 0]], dtype=dtype, device=device).repeat(width, 1)

    def empty_cache(self, count: int, page_size: int, dtype: torch.dtype) -> LastHidden:
        return LastHidden(self._taps.new_zeros(count, 1, len(self._taps)))

    def __call__(self, hidden: Tensor, batch: nn.PagedBatch, last: Tensor) -> Tensor:
        return batch.advance(functools.partial(ops.causal_conv1d, hidden, self._taps, last, *batch.sequences, "none"))


class MultiTokenPredictor(Decoder):
    """From a token and the hidden state that predicted it, predicts the next. It uses `target`'s embedding and head.

    Its keys for a position depend on no later token, so they share the target's page numbers and prefixes. At position
    0, the hidden state counts as zeros.
    """

    target: Decoder

    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype, cache: str | None = None) -> None:
        super().__init__(shape, device, dtype, cache)
        self._delay = _Delay(shape.width, device, dtype)

    @classmethod
    def shape_for(cls, target: Architecture) -> Architecture:
        """One of the target's layers with attention."""
        mixture = target.mixture and target.mixture._replace(layers=frozenset([0]))
        layers = {"windows": (None,), "layer_ropes": (0,), "recurrence": None, "mixture": mixture}
        return dataclasses.replace(target, decoder=cls, tied=False, **layers)  # type: ignore[arg-type]

    def _add_modules(self, shape: Architecture) -> None:
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (shape.layer.stream_norm(shape) for _ in "ehn")
        self.fc = nn.Linear(2 * shape.width, shape.width, bias=False)
        self.layers = torch.nn.ModuleList([shape.layer(shape, 0)])

    def attach(self, target: Decoder) -> None:
        vars(self)["target"] = target  # not as a submodule, whose weights would count as its own

    @property
    def blocks(self) -> list:
        return [*self.layers, self._delay]

    def follow(self, ids: Tensor, hidden: Tensor, batches: Sequence[nn.PagedBatch], caches: Sequence[Cache]) -> None:
        """Caches the keys and values of tokens for which the target gave `hidden`."""
        previous, layer = self._delay(self.target.norm(hidden), batches[1], *caches[1]), self.blocks[0]
        layer.mixer(self._joined(ids, previous), batches[0], caches[0], layer.input_layernorm)

    def draft(
        self, ids: Tensor, own_hidden: Tensor | None, batches: Sequence[nn.PagedBatch], caches: Sequence[Cache]
    ) -> Tensor:
        """The hidden state after one more token of each sequence. The first of a draft goes on from the target's."""
        last, (slots, *_) = cast(LastHidden, caches[1]).states, batches[1].sequences
        previous = ops.embedding_lookup(last[:, 0], slots) if own_hidden is None else self.norm(own_hidden)
        return self.blocks[0](self._joined(ids, previous), batches[0], caches[0], None)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.target.lm_head(hidden, self.norm)

    def _joined(self, ids: Tensor, previous: Tensor) -> Tensor:
        embedded = self.pre_fc_norm_embedding(self.target.embed_tokens(ids))
        return self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(previous)], 1))
