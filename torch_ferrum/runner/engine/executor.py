"""Queues steps on the device. Tokens pass from one step to the next without a visit to the host."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.launch import ALIGNMENT, bucket
from torch_ferrum.nn.attention import Advance, take_every_token
from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine import metadata
from torch_ferrum.runner.engine.cascade import Group
from torch_ferrum.runner.engine.expansion import expanded_prompts
from torch_ferrum.runner.engine.kv_cache import PagedMemory, Window
from torch_ferrum.runner.engine.metadata import Batch
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.sampler import Sampler, Samples, advanced
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.transfer import Mailbox, is_asynchronous, upload
from torch_ferrum.runner.models.layers import only
from torch_ferrum.runner.models.predictor import MultiTokenPredictor
from torch_ferrum.same_batch import same_batch

Result = TypeVar("Result")

_INTEGERS_PER_ROW = 512  # beside its block tables; drafts take the most
_FEWEST_ROWS, _NARROWEST_TABLE = 16, 512
_MULTI_STEPS_BEFORE_CAPTURE = 16  # in a row. Such a capture takes several times as long, and saves only microseconds


class Hidden(NamedTuple):
    """What a forward pass leaves for the head: the last hidden state of each row."""

    states: Tensor
    stays_put: bool
    """Whether every step with as many rows leaves them at this address, so that the head can be captured."""
    all_states: Tensor | None = None
    """Those of every token, in a step that scores prompts."""


def run_model(
    memory: PagedMemory, ids: Tensor, batch: Batch, rows: Tensor | None = None, advance: Advance = take_every_token
) -> Tensor:
    with same_batch():
        return memory.model(ids, batch.for_layers(memory, advance), memory.caches, rows)


def _joined(passes: list[Samples]) -> Samples:
    return Samples(*map(torch.cat, zip(*(each.tensors for each in passes), strict=True)))


def _coarse(size: int, least: int) -> int:
    """`least`, times the power of four that reaches `size`."""
    return least if size <= least else _coarse(size, 4 * least)


class Executor:
    """A step is `run`, then `sample`. The host may wait for earlier tokens in between, while the device computes.

    What a step returns stays valid only until the next is queued.
    """

    def __init__(
        self,
        memory: PagedMemory,
        config: EngineConfig,
        pace: Pace,
        draft_memory: PagedMemory | None = None,
        captures: bool = True,
    ) -> None:
        """The draft model's memory has the same pools and page numbers as the model's."""
        self.memory, self.draft_memory, model, windows = memory, draft_memory, memory.model, memory.pages
        self._model, self._pace, self.captures = model, pace, captures
        rows, tokens = bucket(config.max_rows), bucket(max(config.max_tokens, pace.verified_tokens))
        per_row = (len(windows) + 1) * metadata.table_width(model.shape.context) + _INTEGERS_PER_ROW
        self._mailbox = Mailbox(4 * ((4 + len(windows)) * (tokens + ALIGNMENT) + (rows + 1) * per_row), model.device)
        self.sampler = Sampler(rows, model.shape.vocabulary, model.device)
        self.latest = torch.zeros(rows, dtype=torch.int64, device=model.device)
        """Each row's last token."""
        self._hidden = torch.empty(rows, model.shape.width, dtype=model.dtype, device=model.device)
        self._streak: dict[Hashable, int] = {}  # how often the latest multi-step has come in a row
        self.only_captures = False
        """If set, steps are captured and do not run."""
        self._captured: dict[Hashable, ops.Captured[Any]] = {}
        self._decoding: tuple | None = None  # the batch whose metadata is on the device
        self._inputs: Sequence[Tensor] = ()

    def grow(self, pages: Mapping[Window, int], slots: int = 1) -> None:
        if self.memory.moves:
            self.forget_captures()
        for memory in filter(None, (self.memory, self.draft_memory)):
            memory.grow(pages, slots)

    def forget_captures(self) -> None:
        self._captured.clear()

    def run(self, step: Step, groups: list[Group] | None = None) -> Hidden:
        """Queues the forward pass of a step that draws one token for each request. `groups` share prefixes."""
        if groups:
            return self._run_cascade(step, groups)
        return self._run_decode(step) if step.only_decodes else self._run_prefill(step)

    def run_shifted(self, step: Step, shifts: Tensor) -> Hidden:
        """One decode pass, for rows that are `shifts` tokens further than the host knows. The counts include those."""
        rows, _ = shape = self._prepare_decode(step)
        _, _, lengths, _ = self._inputs
        lengths[:, :rows] += shifts[:rows]
        for name, setting in advanced(self.sampler.settings, shifts[:rows]).items():
            self.sampler.settings[name].copy_(setting)
        return self._replay_decode(shape)

    def run_scoring(self, step: Step) -> Hidden:
        """Like `run` for a step with prompts, and keeps every token's hidden state."""
        return self._run_prefill(step, keeps_all=True)

    def sample(self, hidden: Hidden) -> Samples:
        """Queues the head and the sampler."""
        sample = functools.partial(self._sample, hidden.states)
        return self.replay(("sample", len(hidden.states), self.sampler.mode), sample) if hidden.stays_put else sample()

    def run_multi_step(self, step: Step) -> Samples:
        """Queues several decode passes with their sampling."""
        shape, passes = self._prepare_decode(step), step.counts[0]
        key = ("multi-step", passes, shape, self.sampler.mode)
        self._streak = {key: self._streak.get(key, 0) + 1}
        if key in self._captured or self._streak[key] > _MULTI_STEPS_BEFORE_CAPTURE:
            return self.replay(key, functools.partial(self._multi_step, passes, *self._inputs))
        drawn = (self.sample(self._replay_decode(shape)) for _ in range(passes))
        return _joined([Samples(*map(torch.clone, each.tensors)) for each in drawn])

    def upload(self, requests: list[Request], rows: int, arrays: Sequence[numpy.ndarray]) -> Sequence[Tensor]:
        """Moves what the device holds for each request to its new row, and sends the step's metadata."""
        self._decoding = None
        former = [request.row for request in requests if request.row is not None]
        moved_from = None
        if former != list(range(len(former))):
            moved_from = upload(former, self._model.device)
            self.latest[: len(former)] = self.latest[moved_from]
        self.sampler.prepare(requests, rows, len(former), moved_from)
        return self._mailbox.send(*arrays)

    def replay(self, key: Hashable, function: Callable[[], Result]) -> Result:
        """Captures `function` the first time that `key` comes."""
        if not self.captures:
            return function()
        if key not in self._captured:
            other = next(iter(self._captured.values()), None)
            self._captured[key] = ops.capture(function, device=self._model.device, share_memory_with=other, borrow=True)
        return self._captured[key].outputs if self.only_captures else self._captured[key].replay()

    def keep(self, tokens: Tensor) -> None:
        """The next step is queued before the host can see a -1, and must find a real token."""
        torch.clamp(tokens, min=0, out=self.latest[: len(tokens)])

    def run_draft_model(
        self, ids: Tensor, batch: Batch, rows: Tensor | None = None, advance: Advance = take_every_token
    ) -> Tensor:
        assert self.draft_memory
        if (size := self.draft_memory.model.shape.vocabulary) < self._model.shape.vocabulary:
            ids = ids.clamp(max=size - 1)  # the rest is padding
        return run_model(self.draft_memory, ids, batch, rows, advance)

    def follow(self, ids: Tensor, hidden: Tensor, batch: Batch, advance: Advance = take_every_token) -> None:
        """Takes the draft model through tokens for which the model gave `hidden`."""
        memory = self.draft_memory
        assert memory
        if isinstance(memory.model, MultiTokenPredictor):
            memory.model.follow(ids, hidden, batch.for_layers(memory, advance), memory.caches)
        else:
            self.run_draft_model(ids, batch, advance=advance)

    def _prepare_decode(self, step: Step) -> tuple[int, int]:
        """Uploads only if the batch or its pages have changed. Returns the padded rows and the table's width."""
        requests = step.requests
        rows = self._pace.padded(len(requests))
        width = metadata.table_width(max(request.cached + count for request, count in zip(*step, strict=True)))
        batch = (requests, width, sum(len(table.pages) for request in requests for table in request.tables))
        if batch != self._decoding:
            arrays = metadata.prepare_decode(requests, rows, width, self._pace.decode_steps)
            self._inputs = self.upload(requests, rows, arrays)
            self._decoding = batch
        return rows, width

    def _run_decode(self, step: Step) -> Hidden:
        return self._replay_decode(self._prepare_decode(step))

    def _replay_decode(self, shape: tuple[int, int]) -> Hidden:
        return Hidden(self.replay(("decode", shape), functools.partial(self._decode, *self._inputs)), True)

    def _run_prefill(self, step: Step, keeps_all: bool = False) -> Hidden:
        tokens, rows = sum(step.counts), len(step.requests)
        width = metadata.table_width(max(request.cached + count for request, count in zip(*step, strict=True)))
        expanded = None if self.only_captures else expanded_prompts(step, self.memory)
        is_captured = tokens <= self._pace.captured_tokens and not expanded
        if is_captured:
            tokens, rows, width = self._captured_shape(tokens, rows, width)
        drawn = rows if keeps_all else min(rows, self._pace.padded(len(step.requests)))
        ids, last, *fields = self.upload(step.requests, drawn, metadata.prepare_prefill(step, tokens, rows, width))
        batch = Batch(*fields)._replace(expanded=expanded)
        if decoding := sum(request.row is not None for request in step.requests):
            ids[:decoding] = self.latest[:decoding]
        if keeps_all:  # its head stays uncaptured, as another replay could overwrite the states
            forward = functools.partial(self._forward, ids, batch)
            states = self.replay(("scoring", tokens, rows, width), forward) if is_captured else forward()
            return Hidden(states[last], False, states)
        hidden = self._run_ragged(ids, batch, last, ("prefill", tokens, rows, width) if is_captured else None)
        return hidden._replace(states=hidden.states[:drawn])

    def _run_cascade(self, step: Step, groups: list[Group]) -> Hidden:
        tokens, rows = sum(step.counts), len(step.requests)
        width = metadata.table_width(max(request.cached + count for request, count in zip(*step, strict=True)))
        is_captured = tokens <= self._pace.captured_tokens
        if is_captured and step.only_decodes:
            tokens = rows = self._pace.padded(rows)
        elif is_captured:
            tokens, rows, width = self._captured_shape(tokens, rows, width)
        arrays = metadata.prepare_cascade(step, groups, [*self.memory.pages].index(None), tokens, rows, width)
        ids, last, *fields = self.upload(step.requests, rows, arrays)
        if decoding := sum(request.row is not None for request in step.requests):
            ids[last[:decoding]] = self.latest[:decoding].to(ids.dtype)
        shape = ("cascade", *(array.shape for array in arrays))
        return self._run_ragged(ids, Batch(*fields), last, shape if is_captured else None)

    def _run_ragged(self, ids: Tensor, batch: Batch, last: Tensor, capture: Hashable | None) -> Hidden:
        if capture is None:
            return Hidden(self._forward(ids, batch, last), False)
        return Hidden(self.replay(capture, lambda: self._put(self._forward(ids, batch, last))), True)

    def _captured_shape(self, tokens: int, rows: int, width: int) -> tuple[int, int, int]:
        """Only idle tokens cost time, so rows and widths come in few sizes."""
        has_prompt, tokens = tokens > rows, self._pace.padded(tokens)
        if rows > 1:
            rows = max(min(_coarse(rows, _FEWEST_ROWS), bucket(tokens) // 2, len(self.latest)), bucket(rows))
        if has_prompt:  # with a row for each token, attention would read a prompt's keys anew for each
            rows = min(rows, tokens - 1)
        return tokens, rows, min(_coarse(width, _NARROWEST_TABLE), metadata.table_width(self._model.shape.context))

    def _forward(self, ids: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        if self.draft_memory and isinstance(self.draft_memory.model, MultiTokenPredictor):
            self.follow(ids, hidden := run_model(self.memory, ids, batch), batch)
            return only(rows, hidden)
        if self.draft_memory:  # so that it never has to catch up
            self.run_draft_model(ids, batch, rows)
        return run_model(self.memory, ids, batch, rows)

    def _put(self, hidden: Tensor) -> Tensor:
        ops.copy_slice(hidden, 0, self._hidden, 0, hidden.numel())
        return self._hidden[: len(hidden)]

    def _sample(self, hidden: Tensor) -> Samples:
        samples = self.sampler.draw(self._model.logits(hidden))
        self.keep(samples.tokens[0])
        return samples

    def _decode(self, tables: Tensor, slots: Tensor, lengths: Tensor, growth: Tensor) -> Tensor:
        hidden = self._forward(self.latest[: len(slots)], Batch(tables, slots, lengths[0, : len(slots)]))
        lengths.add_(growth)
        return self._put(hidden)

    def _multi_step(self, passes: int, tables: Tensor, slots: Tensor, lengths: Tensor, growth: Tensor) -> Samples:
        rows = len(slots)
        ids = self.latest[:rows]
        drawn: list[Samples] = []
        for index in range(passes):
            if drawn and not is_asynchronous(self._model.device):
                ids = ids.clamp(min=0)  # a -1 would raise; elsewhere it gives a NaN row, and so another -1
            hidden = self._forward(ids, Batch(tables, slots, lengths[index, :rows]))
            drawn.append(self.sampler.draw(self._model.logits(hidden)))
            ids = drawn[-1].tokens[0]
        self.keep(ids)
        lengths.add_(growth, alpha=passes)
        return _joined(drawn)
