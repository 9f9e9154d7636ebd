"""Draws tokens on the device, with each row's own settings."""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.launch import ALIGNMENT
from torch_ferrum.ops.sampling import SEED_STEP
from torch_ferrum.runner.engine import penalties
from torch_ferrum.runner.engine.logprobs import log_probabilities, top_width
from torch_ferrum.runner.engine.penalties import Settings
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.token_masks import TokenMasks
from torch_ferrum.runner.engine.transfer import Mailbox

_MOST_COLUMNS = 9


class Mode(NamedTuple):
    """The least work that serves every row. Steps are captured for each mode."""

    settings: tuple[str, ...] = ()
    logprobs: int | None = None
    """How many of the best tokens come with log-probabilities, if any row wants those."""
    is_constrained: bool = False


class Samples(NamedTuple):
    """What a step draws, still on the device. Every field is `[draws, rows, ...]`."""

    tokens: Tensor
    """-1 where the logits held NaN."""
    logprobs: Tensor | None = None
    logprob_ids: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [field for field in self if field is not None]


def draw(logits: Tensor, settings: Settings, logprobs: int | None = None) -> Samples:
    """One token for each row."""
    if settings:
        scores, arguments = penalties.apply(logits, settings)
        tokens = ops.sample(scores, **arguments, reject_nan=True)
        penalties.note_drawn(settings, tokens)
    else:
        tokens = ops.argmax(logits, reject_nan=True)
    extras = () if logprobs is None else log_probabilities(logits, tokens, logprobs)
    return Samples(*(field[None] for field in (tokens, *extras)))


def advanced(settings: Settings, draws: Tensor) -> Settings:
    """With counters of their own, as they will be after some more draws."""
    steps = {"seeds": SEED_STEP, "tokens_owed": -1}
    return settings | {name: settings[name] + draws.long() * step for name, step in steps.items() if name in settings}


class Sampler:
    """Keeps the settings of the rows at fixed addresses, where captured steps find them."""

    def __init__(self, max_rows: int, vocabulary: int, device: torch.device) -> None:
        self.mode = Mode()
        self.settings: Settings = {}
        self._shape, self._device = (max_rows, vocabulary), device
        self._mailbox = Mailbox(_MOST_COLUMNS * (8 * max_rows + ALIGNMENT), device)
        self._tables: dict[str, Tensor] = {}
        self._masks: TokenMasks | None = None

    def prepare(self, requests: list[Request], rows: int, kept: int, moved_from: Tensor | None = None) -> None:
        """Gives the first of `rows` rows to `requests`. The first `kept` were there, or in the rows `moved_from`."""
        needs = frozenset().union(*{request.needs for request in requests})
        former, self.settings = self.settings, {}
        if needs - {"logprobs"}:
            columns = _columns(requests, rows, needs, self._shape[1])
            self.settings.update(zip(columns, self._mailbox.send(*columns.values()), strict=True))
        for name in penalties.TABLES:
            if name in needs:
                self.settings[name] = self._table(name, requests, kept, moved_from, name in former)[:rows]
        self._masks = self._masks or (TokenMasks(*self._shape, self._device) if "mask" in needs else None)
        tops = [request.params.logprobs or 0 for request in requests] if "logprobs" in needs else []
        self.mode = Mode(tuple(self.settings), top_width(tops, self._shape[1]) if tops else None, "mask" in needs)

    def send_masks(self, requests: list[Request]) -> None:
        """Must come before each draw in a constrained mode, once the host has all tokens of the requests."""
        assert self._masks
        self._masks.send([None if each.finish_reason else each.constraint for each in requests])

    def draw(self, logits: Tensor) -> Samples:
        mask = {"mask": self._masks.unpack(*logits.shape)} if self._masks and self.mode.is_constrained else {}
        return draw(logits, self.settings | mask, self.mode.logprobs)

    def _table(self, name: str, requests: list[Request], kept: int, moved: Tensor | None, was_used: bool) -> Tensor:
        dtype, entries = penalties.TABLES[name]
        if name not in self._tables:
            self._tables[name] = torch.zeros(self._shape, dtype=dtype, device=self._device)
        table = self._tables[name]
        if not was_used:
            table[:kept].zero_()
        elif moved is not None:
            table[: len(moved)] = table[moved]
        if joined := requests[kept:]:
            penalties.fill(
                table[kept : len(requests)], [entries(each) if name in each.needs else {} for each in joined]
            )
        return table


def _columns(requests: list[Request], rows: int, needs: frozenset[str], vocabulary: int) -> dict[str, numpy.ndarray]:
    def column(values: list, dtype: type = numpy.float32, padding: int = 0) -> numpy.ndarray:
        return numpy.array(values + [padding] * (rows - len(values)), dtype)

    params = [request.params for request in requests]
    # A seed depends only on the number of tokens drawn, whatever batches and preemptions came between.
    seeds = [(each.seed + SEED_STEP * (each.length - each.prompt_length)) % 2**64 for each in requests]
    columns = {
        "seeds": column(seeds, numpy.uint64).view(numpy.int64),
        "temperature": column([each.temperature for each in params]),
        "top_k": column([min(max(each.top_k or 0, 0), vocabulary) for each in params], numpy.int32),
        "top_p": column([each.top_p for each in params], padding=1),
        "min_p": column([each.min_p for each in params]),
    }
    if "seen" in needs:
        columns["repetition_penalty"] = column([each.repetition_penalty for each in params], padding=1)
    if "counts" in needs:
        columns["presence_penalty"] = column([each.presence_penalty for each in params])
        columns["frequency_penalty"] = column([each.frequency_penalty for each in params])
    if "stops" in needs:
        ends = [min(each.prompt_length + each.params.min_new_tokens, each.max_length) for each in requests]
        columns["tokens_owed"] = column(
            [end - each.length for end, each in zip(ends, requests, strict=True)], numpy.int64
        )
    return columns
