"""Runs requests to their end. There is no worker thread: whoever waits for a request takes the next step for all."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_ferrum import memory
from torch_ferrum.launch import bucket
from torch_ferrum.runner.config import EngineConfig, SamplingParams
from torch_ferrum.runner.engine import metadata, warm_up
from torch_ferrum.runner.engine.executor import Executor, Pace
from torch_ferrum.runner.engine.kv_cache import PagedMemory, pages_for
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Scheduler, Step
from torch_ferrum.runner.engine.speculation import DRAFT_PASSES, Speculator
from torch_ferrum.runner.engine.transfer import Download
from torch_ferrum.runner.models.decoder import Decoder


class Engine:
    scheduler: Scheduler
    executor: Executor

    def __init__(self, model: Decoder, limits: EngineConfig, page_limit: int, draft: Decoder | None = None) -> None:
        self._model, self._draft, self._limits, self._page_limit = model, draft, limits, page_limit
        self._speculates = limits.speculate or draft is not None
        self._pace = Pace.of(model)._replace(lead=0, decode_steps=1) if self._speculates else Pace.of(model)
        self._device_module = torch.get_device_module(model.device)
        self._stream = self._device_module.current_stream(model.device)
        self._lock = threading.Lock()
        self._calls: dict[int, list[Request]] = {}  # all else can be rebuilt from these
        self._in_flight: deque[tuple[list[Request], Download]] = deque()
        self._is_intact = False
        self._take_turn(self._tidy)

    @contextlib.contextmanager
    def serving(self, requests: list[Request]) -> Iterator[None]:
        """The requests take part in every step until the block ends, for whatever reason."""
        try:
            with self._lock:
                self._calls[id(requests)] = requests
                self.scheduler.waiting += requests
            yield
        finally:
            self._calls.pop(id(requests), None)
            for request in requests:
                request.finish_reason = request.finish_reason or "cancelled"
            # The garbage collector may close a stream in the middle of a step. The next step then frees its pages.
            if not self._lock.locked():
                self._take_turn(self._tidy)

    def step(self) -> None:
        if len(self._calls) > 1:
            time.sleep(0)  # locks are not fair: let another caller in
        self._take_turn(self._step)

    def logits(self, ids: list[int]) -> Tensor:
        """Runs on a cache of its own, so running requests lose no page."""
        model, pages, chunk = self._model, pages_for(len(ids)), self._limits.chunk_tokens
        logits = torch.empty(len(ids), model.shape.vocabulary, dtype=model.dtype, device=model.device)
        request = Request(ids, len(ids) + 1, SamplingParams(), pages=list(range(pages)))
        with self._lock, torch.inference_mode():
            scratch = PagedMemory(model)
            scratch.grow(pages, 1)
            for part in logits.split(chunk):
                width = metadata.table_width(request.cached + len(part))
                arrays = metadata.prefill_arrays(Step([request], [len(part)]), len(part), 1, width)
                tokens, _, *batch = (torch.tensor(array, device=model.device) for array in arrays)
                part.copy_(model(tokens, metadata.prefill_batch(scratch.cos_sin, *batch), scratch.caches))
                request.cached += len(part)
        return logits

    def warm_up(self) -> None:
        with self._lock:
            for executor in self._executors:
                executor.forget_captures()  # they hold the kernels that were chosen before
            for model in filter(None, (self._model, self._draft)):
                warm_up.run_steps(model, self._limits)

    def _take_turn(self, work: Callable[[], None]) -> None:
        """An exception, Ctrl-C included, may strike anywhere in the work. The next turn then starts afresh."""
        with self._lock, torch.inference_mode(), self._device_module.stream(self._stream):
            if not self._is_intact:
                self._start_afresh()
            self._is_intact = False
            work()
            self._is_intact = True

    def _step(self) -> None:
        """Queues the next step, then hands out the tokens of the oldest, unless that would leave the device idle."""
        step = self.scheduler.next_step()
        if step:
            self._grow_cache()
            if self._speculates and self._speculator.try_step(step):
                return
            tokens = Download(self.executor.run(step))
            self._in_flight.append((self.scheduler.advance(step), tokens))
        if len(self._in_flight) > (self._pace.lead if step else 0):
            requests, tokens = self._in_flight.popleft()
            for drawn in tokens.wait():
                for request, token in zip(requests, drawn, strict=False):
                    request.accept(token)

    def _tidy(self) -> None:
        self.scheduler.retire()
        if not self._calls:
            self.scheduler.waiting.clear()
            self._in_flight.clear()

    def _start_afresh(self) -> None:
        """Drops all pages and queued steps. Unfinished requests are recomputed from the tokens that they have."""
        self._in_flight.clear()
        self.scheduler = Scheduler(self._limits, self._page_limit, self._pace.decode_steps)
        self.executor = Executor(self._model, self._limits, self._pace)
        draft_pace = self._pace._replace(decode_steps=DRAFT_PASSES)
        draft = Executor(self._draft, self._limits, draft_pace) if self._draft else None
        self._executors = [self.executor, draft] if draft else [self.executor]
        self._speculator = Speculator(self.executor, draft)
        for requests in list(self._calls.values()):
            for request in requests:
                request.rewind()
            self.scheduler.waiting += requests

    def _grow_cache(self) -> None:
        held, pages = self.executor.memory, self.scheduler.pool.size
        rows = min(bucket(len(self.scheduler.running)), self._limits.max_rows) if self._model.shape.recurrence else 0
        if pages > held.pages or rows > held.slots:
            had_pages = held.pages > 0
            for executor in self._executors:
                executor.grow(pages, max(rows, held.slots))
            if had_pages:
                memory.empty(self._model.device)  # the old cache is too small for any later one to reuse
