"""The engine's three verbs: add, step and abort. There is no worker thread: whoever waits takes the next step."""

import contextlib
import functools
import itertools
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_ferrum import interrupts, memory
from torch_ferrum.invariance import is_batch_invariant, run_in_mode
from torch_ferrum.launch import bucket
from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine import scoring, warm_up
from torch_ferrum.runner.engine.cascade import Cascade, Group
from torch_ferrum.runner.engine.draft_layout import REACH
from torch_ferrum.runner.engine.executor import Executor, Hidden
from torch_ferrum.runner.engine.hooks import Hooks
from torch_ferrum.runner.engine.kv_cache import Window, growing_memory, holds_states
from torch_ferrum.runner.engine.pace import Costs
from torch_ferrum.runner.engine.prompt_logits import prompt_logits
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Scheduler, Step
from torch_ferrum.runner.engine.snapshots import SnapshotMemory
from torch_ferrum.runner.engine.speculation import DraftModel, PromptLookup, Speculator
from torch_ferrum.runner.engine.transfer import Download, is_asynchronous
from torch_ferrum.runner.engine.verifier import REJECTED, Verifier
from torch_ferrum.runner.engine.weight_watch import WeightWatch
from torch_ferrum.runner.models.decoder import Decoder

Result = TypeVar("Result")


@dataclass
class StepOutput:
    """What reached the host in a step. The requests have taken it in already."""

    tokens: dict[Request, list[int]] = field(default_factory=dict)
    finished: list[Request] = field(default_factory=list)

    @property
    def faults(self) -> list[Request]:
        return [request for request in self.finished if request.fault]


class _Queued(NamedTuple):
    requests: list[Request]
    samples: Download
    drafts: list[int] | None = None
    """The draft tokens of each request, in a step that verifies some."""
    scores: scoring.Scores | None = None


class Engine:
    """Any thread may call any method. `add` and `abort` never wait for a step of another thread."""

    scheduler: Scheduler
    executor: Executor
    has_new_weights: bool
    """If so, the next step drops what was computed with the old ones."""
    is_model_shared = False
    """Whether the user has had a hold on the model. Until then, nobody else can write to it, and it is not watched."""
    hooks: Hooks

    def __init__(
        self,
        model: Decoder,
        config: EngineConfig,
        page_limits: Mapping[Window, int],
        costs: Costs,
        draft: Decoder | None = None,
    ) -> None:
        self._model, self._draft, self._config, self._page_limits = model, draft, config, page_limits
        self._models = [model, draft] if draft else [model]
        self._costs, self._pace, self._has_states = costs, costs.pace, holds_states(*self._models)
        self._stream: Any = contextlib.nullcontext()
        if is_asynchronous(model.device):
            self._stream = torch.accelerator.current_stream(model.device)
        self._lock = threading.Lock()
        self._contenders: set[int] = set()
        self._added: deque[Sequence[Request]] = deque()
        self._aborted: deque[Request] = deque()
        self._requests: dict[Request, int] = {}  # each with its call; all else can be rebuilt from these
        self._queued: deque[_Queued] = deque()
        self._is_intact = self._has_new_call = self._was_resumed = False
        self._take_turn(self._tidy)

    def add(self, requests: Sequence[Request]) -> None:
        """The requests of one call take part in the steps until they finish or are aborted."""
        self._added.append(requests)

    def step(self, check_weights: bool = True) -> StepOutput:
        """Queues the next step, then hands out the tokens of the oldest, unless that would leave the device idle.

        A loop that runs none of the user's code between two steps need not check the weights again.
        """
        if self._contenders:
            time.sleep(0)  # locks are not fair: let another caller in
        return self._take_turn(functools.partial(self._step, check_weights))

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends the requests that have not finished. If a step is under way, it frees their pages when it ends."""
        self.cancel(requests)
        if (self._aborted or not self._is_intact) and not self._lock.locked():
            self._take_turn(self._tidy)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Like `abort`, but leaves the pages to a later step or abort, and so never takes a lock."""
        for request in requests:
            if not request.finish_reason:
                self._aborted.append(request)
                request.finish_reason = "cancelled"

    def check_weights(self, reads: bool = False) -> bool:
        """Updates `has_new_weights` and returns it. Only reading all weights shows that prefixes are still valid."""
        is_watched = self.is_model_shared and not self.hooks  # they may change the model in every step
        reads = reads and self.scheduler.blocks.caches_prefixes
        self.has_new_weights = (
            self.has_new_weights
            or self.hooks.have_changed()
            or (is_watched and (self._weights.has_changed() or (reads and self._weights.reads_differently())))
        )
        return self.has_new_weights

    @interrupts.contextmanager
    def changing_weights(self) -> Iterator[None]:
        """No step runs during the block. What was computed with the old weights is dropped."""
        with self._lock:
            self._synchronize()
            self.has_new_weights = True
            yield

    def check_mode(self) -> None:
        """Cached prefixes, captures and the steps that calls share all have the engine's mode."""
        if is_batch_invariant() and not self._config.batch_invariant:
            raise ValueError("under batch_invariant, an LLM must be made in that block or with batch_invariant=True")

    def check_scoring(self, requests: Iterable[Request]) -> None:
        """LongRoPE scores all of a long sequence with other angles than its start was generated with."""
        if not (self._config.batch_invariant and (switch := self._model.shape.rope_switch)):
            return
        if any(request.unscored.start <= switch.short_context < len(request.tokens) for request in requests):
            raise ValueError(
                f"with batch_invariant, a continuation cannot be scored across position {switch.short_context}, where "
                "LongRoPE changes its angles: end it before that token, or start it after"
            )

    def logits(self, ids: list[int]) -> Tensor:
        self.check_mode()
        with self._lock:
            hooks = self.current_hooks() if self.is_model_shared or self.hooks.have_changed() else self.hooks
            compute = functools.partial(prompt_logits, self._model, ids, self._config.chunk_tokens)
            return run_in_mode(self._config.batch_invariant, functools.partial(hooks.run, compute))

    def warm_up(self) -> None:
        self._take_turn(self._warm_up)

    def _take_turn(self, work: Callable[[], Result]) -> Result:
        """An exception, Ctrl-C included, may strike anywhere in the work. The next turn then starts afresh.

        These context managers are all written in C, so that it cannot strike inside them.
        """
        self._contenders.add(thread := threading.get_ident())
        with self._lock, interrupts.inference_mode(), self._stream:
            self._contenders.discard(thread)
            if not self._is_intact:
                self._start_afresh()
            self._is_intact = False
            result = run_in_mode(self._config.batch_invariant, work)
            self._is_intact = True
        return result

    def _step(self, check_weights: bool) -> StepOutput:
        output = StepOutput()
        self._take_added()
        if check_weights or self._has_new_call:
            self.check_weights(self._has_new_call)
            self._has_new_call, self._was_resumed = False, not self._has_new_call
        if self.has_new_weights:
            if self._queued:
                return self._collect(output)
            self._forget_old_weights()
        lead = self._pace.lead
        if self.scheduler.waiting and not self._speculator:
            lead = max(lead, self._pace.backlog_lead)
        if len(self._queued) > lead:
            return self._collect(output)
        last = self._queued[-1] if self._queued else None
        if last and last.drafts:
            queue = functools.partial(self._queue_more_drafts, last.requests, last.drafts, output)
        else:
            queue = functools.partial(self._queue_next, output)
        has_queued = self.hooks.run(queue)
        return self._collect(output) if len(self._queued) > (lead if has_queued else 0) else output

    def _queue_next(self, output: StepOutput) -> bool:
        if not (step := self.scheduler.next_step()):
            return False
        self._grow_cache()
        self._snapshots.run(self.scheduler.blocks.state_copies())
        if step.only_decodes and self._queue_drafts(step.requests, [0] * len(step.requests), output):
            return True
        groups = [] if self._config.batch_invariant else self._cascade.groups(step)  # which split a sum by the batch
        if step.only_decodes and (groups or (self._speculator and self._speculator.expects_drafts)):
            step = step._replace(counts=[1] * len(step.requests))
        if step.only_decodes and step.counts[0] > 1:
            samples = Download(self.executor.run_multi_step(step).tensors)
            self._queued.append(_Queued(self.scheduler.advance(step), samples))
        else:
            self._queue_single(step, groups, output)
        return True

    def _queue_single(self, step: Step, groups: list[Group], output: StepOutput) -> None:
        spans = [] if step.only_decodes else scoring.spans_in(step)
        hidden = self.executor.run_scoring(step) if spans else self.executor.run(step, groups)
        self._queue_sampling(step, hidden, output, spans)

    def _queue_sampling(self, step: Step, hidden: Hidden, output: StepOutput, spans: list[scoring.ScoredSpan]) -> None:
        requests = self.scheduler.advance(step)
        if self.executor.sampler.mode.is_constrained:  # a mask depends on the last token; the device works meanwhile
            self._collect_all(output)
            self.executor.sampler.send_masks(requests)
        samples = Download(self.executor.sample(hidden).tensors)
        scores = None if hidden.all_states is None else scoring.Scores(self._model, hidden.all_states, spans)
        self._queued.append(_Queued(requests, samples, scores=scores))

    def _queue_more_drafts(self, requests: list[Request], drafts: list[int], output: StepOutput) -> bool:
        """Until the host knows how many draft tokens were accepted, only these requests can take a step."""
        if not self.scheduler.can_repeat(requests):
            return False
        self._grow_cache()
        pending = [count + 1 for count in drafts]
        if any(request.room <= more for request, more in zip(requests, pending, strict=True)):
            return False
        if not self._queue_drafts(requests, pending, output):
            hidden = self._verifier.run_without_drafts(requests, pending)
            self._queue_sampling(Step(requests, [1] * len(requests)), hidden, output, [])
        return True

    def _queue_drafts(self, requests: list[Request], pending: list[int], output: StepOutput) -> bool:
        if not (self._speculator and (drafts := self._speculator.plan(requests, pending))):
            return False
        samples = self._verifier.run(requests, drafts, any(pending), functools.partial(self._collect_all, output))
        self._queued.append(_Queued(requests, Download(samples.tensors), drafts.counts))
        return True

    def _collect_all(self, output: StepOutput) -> None:
        while self._queued:
            self._collect(output)

    def _collect(self, output: StepOutput) -> StepOutput:
        """Waits for the oldest queued step, and gives each request its tokens."""
        requests, samples, drafts, scores = self._queued.popleft()
        output.finished += scores.hand_out() if scores else []
        drawn, *logprobs = samples.wait()
        for row, (request, tokens) in enumerate(zip(requests, drawn.T.tolist(), strict=False)):
            if request.finish_reason:  # the step was queued before that was known
                continue
            known = len(request.tokens)
            if drafts and self._speculator:
                tokens = [token for token in tokens if token != REJECTED]
                self._speculator.note(drafts[row], len(tokens) - 1)
            if request.logprobs.top is not None:
                request.logprobs.write(known - request.prompt_length, *(each[: len(tokens), row] for each in logprobs))
            for token in tokens:
                request.accept(token)
            if drafts:
                request.length += len(request.tokens) - known
                request.cached += len(request.tokens) - known
            output.tokens.setdefault(request, []).extend(request.tokens[known:])
            if request.finish_reason:
                output.finished.append(request)
        if output.finished or self._aborted:
            self._tidy(output.finished)
        return output

    def _warm_up(self) -> None:
        self.executor.forget_captures()  # they hold the kernels that were chosen before
        if self.check_weights():
            self._collect_all(StepOutput())
            self._forget_old_weights()
        for model in self._models:
            warm_up.run_steps(model, self._config)
        if self.executor.captures and not self.executor.memory.moves:
            self._grow_cache()
            warm_up.capture_steps(self.executor, self._config, self._pace)

    def _take_added(self) -> None:
        while self._added:
            call = [each for each in self._added[0] if not (each.finish_reason or each in self._requests)]
            self._requests.update(dict.fromkeys(call, id(self._added[0])))
            self.scheduler.waiting.add(call)
            self._added.popleft()
            self._has_new_call = True

    def _tidy(self, finished: Iterable[Request] = ()) -> None:
        self._take_added()
        for request in [*finished, *(self._aborted.popleft() for _ in range(len(self._aborted)))]:
            request.finish_reason = request.finish_reason or "cancelled"
            self._requests.pop(request, None)
        self.scheduler.retire()
        if not (self.scheduler.waiting or self._requests):
            self._queued.clear()
            if self._was_resumed:  # a write in the pause may be undone before the next call looks
                self._was_resumed = False
                self.check_weights(reads=True)
            if self._speculator:  # so that a repeated call takes the same steps, and rounds alike
                self._speculator.forget()

    def _start_afresh(self) -> None:
        """Drops all pages and queued steps. Unfinished requests are recomputed from the tokens that they have."""
        config, pace, draft = self._config, self._pace, self._draft
        self._queued.clear()
        self._speculator: Speculator | None = None
        if draft or config.speculate:
            self._speculator = DraftModel(pace, self._costs.draft_pass) if draft else PromptLookup(pace)
        lookahead = REACH * bool(self._speculator)
        self.scheduler = Scheduler(config, self._page_limits, pace, lookahead, self._has_states)
        memory_of = functools.partial(growing_memory, page_limits=self._page_limits, slot_limit=config.max_rows)
        memories = [memory_of(model) for model in self._models]
        self.executor = Executor(memories[0], config, pace, memories[1] if draft else None)
        self._snapshots = SnapshotMemory(memories)
        self._verifier = Verifier(self.executor, pace)
        self._cascade = Cascade(self.executor.memory, self._costs.token_bytes)
        self._watch_weights()
        for request in self._requests:
            request.rewind()
        self._requests = {request: call for request, call in self._requests.items() if not request.finish_reason}
        for _, call in itertools.groupby(self._requests.items(), operator.itemgetter(1)):
            self.scheduler.waiting.add(request for request, _ in call)

    def _grow_cache(self) -> None:
        held, pages = self.executor.memory, {pool.window: pool.size for pool in self.scheduler.blocks.pools}
        rows = min(bucket(len(self.scheduler.running)), self._config.max_rows) if self._has_states else 0
        if pages != held.pages or rows > held.slots or not held.cos_sin:
            had_pages = held.moves and any(held.pages.values())
            self.executor.grow(pages, max(rows, held.slots))
            if had_pages:
                memory.empty(self._model.device)  # the old cache is too small for any later one to reuse

    def _forget_old_weights(self) -> None:
        self.scheduler.forget_cache()
        if self._weights.has_moved() or self.hooks.have_changed():
            self.executor.forget_captures()
        self._watch_weights()

    def _watch_weights(self) -> None:
        self._synchronize()  # kernels fetch weights early, trusting that nothing queued writes them
        self.hooks, self._weights, self.has_new_weights = self.current_hooks(), WeightWatch(self._model), False
        self.executor.captures = not self.hooks
        self.scheduler.blocks.caches_prefixes = self._config.reuse_prefixes and not self.hooks
        if self.is_model_shared and self.scheduler.blocks.caches_prefixes:
            self._weights.read()

    def current_hooks(self) -> Hooks:
        hooks = Hooks(self._model)
        if hooks:  # a global one is handed the modules
            self.is_model_shared = True
        return hooks

    def _synchronize(self) -> None:
        if is_asynchronous(self._model.device):
            torch.accelerator.synchronize(self._model.device)
