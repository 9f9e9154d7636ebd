"""Proposes draft tokens, verifies them in one pass over the weights and accepts them, all on the device.

The model draws each position with the seed that plain decoding would use, and a draft token counts only if it equals
that draw. So drafts change the speed, and neither the tokens nor their distribution.

The host queues a step before it knows how many tokens the last one accepted. It writes the metadata as if there had
been none, and the device shifts each row by its count.

A recurrent state cannot be rewound. So the pass leaves the states alone, and their updates run again once it is known
how many tokens count.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
from numpy import int32, ndarray
from torch import Tensor

from torch_ferrum.launch import bucket
from torch_ferrum.nn.attention import StateUpdate
from torch_ferrum.runner.constraints import Constraint
from torch_ferrum.runner.engine import metadata, penalties
from torch_ferrum.runner.engine.executor import Executor, run_model
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, holds_states
from torch_ferrum.runner.engine.metadata import Batch
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.sampler import Samples, advanced, draw
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.token_masks import TokenMasks
from torch_ferrum.runner.engine.transfer import Download
from torch_ferrum.runner.models.predictor import MultiTokenPredictor

ROW_TOKENS = 16
"""The most tokens that a step verifies for one request: its last, and the draft tokens after it."""
REJECTED = -2
"""Stands for what was drawn after a wrong draft token."""


class Drafts(NamedTuple):
    counts: list[int]
    """The draft tokens to verify for each request. With a draft model, they are all the same."""
    forecasts: list[list[int]]
    """Without a draft model, the tokens expected after each request's `length`, enough for two steps."""


class _Layout(NamedTuple):
    """Which of a step's tokens belong to which row."""

    owners: Tensor
    """`[tokens]`: the row."""
    offsets: Tensor
    """`[tokens]`: how many of the row's tokens come before."""
    places: Tensor
    """`[rows, ROW_TOKENS]`: the row's tokens, with its last repeated to the end."""
    present: Tensor
    """`[rows, ROW_TOKENS]`: 1 for each token that the row has."""
    forecasts: Tensor
    """`[rows, 2 * ROW_TOKENS]`, from the position of the row's last token that the host has counted."""


def _prepare_layout(drafts: Drafts, tokens: int, rows: int) -> list[ndarray]:
    counts, columns = numpy.zeros((rows, 1), int32), numpy.arange(ROW_TOKENS, dtype=int32)
    counts[: len(drafts.counts), 0] = numpy.add(drafts.counts, 1)
    present = columns < counts
    places = (counts.cumsum(0, dtype=int32) - counts + numpy.minimum(columns, counts - 1)).astype(int32)
    owners, offsets = numpy.zeros((2, tokens), int32)
    owners[: counts.sum()], offsets[: counts.sum()] = present.nonzero()
    forecasts = numpy.zeros((rows, 2 * ROW_TOKENS), int32)
    for row, forecast in zip(forecasts, drafts.forecasts, strict=False):
        row[1 : 1 + len(forecast)] = forecast[: len(row) - 1]
    return [owners, offsets, places, present.astype(int32), forecasts]


class Verifier:
    def __init__(self, executor: Executor, pace: Pace) -> None:
        self._executor, self._pace = executor, pace
        self._accepted = torch.zeros_like(executor.latest, dtype=torch.int32)
        self._none_accepted = torch.zeros_like(self._accepted)
        self._draft_has_states = bool(executor.draft_memory and holds_states(executor.draft_memory.model))
        self._has_states = self._draft_has_states or holds_states(executor.memory.model)

    @functools.cached_property
    def _handover(self) -> tuple[Tensor, Tensor, TokenMasks]:
        """The ids, hidden states and masks that pass between the captures of a step with constraints."""
        model, tokens = self._executor.memory.model, bucket(self._pace.verified_tokens)
        ids = torch.zeros(tokens, dtype=torch.int64, device=model.device)
        hidden = torch.empty(tokens, model.shape.width, dtype=model.dtype, device=model.device)
        return ids, hidden, TokenMasks(tokens, model.shape.vocabulary, model.device)

    def run(
        self, requests: list[Request], drafts: Drafts, follows_drafts: bool, catch_up: Callable[[], None]
    ) -> Samples:
        """Queues a step. With `follows_drafts`, the host has yet to count the tokens of the step before.

        If masks are needed, it calls `catch_up`, which must give the requests the tokens of all earlier steps.
        """
        step = Step(requests, [count + 1 for count in drafts.counts])
        tokens, rows = self._pace.padded(sum(step.counts)), bucket(len(requests))
        longest = max(request.cached for request in requests) + 2 * ROW_TOKENS
        width = metadata.table_width(min(longest, self._executor.memory.model.shape.context))
        _, _, *batch = metadata.prepare_prefill(step, tokens, rows, width)
        inputs = self._executor.upload(requests, rows, [*batch, *_prepare_layout(drafts, tokens, rows)])
        if not follows_drafts:
            self._accepted.zero_()
        passes = drafts.counts[0] if self._executor.draft_memory else 0
        sequences, layout = Batch(*inputs[: len(batch)]), _Layout(*inputs[len(batch) :])
        key, replay = (passes, tokens, rows, width, self._executor.sampler.mode), self._executor.replay
        for row, request in enumerate(requests):
            request.row = row
        if not self._executor.sampler.mode.is_constrained:
            return replay(("verify", key), functools.partial(self._verify, passes, sequences, layout))

        all_ids, all_hidden, masks = self._handover
        ids, hidden = all_ids[:tokens], all_hidden[:tokens]
        replay(("propose", key), lambda: ids.copy_(self._propose(passes, self._shifted(sequences, layout), layout)))
        proposed = Download([ids])
        if self._has_states:  # what the updates read lasts only as long as one capture
            catch_up()
            masks.send(_constraints_of_tokens(step, *proposed.wait()))
            return replay(("check", key), lambda: self._check(ids, self._shifted(sequences, layout), layout, masks))
        replay(
            ("check", key),
            lambda: hidden.copy_(run_model(self._executor.memory, ids, self._shifted(sequences, layout))),
        )
        catch_up()
        masks.send(_constraints_of_tokens(step, *proposed.wait()))
        return replay(("accept", key), lambda: self._accept(ids, hidden, layout, masks))

    def _verify(self, draft_passes: int, batch: Batch, layout: _Layout) -> Samples:
        batch = self._shifted(batch, layout)
        return self._check(self._propose(draft_passes, batch, layout), batch, layout)

    def _check(self, ids: Tensor, batch: Batch, layout: _Layout, masks: TokenMasks | None = None) -> Samples:
        updates: list[StateUpdate] = []
        accepted, none = self._accepted[: len(layout.places)], self._none_accepted[: len(layout.places)]

        def put_off(update: StateUpdate) -> Tensor:
            updates.append(update)
            return update(none)

        hidden = run_model(self._executor.memory, ids, batch, advance=put_off)
        samples = self._accept(ids, hidden, layout, masks)
        for update in updates:
            update(accepted)
        if self._draft_has_states:
            self._executor.follow(ids, hidden, batch, lambda update: update(accepted))
        return samples

    def _shifted(self, batch: Batch, layout: _Layout) -> Batch:
        assert batch.positions is not None
        assert batch.slots is not None
        owners, shifts = layout.owners, self._accepted[: len(layout.places)]
        positions = batch.positions + shifts[owners]
        pages = batch.block_tables[:, owners, positions // PAGE_SIZE]
        slots = torch.add(positions % PAGE_SIZE, pages, alpha=PAGE_SIZE)
        slots = slots.masked_fill(batch.slots[:, : len(owners)] < 0, -1)
        return batch._replace(seq_lens=batch.seq_lens + shifts, positions=positions, slots=slots)

    def _propose(self, draft_passes: int, batch: Batch, layout: _Layout) -> Tensor:
        """The step's ids: each row's last token, and its draft tokens."""
        owners, offsets, places, present, forecasts = layout
        shifts = self._accepted[: len(places)]
        if draft_passes:
            return self._ask_draft_model(draft_passes, batch, shifts, present[:, 0])[owners, offsets]
        return torch.where(offsets == 0, self._executor.latest[owners], forecasts[owners, shifts[owners] + offsets])

    def _accept(self, ids: Tensor, hidden: Tensor, layout: _Layout, masks: TokenMasks | None = None) -> Samples:
        executor, (owners, offsets, places, present, _) = self._executor, layout
        shifts = self._accepted[: len(places)]
        if settings := {name: each[owners] for name, each in executor.sampler.settings.items()}:
            settings = advanced(settings, shifts[owners] + offsets)
        if histories := [name for name in penalties.HISTORIES if name in settings]:
            earlier = places[owners].minimum(places[owners, offsets][:, None])
            penalties.note_drafts(settings, ids[earlier], offsets)
        logits = executor.memory.model.logits(hidden)
        settings |= {"mask": masks.unpack(*logits.shape)} if masks else {}
        drawn = draw(logits, settings, executor.sampler.mode.logprobs)

        by_row = Samples(*(field[0][places.T] for field in drawn.tensors))
        kept = present.T.clone()
        kept[1:] *= ids[places.T[1:]] == by_row.tokens[:-1]
        kept = kept.cumprod(0)
        shifts.copy_(kept.sum(0))
        last = places[:, 0] + (shifts - 1).clamp(min=0)
        executor.keep(drawn.tokens[0][last])
        for name in histories:
            executor.sampler.settings[name].copy_(settings[name][last])
        return by_row._replace(tokens=by_row.tokens.masked_fill(kept == 0, REJECTED))

    def _ask_draft_model(self, count: int, batch: Batch, shifts: Tensor, is_real: Tensor) -> Tensor:
        """Each row's last token and `count` more. The draft shares the seeds, so it tends to draw as the model does."""
        executor = self._executor
        memory = executor.draft_memory
        assert memory
        draft = memory.model
        size = min(draft.shape.vocabulary, executor.memory.model.shape.vocabulary)
        settings = advanced(executor.sampler.settings, shifts)
        settings |= {name: settings[name][:, :size].clone() for name in penalties.TABLES if name in settings}
        ids, hidden = [executor.latest[: len(shifts)]], None
        before = [] if isinstance(draft, MultiTokenPredictor) else [(s, s[batch.state_slots]) for s in memory.states]
        # A last pass only caches its token, in case all are accepted. With states, `follow` does that later.
        for ahead in range(count, 0 if self._draft_has_states else -1, -1):
            single = Batch(batch.block_tables, batch.state_slots, torch.add(batch.seq_lens, is_real, alpha=-ahead))
            if isinstance(draft, MultiTokenPredictor):
                hidden = draft.draft(ids[-1], hidden, single.for_layers(memory), memory.caches)
            else:
                hidden = executor.run_draft_model(ids[-1], single)
            if ahead:
                ids.append(draw(draft.logits(hidden)[:, :size], settings).tokens[0].clamp(min=0))
        for state, rows in before:
            state[batch.state_slots] = rows
        return torch.stack(ids, 1)


def _constraints_of_tokens(step: Step, ids: ndarray) -> list[Constraint | None]:
    """What holds the draw after each of the step's ids."""
    constraints: list[Constraint | None] = []
    for request, count in zip(*step, strict=True):
        if request.constraint and not request.finish_reason:
            drafts = ids[len(constraints) + 1 : len(constraints) + count].tolist()
            constraints += [request.constraint, *request.constraint.after_each(drafts)]
        else:
            constraints += [None] * count
    return constraints
