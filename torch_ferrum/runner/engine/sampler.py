"""Draws tokens on the device, with each row's own settings."""

import enum
import functools

import numpy
import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.launch import ALIGNMENT
from torch_ferrum.ops.sampling import SEED_STEP
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.transfer import Mailbox, upload


class Mode(enum.Enum):
    """The least work that serves every row."""

    GREEDY = enum.auto()
    RANDOM = enum.auto()
    PENALIZED = enum.auto()


class Sampler:
    def __init__(self, max_rows: int, vocabulary: int, device: torch.device) -> None:
        self.mode = Mode.GREEDY
        self._shape, self._device = (max_rows, vocabulary), device
        self._mailbox = Mailbox(6 * (8 * max_rows + ALIGNMENT), device)
        self._settings: list[Tensor] = []

    @functools.cached_property
    def _seen(self) -> Tensor:
        return torch.zeros(self._shape, dtype=torch.bool, device=self._device)

    def prepare(self, requests: list[Request], rows: int, kept: int, moved_from: Tensor | None = None) -> None:
        """Gives the first of `rows` rows to `requests`. The first `kept` were there, or in the rows `moved_from`."""
        options = [request.params for request in requests]
        penalized = any(each.repetition_penalty != 1 for each in options)
        random = any(each.temperature for each in options)
        self.mode = Mode.PENALIZED if penalized else Mode.RANDOM if random else Mode.GREEDY
        if self.mode is Mode.GREEDY:
            return

        def column(values: list, dtype: type, padding: int) -> numpy.ndarray:
            return numpy.array(values + [padding] * (rows - len(values)), dtype)

        # A seed depends only on the number of tokens drawn, whatever batches and evictions came between.
        seeds = [(each.seed + SEED_STEP * (each.length - each.prompt_length)) % 2**64 for each in requests]
        self._settings = self._mailbox.send(
            column(seeds, numpy.uint64, 0).view(numpy.int64),
            column([each.temperature for each in options], numpy.float32, 0),
            column([min(each.top_k, self._shape[1]) for each in options], numpy.int32, 0),
            column([each.top_p for each in options], numpy.float32, 1),
            column([each.min_p for each in options], numpy.float32, 0),
            column([each.repetition_penalty for each in options], numpy.float32, 1),
        )
        if penalized:
            self._track_seen(requests, kept, moved_from)

    def _track_seen(self, requests: list[Request], kept: int, moved_from: Tensor | None) -> None:
        seen = self._seen
        if moved_from is not None:
            seen[: len(moved_from)] = seen[moved_from]
        for row, request in enumerate(requests[kept:], kept):
            seen[row].zero_().index_fill_(0, upload(request.tokens, self._device), True)

    def draw(self, logits: Tensor) -> Tensor:
        """A token for each row. Only `sample` gives -1 for NaN logits."""
        if self.mode is Mode.GREEDY:
            return ops.argmax(logits)
        if self.mode is Mode.RANDOM:
            return ops.sample(logits, *self._settings[:-1])
        return ops.sample(logits, *self._settings, self._seen[: len(logits)])  # type: ignore[call-arg]
