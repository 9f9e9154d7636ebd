"""Queues steps on the device. Tokens pass from one step to the next without a visit to the host."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.launch import ALIGNMENT, bucket
from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine import metadata
from torch_ferrum.runner.engine.kv_cache import PagedMemory
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.sampler import Mode, Sampler
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.transfer import Mailbox, is_asynchronous, upload
from torch_ferrum.runner.models.decoder import Decoder

CHECKED_TOKENS = 16
"""The most tokens in a step that checks guesses. Beyond it, a pass grows about as fast as its rows."""


class Pace(NamedTuple):
    """How to keep a device busy. The defaults suit one that computes while the host waits."""

    lead: int = 0
    """Steps that stay queued while the host reads the tokens of an earlier one."""
    decode_steps: int = 1
    """Decode passes in one captured step."""
    captured_tokens: int = 0
    """Prefill steps up to this size are padded and captured, since the host could not launch them fast enough."""
    row_bits: int = 3
    """A batch is padded until its size has this many significant bits: fewer captures for more idle rows."""

    @classmethod
    def of(cls, model: Decoder) -> "Pace":
        if not is_asynchronous(model.device):
            return cls()
        # Bursts hide the microseconds between replays, but run on after a stop. Only small models gain.
        return cls(lead=1, decode_steps=4 if model.weight_bytes < 2**32 else 1, captured_tokens=256, row_bits=1)

    def padded_rows(self, rows: int) -> int:
        unit = 1 << max(rows.bit_length() - self.row_bits, 0)
        return rows + -rows % unit


class Executor:
    def __init__(self, model: Decoder, limits: EngineConfig, pace: Pace, captures: bool = True) -> None:
        self.memory = PagedMemory(model)
        self._model, self._pace, self._captures = model, pace, captures
        rows, width = max(bucket(limits.max_rows), CHECKED_TOKENS), metadata.table_width(model.shape.context)
        integers = 3 * max(bucket(limits.chunk_tokens), CHECKED_TOKENS) + (rows + ALIGNMENT) * (
            width + pace.decode_steps + 9
        )
        self._mailbox = Mailbox(4 * integers, model.device)
        self._sampler = Sampler(rows, model.shape.vocabulary, model.device)
        self._latest = torch.zeros(rows, dtype=torch.int64, device=model.device)  # each row's last token
        self._captured: dict[Hashable, ops.Captured[Tensor]] = {}
        self._decoding: tuple | None = None  # the batch whose metadata is on the device
        self._inputs: list[Tensor] = []
        self._knows_rows = True

    def grow(self, pages: int, slots: int = 1) -> None:
        self.forget_captures()
        self.memory.grow(pages, slots)

    def forget_captures(self) -> None:
        self._captured.clear()

    def forget_rows(self) -> None:
        """The next step takes each request's state from the host, where all of its tokens must be by then."""
        self._decoding, self._knows_rows = None, False

    def run(self, step: Step) -> Tensor:
        """Queues `step`. Returns its tokens `[passes, rows]`, which the next step may overwrite; -1 for NaN logits."""
        width = metadata.table_width(max(request.cached + count for request, count in zip(*step, strict=True)))
        return self._run_decode(step, width) if step.only_decodes else self._run_prefill(step, width)

    def check(self, requests: list[Request], guesses: list[list[int]]) -> Tensor:
        """Queues each request's last token and its guess. Returns `[1, tokens]`: what is drawn after each of them."""
        pairs = list(zip(requests, guesses, strict=True))
        step = Step([request.followed_by(guess) for request, guess in pairs], [len(guess) + 1 for guess in guesses])
        draws = [request.followed_by(guess[:count]) for request, guess in pairs for count in range(len(guess) + 1)]
        tokens, rows = self._pace.padded_rows(len(draws)), bucket(len(requests))
        width = metadata.table_width(max(request.length for request in step.requests))
        self.forget_rows()
        self._sampler.prepare(draws, tokens, kept=0)
        ids, _, *batch = self._mailbox.send(*metadata.prefill_arrays(step, tokens, rows, width))
        return self._replay(("check", tokens, rows, width), functools.partial(self._prefill, ids, None, *batch))

    def _run_decode(self, step: Step, width: int) -> Tensor:
        requests, passes = step.requests, step.counts[0]
        rows = self._pace.padded_rows(len(requests))
        batch = (requests, width, sum(len(request.pages) for request in requests))
        if batch != self._decoding:
            self._seat(requests, rows)
            self._inputs = self._mailbox.send(*metadata.decode_arrays(requests, rows, width, self._pace.decode_steps))
            self._decoding = batch
        return self._replay(("decode", passes, rows, width), functools.partial(self._decode, passes, *self._inputs))

    def _run_prefill(self, step: Step, width: int) -> Tensor:
        self._decoding = None
        tokens, rows = sum(step.counts), len(step.requests)
        is_small = tokens <= self._pace.captured_tokens
        if is_small:
            tokens, rows = bucket(tokens), bucket(rows)
        decoding = self._seat(step.requests, rows)
        inputs = self._mailbox.send(*metadata.prefill_arrays(step, tokens, rows, width))
        if decoding:
            inputs[0][:decoding] = self._latest[:decoding]
        prefill = functools.partial(self._prefill, *inputs)
        return self._replay(("prefill", tokens, rows, width), prefill) if is_small else prefill()

    def _seat(self, requests: list[Request], rows: int) -> int:
        """Moves what the device holds for each request to its new row. Returns how many requests decode."""
        former = [request.row for request in requests if request.row is not None]
        moved_from = None
        if not self._knows_rows:
            last_tokens = [request.tokens[-1] for request in requests]
            self._latest[: len(requests)] = upload(last_tokens, self._model.device)
        elif former != list(range(len(former))):
            moved_from = upload(former, self._model.device)
            self._latest[: len(former)] = self._latest[moved_from]
        self._sampler.prepare(requests, rows, len(former) if self._knows_rows else 0, moved_from)
        self._knows_rows = True
        return len(former)

    def _replay(self, shape: tuple, function: Callable[[], Tensor]) -> Tensor:
        if not self._captures:
            return function()
        key = (shape, self._sampler.mode)
        if key not in self._captured:
            other = next(iter(self._captured.values()), None)
            self._captured[key] = ops.capture(function, device=self._model.device, share_memory_with=other, borrow=True)
        return self._captured[key].replay()

    def _decode(self, passes: int, table: Tensor, slots: Tensor, lengths: Tensor, growth: Tensor) -> Tensor:
        rows = len(table)
        ids = self._latest[:rows]
        drawn: list[Tensor] = []
        for index in range(passes):
            if drawn:
                ids = drawn[-1] if self._sampler.mode is Mode.GREEDY else drawn[-1].clamp(min=0)
            batch = nn.PagedBatch(self.memory.cos_sin, table, lengths[index, :rows], None, slots)
            drawn.append(self._sampler.draw(self._model(ids, batch, self.memory.caches)))
        self._keep(drawn[-1])
        lengths.add_(growth, alpha=passes)
        return torch.stack(drawn) if passes > 1 else drawn[0][None]

    def _prefill(self, ids: Tensor, rows: Tensor | None, *batch: Tensor) -> Tensor:
        logits = self._model(ids, metadata.prefill_batch(self.memory.cos_sin, *batch), self.memory.caches, rows)
        tokens = self._sampler.draw(logits)
        self._keep(tokens)
        # An overflow in the model turns a whole row into NaN, which argmax would take for token 0.
        return tokens.masked_fill(logits[:, 0].isnan(), -1)[None]

    def _keep(self, tokens: Tensor) -> None:
        """The next step is queued before the host can see a -1, and must find a real token."""
        torch.clamp(tokens, min=0, out=self._latest[: len(tokens)])
