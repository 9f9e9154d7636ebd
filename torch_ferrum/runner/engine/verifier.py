"""Proposes draft tokens, verifies them in one pass over the weights and accepts them, all on the device.

The model draws each position with the seed that plain decoding would use, and a draft token counts only if it equals
that draw. So drafts change the speed, and neither the tokens nor their distribution.

The host queues a step before it knows how many tokens the last one accepted. It writes the metadata as if there had
been none, and the device shifts each row by its count. A plain decode step may follow in the same way.

A recurrent state cannot be rewound. So the pass leaves the states alone, and their updates run again once it is known
how many tokens count.
"""

import functools
from collections.abc import Callable

import torch
from numpy import ndarray
from torch import Tensor

from torch_ferrum.launch import bucket
from torch_ferrum.nn.attention import Advance, StateUpdate, take_every_token
from torch_ferrum.runner.constraints import Constraint
from torch_ferrum.runner.engine import metadata, penalties
from torch_ferrum.runner.engine.draft_layout import REACH, DraftLayout, Drafts, prepare_layout
from torch_ferrum.runner.engine.executor import Executor, Hidden, run_model
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, holds_states
from torch_ferrum.runner.engine.metadata import Batch
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.sampler import Samples, advanced, draw
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.token_masks import TokenMasks
from torch_ferrum.runner.engine.transfer import Download
from torch_ferrum.runner.models.predictor import MultiTokenPredictor

REJECTED = -2
"""Stands for what was drawn after a wrong draft token."""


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
        longest = max(request.cached for request in requests) + REACH
        width = metadata.table_width(min(longest, self._executor.memory.model.shape.context))
        arrays = prepare_layout(requests, drafts, tokens, rows, width)
        layout = DraftLayout(*self._executor.upload(requests, rows, arrays))
        if not follows_drafts:
            self._accepted.zero_()
        passes = drafts.counts[0] if self._executor.draft_memory else 0
        key, replay = (passes, tokens, rows, width, self._executor.sampler.mode), self._executor.replay
        for row, request in enumerate(requests):
            request.row = row
        if not self._executor.sampler.mode.is_constrained:
            return replay(("verify", key), lambda: self._check(*self._propose(passes, layout), layout))

        all_ids, all_hidden, masks = self._handover
        ids, hidden = all_ids[:tokens], all_hidden[:tokens]
        replay(("propose", key), lambda: ids.copy_(self._propose(passes, layout)[0]))
        proposed = Download([ids])
        if self._has_states:  # what the updates read lasts only as long as one capture
            catch_up()
            masks.send(_constraints_of_tokens(step, *proposed.wait()))
            return replay(("check", key), lambda: self._check(ids, self._batch(layout), layout, masks))
        replay(("check", key), lambda: hidden.copy_(self._run_model(ids, self._batch(layout), layout)))
        catch_up()
        masks.send(_constraints_of_tokens(step, *proposed.wait()))
        return replay(("accept", key), lambda: self._accept(ids, hidden, layout, masks))

    def run_without_drafts(self, requests: list[Request], pending: list[int]) -> Hidden:
        """Queues a plain decode pass behind a step that may yet give each request up to `pending` tokens."""
        return self._executor.run_shifted(Step(requests, [more + 1 for more in pending]), self._accepted)

    def _check(self, ids: Tensor, batch: Batch, layout: DraftLayout, masks: TokenMasks | None = None) -> Samples:
        updates: list[StateUpdate] = []
        accepted, none = self._accepted[: len(layout.counts)], self._none_accepted[: len(layout.counts)]

        def put_off(update: StateUpdate) -> Tensor:
            updates.append(update)
            return update(none)

        hidden = self._run_model(ids, batch, layout, put_off)
        samples = self._accept(ids, hidden, layout, masks)
        for update in updates:
            update(accepted)
        if self._draft_has_states:
            self._executor.follow(ids, hidden, batch, lambda update: update(accepted))
        return samples

    def _run_model(self, ids: Tensor, batch: Batch, layout: DraftLayout, advance: Advance = take_every_token) -> Tensor:
        if not self._has_states and len(ids) * batch.block_tables.shape[2] * PAGE_SIZE <= self._pace.reread_keys:
            batch = layout.by_token(batch)
        return run_model(self._executor.memory, ids, batch, advance=advance)

    def _batch(self, layout: DraftLayout) -> Batch:
        return layout.shifted(self._accepted[: len(layout.counts)])[1]

    def _propose(self, draft_passes: int, layout: DraftLayout) -> tuple[Tensor, Batch]:
        """The step's ids, which are each row's last token and its draft tokens, and its batch."""
        shifts, owners = self._accepted[: len(layout.counts)], layout.owners[: len(layout.offsets)]
        forecasts, batch = layout.shifted(shifts)
        if draft_passes:
            return self._ask_draft_model(draft_passes, batch, shifts, layout.ordinals[0])[owners, layout.offsets], batch
        return torch.where(layout.is_first, self._executor.latest.index_select(0, owners), forecasts), batch

    def _accept(self, ids: Tensor, hidden: Tensor, layout: DraftLayout, masks: TokenMasks | None = None) -> Samples:
        executor, offsets, places = self._executor, layout.offsets, layout.places
        shifts, owners = self._accepted[: len(layout.counts)], layout.owners[: len(offsets)]
        if settings := {name: each[owners] for name, each in executor.sampler.settings.items()}:
            settings = advanced(settings, shifts[owners] + offsets)
        if histories := [name for name in penalties.HISTORIES if name in settings]:
            earlier = places.T[owners].minimum(places[offsets, owners][:, None])
            penalties.note_drafts(settings, ids[earlier], offsets)
        logits = executor.memory.model.logits(hidden)
        settings |= {"mask": masks.unpack(*logits.shape)} if masks else {}
        drawn = draw(logits, settings, executor.sampler.mode.logprobs)

        by_row = Samples(*(field[0][places] for field in drawn.tensors))
        is_wrong = ids[places[1:]] != by_row.tokens[:-1]
        torch.amin(torch.where(is_wrong, layout.ordinals[:-1], layout.counts), 0, out=shifts)
        last = layout.before + shifts
        executor.keep(drawn.tokens[0][last])
        for name in histories:
            executor.sampler.settings[name].copy_(settings[name][last])
        by_row.tokens.masked_fill_(layout.ordinals > shifts, REJECTED)
        return by_row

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
