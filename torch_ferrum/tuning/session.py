"""One stretch of tuning: its budget, and what it has found."""

import threading
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.launch import Candidates
from torch_ferrum.torch_internals import is_in_dispatch_mode
from torch_ferrum.tuning import store
from torch_ferrum.tuning.call import Inconclusive, TunedCall, log, summary
from torch_ferrum.tuning.search import Search, TunedProblem

_one_at_a_time = threading.RLock()


class Session:
    def __init__(self, budget: float, retune: bool, on_result: Callable[[TunedProblem], object] | None) -> None:
        self.results: list[TunedProblem] = []
        self._seconds_left, self._retune, self._on_result = budget, retune, on_result
        self._settled: set[store.Key] = set()
        self._warned: set[store.Key] = set()

    def settle(self, candidates: Candidates, call: TunedCall, tensors: Sequence[Tensor | None]) -> bool:
        """Tunes the problem if it is still open and this call allows. Returns whether no later call need try."""
        if call.backend("runtime.device").is_capturing() or torch.compiler.is_compiling() or is_in_dispatch_mode():
            return False
        with _one_at_a_time:
            key = store.key(call, candidates.problem)
            is_known = key in self._settled if self._retune else store.saved(call, candidates.problem)
            if is_known or len(candidates.options) == 1 or self._seconds_left <= 0:
                return True
            try:
                result = self._search(candidates, call, tensors)
            except (Inconclusive, torch.OutOfMemoryError) as error:
                if key not in self._warned and self._seconds_left > 0:
                    reason = error if isinstance(error, Inconclusive) else summary(error)
                    log.warning("ferrum.%s (%s) is not tuned yet: %s", call.op, candidates.problem, reason)
                self._warned.add(key)
                return False
            store.save(key, result.choice)
            self._settled.add(key)
            self.results.append(result)
            if self._on_result:
                self._on_result(result)
            return True

    def _search(self, candidates: Candidates, call: TunedCall, tensors: Sequence[Tensor | None]) -> TunedProblem:
        deadline = time.monotonic() + self._seconds_left
        try:
            with interrupts.inference_mode():
                return Search(candidates, call, deadline).run(tensors)
        finally:
            self._seconds_left = deadline - time.monotonic()
            if self._seconds_left <= 0:
                log.warning("the time budget is spent: the remaining problems are not tuned")
