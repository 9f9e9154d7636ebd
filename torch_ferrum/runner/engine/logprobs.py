"""The model's own log-probabilities, before any penalty, temperature or filter, in float32."""

import math
from dataclasses import dataclass, field

import torch
from numpy import ndarray
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import bucket

TopLogprobs = dict[int, float]
"""The likeliest token ids at one position, best first."""

_GROUP_TOKENS = 128


def top_width(counts: list[int], vocabulary: int) -> int:
    """How many of the best tokens a step finds, to serve all these counts with few captures."""
    return min(bucket(max(counts)), vocabulary) if any(counts) else 0


def as_indices(tokens: Tensor, vocabulary: int) -> Tensor:
    """A column that torch's own ops may index with. A token can be -1, and anything while kernels only compile."""
    return tokens[:, None].clamp(0, vocabulary - 1)


def log_probabilities(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """`[rows, 1 + top]` twice: the log-probabilities of each row's token and of its `top` best, and their ids."""
    ids = as_indices(tokens, logits.shape[1])
    if top:
        ids = torch.cat([ids, _best_ids(logits, top)], 1)
    return logits.gather(1, ids) - ops.logsumexp(logits)[:, None], ids


def _best_ids(logits: Tensor, count: int) -> Tensor:
    """Best first. They lie in the `count` groups with the largest maxima, and `topk` is slow on a whole vocabulary."""
    rows, vocabulary = logits.shape
    if count == 1:
        return as_indices(ops.argmax(logits), vocabulary)
    size = math.gcd(vocabulary, _GROUP_TOKENS)
    if size == 1 or 4 * count * size > vocabulary:
        return _best_places(logits, count)
    groups = logits.view(rows, -1, size)
    maxima = groups.amax(2)
    chosen = (
        _best_places(maxima, count).sort().values if is_batch_invariant() else maxima.topk(count, sorted=False).indices
    )
    places = _best_places(groups.gather(1, chosen[:, :, None].expand(-1, -1, size)).flatten(1), count)
    return torch.add(places % size, chosen.gather(1, places // size), alpha=size)


def _best_places(values: Tensor, count: int) -> Tensor:
    """`topk` orders ties by the count, which the neighbours in a batch may raise."""
    if is_batch_invariant():
        return values.sort(descending=True, stable=True).indices[:, :count]
    return values.topk(count).indices


@dataclass(slots=True)
class Logprobs:
    """Those of a run of tokens, on the host."""

    top: int | None = None
    """How many of the best tokens to keep at each position. With None, nothing is kept at all."""
    chosen: list[float] = field(default_factory=list)
    best: list[TopLogprobs] = field(default_factory=list)

    def write(self, start: int, values: ndarray, ids: ndarray) -> None:
        """Takes rows of `log_probabilities`. Positions that are computed again are overwritten."""
        assert self.top is not None
        rows, where, end = values.tolist(), slice(start, start + len(values)), 1 + self.top
        self.chosen[where] = [row[0] for row in rows]
        self.best[where] = [
            dict(zip(best[1:end], row[1:end], strict=True)) for best, row in zip(ids.tolist(), rows, strict=True)
        ]

    def between(self, start: int, end: int) -> tuple[list[float] | None, list[TopLogprobs] | None]:
        return (None, None) if self.top is None else (self.chosen[start:end], self.best[start:end])
