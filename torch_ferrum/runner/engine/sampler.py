"""Draws tokens on the device, with each row's own settings."""

import functools
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.launch import ALIGNMENT
from torch_ferrum.ops.sampling import SEED_STEP
from torch_ferrum.runner.engine.logprobs import log_probabilities, top_width
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.transfer import Mailbox, upload


class Mode(NamedTuple):
    """The least work that serves every row. Steps are captured for each mode."""

    settings: tuple[str, ...] = ()
    logprobs: int | None = None
    """How many of the best tokens come with log-probabilities, if any row wants those."""


class Samples(NamedTuple):
    """What a step draws, still on the device. Every field is `[draws, rows, ...]`."""

    tokens: Tensor
    """-1 where the logits held NaN."""
    logprobs: Tensor | None = None
    logprob_ids: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [field for field in self if field is not None]


Settings = dict[str, Tensor]
"""The arguments of `ops.sample`, each with a value for every row. Greedy decoding has none."""


def draw(logits: Tensor, settings: Settings, logprobs: int | None = None) -> Samples:
    """One token for each row."""
    tokens = ops.sample(logits, **settings, reject_nan=True) if settings else ops.argmax(logits, reject_nan=True)
    extras = () if logprobs is None else log_probabilities(logits, tokens, logprobs)
    return Samples(*(field[None] for field in (tokens, *extras)))


class Sampler:
    """Keeps the settings of the rows at fixed addresses, where captured steps find them."""

    def __init__(self, max_rows: int, vocabulary: int, device: torch.device) -> None:
        self.mode = Mode()
        self.settings: Settings = {}
        self._shape, self._device = (max_rows, vocabulary), device
        self._mailbox = Mailbox(6 * (8 * max_rows + ALIGNMENT), device)

    @functools.cached_property
    def _seen(self) -> Tensor:
        return torch.zeros(self._shape, dtype=torch.bool, device=self._device)

    def prepare(self, requests: list[Request], rows: int, kept: int, moved_from: Tensor | None = None) -> None:
        """Gives the first of `rows` rows to `requests`. The first `kept` were there, or in the rows `moved_from`."""
        self.settings = {}
        self._prepare_settings(requests, rows, kept, moved_from)
        tops = [request.params.logprobs for request in requests if request.params.logprobs is not None]
        self.mode = Mode(tuple(self.settings), top_width(tops, self._shape[1]) if tops else None)

    def draw(self, logits: Tensor) -> Samples:
        return draw(logits, self.settings, self.mode.logprobs)

    def _prepare_settings(self, requests: list[Request], rows: int, kept: int, moved_from: Tensor | None) -> None:
        params = [request.params for request in requests]
        penalized = any(each.repetition_penalty != 1 for each in params)
        if not (penalized or any(each.temperature for each in params)):
            return

        def column(values: list, dtype: type, padding: int) -> numpy.ndarray:
            return numpy.array(values + [padding] * (rows - len(values)), dtype)

        # A seed depends only on the number of tokens drawn, whatever batches and preemptions came between.
        seeds = [(each.seed + SEED_STEP * (each.length - each.prompt_length)) % 2**64 for each in requests]
        columns = {
            "seeds": column(seeds, numpy.uint64, 0).view(numpy.int64),
            "temperature": column([each.temperature for each in params], numpy.float32, 0),
            "top_k": column([min(max(each.top_k or 0, 0), self._shape[1]) for each in params], numpy.int32, 0),
            "top_p": column([each.top_p for each in params], numpy.float32, 1),
            "min_p": column([each.min_p for each in params], numpy.float32, 0),
        }
        if penalized:
            columns["repetition_penalty"] = column([each.repetition_penalty for each in params], numpy.float32, 1)
            self.settings["seen"] = self._seen[:rows]
            self._track_seen(requests, kept, moved_from)
        self.settings.update(zip(columns, self._mailbox.send(*columns.values()), strict=True))

    def _track_seen(self, requests: list[Request], kept: int, moved_from: Tensor | None) -> None:
        seen = self._seen
        if moved_from is not None:
            seen[: len(moved_from)] = seen[moved_from]
        for row, request in enumerate(requests[kept:], kept):
            seen[row].zero_().index_fill_(0, upload(request.tokens, self._device), True)
