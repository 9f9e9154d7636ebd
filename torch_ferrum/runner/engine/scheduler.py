"""Decides what each step computes: continuous batching with chunked prefill. It needs no token values to do so."""

from collections import deque
from typing import NamedTuple

from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine.block_pool import PagePool
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, pages_for
from torch_ferrum.runner.engine.request import Request

SPARE_PAGES = 8
"""Taken ahead of need while there are plenty, so that a block table seldom changes."""


class Step(NamedTuple):
    """Every running request, oldest first. Those that decode come before those that are still on their prompt."""

    requests: list[Request]
    counts: list[int]
    """How many tokens each adds to the cache."""

    @property
    def only_decodes(self) -> bool:
        return self.requests[-1].row is not None


class Scheduler:
    def __init__(self, limits: EngineConfig, page_limit: int, decode_steps: int) -> None:
        """`decode_steps` tokens per request are decoded in one step whenever all have room for them."""
        self.pool = PagePool(page_limit)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._limits, self._burst = limits, decode_steps

    def next_step(self) -> Step | None:
        self.retire()
        self._make_room()
        counts: list[int] = []
        budget = self._limits.chunk_tokens
        while budget and (len(counts) < len(self.running) or self._admit()):
            request = self.running[len(counts)]
            counts.append(min(request.length - request.cached, budget))
            budget -= counts[-1]
            if request.row is None and request.cached + counts[-1] == request.length:
                # A layer writes all keys before it reads any, so even this step's later prompts may share them.
                self._remember(request, request.length)
        if not counts:
            return None
        step = Step(list(self.running), counts)
        if self._burst > 1 and step.only_decodes and all(request.room >= self._burst for request in self.running):
            return step._replace(counts=[self._burst] * len(counts))
        return step

    def advance(self, step: Step) -> list[Request]:
        """Notes that `step` is queued. Returns the requests for which it draws tokens: all but an unfinished prompt."""
        for row, (request, count) in enumerate(zip(*step, strict=True)):
            request.cached += count
            if request.cached < request.length:
                return step.requests[:row]
            request.length, request.row = request.cached + 1, row
        return step.requests

    def retire(self) -> None:
        """Frees the pages of requests that need no further step. The device works in order, so reuse is safe."""
        running = []
        for request in self.running:
            if request.finish_reason or request.length >= request.max_length:
                self._evict(request)
            else:
                running.append(request)
        self.running = running

    def _make_room(self) -> None:
        """Gives each running request a place for its next token. When pages run out, the youngest starts over."""
        for request in self.running:
            if request.length + self._burst > len(request.pages) * PAGE_SIZE:
                while pages_for(request.length) - len(request.pages) > self.pool.available:
                    youngest = self.running.pop()
                    self._evict(youngest)
                    self.waiting.appendleft(youngest)
                    if youngest is request:
                        return
                self._reserve(request)

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self._limits.max_rows:
            return False
        request = self.waiting[0]
        if len(request.tokens) < request.length:
            return False  # its last tokens are still on their way to the host
        shared = self.pool.find(request.tokens[:-1])  # the last token must run, to give the logits
        # A free page for each running request keeps the newcomer from being evicted at once.
        if pages_for(request.length) - self.pool.in_use(shared) + len(self.running) > self.pool.available:
            return False
        request.slot = min(set(range(len(self.running) + 1)) - {other.slot for other in self.running})
        self.running.append(self.waiting.popleft())
        self.pool.share(shared)
        request.pages, request.cached = shared, len(shared) * PAGE_SIZE
        self._reserve(request)
        return True

    def _reserve(self, request: Request) -> None:
        wanted = pages_for(request.length)
        if self.pool.available >= wanted - len(request.pages) + 2 * SPARE_PAGES * len(self.running):
            wanted = min(wanted + SPARE_PAGES, pages_for(request.max_length - 1))
        request.pages += self.pool.take(max(wanted - len(request.pages), 0))

    def _remember(self, request: Request, cached: int) -> None:
        if self._limits.reuse_prefixes:
            self.pool.remember(request.tokens[:cached], request.pages)

    def _evict(self, request: Request) -> None:
        self._remember(request, request.cached)
        self.pool.give_back(request.pages)
        request.pages, request.cached, request.row = [], 0, None
