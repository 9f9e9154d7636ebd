"""Decides what each step computes: continuous batching with chunked prefill. It needs no token values to do so."""

from collections.abc import Mapping
from typing import NamedTuple

from torch_ferrum.launch import bucket
from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine.block_manager import BlockManager
from torch_ferrum.runner.engine.kv_cache import Window
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.snapshots import SnapshotPool
from torch_ferrum.runner.engine.waiting import WaitingQueue

_CALM_STEPS = 4
"""Multi-step decode starts once no request has joined or left for this long. Sooner, it would delay the next one."""


class Step(NamedTuple):
    """Every running request, oldest first. Those that decode come before those that are still on their prompt."""

    requests: list[Request]
    counts: list[int]
    """How many tokens each adds to the cache."""

    @property
    def only_decodes(self) -> bool:
        return self.requests[-1].row is not None


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        page_limits: Mapping[Window, int],
        pace: Pace,
        lookahead: int = 0,
        has_states: bool = False,
    ) -> None:
        """A request gets more pages once it has room for fewer than `lookahead` draft tokens."""
        snapshots = SnapshotPool(config.state_snapshots or 0, pace.snapshot_tokens) if has_states else None
        self.blocks = BlockManager(config, page_limits, snapshots)
        self.waiting = WaitingQueue()
        self.running: list[Request] = []
        self._config, self._pace, self._lookahead = config, pace, max(pace.decode_steps, lookahead)
        self._calm_steps = 0

    def next_step(self) -> Step | None:
        self.blocks.take_snapshots()
        self.retire()
        while not self._extend_all():
            self._preempt_youngest()
        counts: list[int] = []
        budget = size = self._step_tokens()
        while budget and (len(counts) < len(self.running) or self._admit()):
            request = self.running[len(counts)]
            if not counts and (long_chunk := self._long_chunk(request)):
                budget = size = long_chunk
            count = min(request.length - request.cached, budget)
            is_last = budget - count <= self._config.chunk_tokens // 2 or not self.waiting
            counts.append(self.blocks.until_snapshot(request, count, is_cheap=is_last))
            budget = budget - count if counts[-1] == count else 0
            if request.row is None and request.cached + counts[-1] == request.length:
                if 0 < (overhang := self._overhang(size - budget)) < counts[-1]:
                    counts[-1] -= overhang
                    break
                # A layer writes all keys before it reads any, so even this step's later prompts may share them.
                self.blocks.remember(request, request.length)
        if not counts:
            return None
        step, several = Step(list(self.running), counts), self._pace.decode_steps
        self._calm_steps = self._calm_steps + 1 if step.only_decodes else 0
        can_run_on = (each.room >= several and not each.constraint for each in self.running)
        if several > 1 and self._calm_steps > _CALM_STEPS and all(can_run_on):
            return step._replace(counts=[several] * len(counts))
        return step

    def can_repeat(self, requests: list[Request]) -> bool:
        """Whether the next step can be for just these requests again, as none ends, joins or is short of pages."""
        is_joined = self.waiting.first() and len(self.running) < self._config.max_rows
        is_left = requests != self.running or any(request.finish_reason for request in requests)
        return not (is_joined or is_left) and self._extend_all()

    def advance(self, step: Step) -> list[Request]:
        """Notes that `step` is queued. Returns the requests for which it draws tokens: all but an unfinished prompt."""
        for row, (request, count) in enumerate(zip(*step, strict=True)):
            request.cached += count
            if request.row is None:
                self.blocks.slide_windows(request)
            if request.cached < request.length:
                return step.requests[:row]
            request.length, request.row = request.cached + 1, row
        return step.requests

    def retire(self) -> None:
        """Frees the pages of requests that need no further step."""
        running = []
        for request in self.running:
            if request.finish_reason or request.length >= request.max_length:
                self.blocks.free(request)
                self._calm_steps = 0
            elif request.has_outgrown_rope:
                self.blocks.free(request)
                self.waiting.put_back(request)
            else:
                running.append(request)
        self.running = running

    def forget_cache(self) -> None:
        """Preempts every request and drops every prefix, so that all keys and values are computed anew."""
        self.retire()
        while self.running:
            self._preempt_youngest()
        self.blocks.forget_prefixes()

    def _extend_all(self) -> bool:
        """Gives each running request a place for its next tokens, oldest first, until pages run out."""
        ahead = self._lookahead if self.blocks.has_spares(len(self.running)) else 0
        short = [each for each in self.running if each.length + ahead > each.capacity < each.max_length - 1]
        return all(self.blocks.extend(request, len(self.running)) for request in short)

    def _preempt_youngest(self) -> None:
        self.blocks.free(youngest := self.running.pop())
        self.waiting.put_back(youngest)

    def _can_admit(self, request: Request) -> bool:
        is_whole = len(request.tokens) == request.length  # else its last tokens are still on their way to the host
        running = len(self.running)
        return is_whole and running < self._config.max_rows and self.blocks.can_admit(request, running)

    def _admit(self) -> bool:
        if not ((request := self.waiting.first()) and self._can_admit(request)):
            return False
        request.slot = min(set(range(len(self.running) + 1)) - {other.slot for other in self.running})
        self.blocks.admit(request, len(self.running))
        self.running.append(self.waiting.pop())
        return True

    def _step_tokens(self) -> int:
        """While prompts wait for room, those that have some are in no hurry, and are spread over the next steps.

        A step that only decodes waits for the weights, and a prompt's tokens make use of that time. The size is
        a power of two, at which the products' tiles fill the device best.
        """
        most, spread = self._config.chunk_tokens, self._pace.spread_steps
        decoding = sum(request.row is not None for request in self.running)
        if not (spread and decoding):
            return most
        ready = sum(request.length - request.cached for request in self.running[decoding:])
        rows, room = self._config.max_rows - len(self.running), self.blocks.room(len(self.running))
        for request in self.waiting:
            if ready >= spread * most:
                break
            rows, room = rows - 1, room - request.length
            if rows < 0 or room < 0:
                return min(bucket(decoding + max(ready // spread, self._pace.tile_rows // 2)), most)
            ready += request.length
        return most

    def _long_chunk(self, oldest: Request) -> int:
        """A doubling of `chunk_tokens` that its prompt fills, or 0. Longer steps are faster, and these delay no token.

        The oldest request is on its prompt only while none decodes, and later prompts would wait for it anyway.
        """
        chunk = self._config.chunk_tokens
        chunks = min(min(oldest.length, oldest.capacity) - oldest.cached, self._config.max_tokens) // chunk
        return chunk << chunks.bit_length() - 1 if chunks > 1 else 0

    def _overhang(self, tokens: int) -> int:
        """While prompts wait for room, the tokens that would start a new tile of rows ride better in the next step."""
        excess = tokens % self._pace.tile_rows if tokens > self._pace.tile_rows else 0
        return excess if excess and (request := self.waiting.first()) and not self._can_admit(request) else 0
