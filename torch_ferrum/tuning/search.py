"""Settles one problem: proves each candidate right, times those that are, and names the winner."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Candidates, Launch
from torch_ferrum.tuning.call import CIRCUMSTANCES, Inconclusive, TunedCall, TuningError, log, summary
from torch_ferrum.tuning.trial import Trial

MIN_GAIN = 0.03
"""The share of time that a candidate must save to replace the default."""
HEAT_ROUNDS, FINAL_ROUNDS, MAX_ROUNDS = 3, 11, 25
HOPELESS = 1.5
"""A candidate this many times slower than the best gets only the least number of rounds."""
PATIENCE = 0.5
"""Seconds after which a race stops, once it has had its least number of rounds."""


class TunedProblem(NamedTuple):
    """What tuning found for one problem."""

    op: str
    problem: str
    default: str
    choice: str
    seconds: Mapping[str, float]
    """The time of each candidate that was right."""
    dropped: Mapping[str, str]
    """Why each of the others was dropped."""


class Search:
    def __init__(self, candidates: Candidates, call: TunedCall, deadline: float) -> None:
        self._candidates, self._call, self._deadline = candidates, call, deadline
        self._title = f"ferrum.{call.op} ({candidates.problem})"
        self._launches: dict[str, Launch] = {}
        self._dropped: dict[str, str] = {}

    def run(self, tensors: Sequence[Tensor | None]) -> TunedProblem:
        """Never writes to `tensors`."""
        candidates, trial = self._candidates, Trial(self._call, tensors)
        self._build(trial)
        self._prove(trial)
        seconds = self._race(trial, list(self._launches), HEAT_ROUNDS)
        choice = self._winner(seconds)
        if choice != candidates.default:
            # The best of many is partly the luckiest, so it must win again.
            finalists = [name for name in seconds if name in (candidates.default, candidates.fallback, choice)]
            rematch = self._race(trial, finalists, FINAL_ROUNDS)
            choice, seconds = self._winner(rematch), seconds | rematch
        seconds = {name: value for name, value in seconds.items() if name not in self._dropped}
        return TunedProblem(self._call.op, candidates.problem, candidates.default, choice, seconds, self._dropped)

    def _build(self, trial: Trial) -> None:
        for name, build in self._candidates.options.items():
            with self._dropping(name):
                self._launches[name] = build()
        with self._call.backend("runtime.capture").compile_ahead():
            for launch in self._launches.values():
                with contextlib.suppress(Exception):  # it will raise again when it is proved
                    launch(*trial.tensors)

    def _prove(self, trial: Trial) -> None:
        fallback = self._candidates.fallback
        with self._dropping(fallback):
            trial.learn(self._launches[fallback])
        self._require_evidence(trial)
        for name in sorted(self._launches, key=lambda name: name != fallback):
            self._require_time()
            fault = None
            with self._dropping(name):
                fault = trial.fault(self._launches[name])
            if fault:
                self._drop(name, fault)

    def _require_evidence(self, trial: Trial) -> None:
        """The caller's values may give a result that cannot tell a right candidate from a wrong one."""
        results = trial.results(expected=True)
        if not all(result.isfinite().all() for result in results):
            has_nan = any(result.isnan().any() for result in results)
            if has_nan and trial.inputs_are_finite() and self._another_is_finite(trial):
                self._drop(self._candidates.fallback, "it gives NaN on finite inputs, where another candidate does not")
            raise Inconclusive("its result is not finite on these inputs")
        if not any(result.any() for result in results):
            raise Inconclusive("its result is all zeros on these inputs")

    def _another_is_finite(self, trial: Trial) -> bool:
        for name, launch in self._launches.items():
            if name != self._candidates.fallback:
                with contextlib.suppress(Exception):
                    trial.run(launch)
                    if all(result.isfinite().all() for result in trial.results(expected=False)):
                        return True
        return False

    def _race(self, trial: Trial, names: Sequence[str], least_rounds: int) -> dict[str, float]:
        """Times the candidates in turn, each from a cold cache. Noise only adds time, so the lower quartile counts."""
        device, backend = self._call.device, self._call.backend("runtime.device")
        ballast = torch.ones(backend.cache_bytes(device) // 2, dtype=torch.float32, device=device)  # twice the cache
        readings: dict[str, list[float]] = {name: [] for name in names}
        start = time.monotonic()
        for done in range(MAX_ROUNDS):
            if done >= least_rounds:
                bests = {name: min(times) for name, times in readings.items() if name in self._launches}
                names = [name for name, best in bests.items() if best <= HOPELESS * min(bests.values())]
                if len(names) == 1 or time.monotonic() - start > PATIENCE:
                    break
            for name in [name for name in names if name in self._launches]:
                self._require_time()
                trial.reset()
                ballast.sum()
                with self._dropping(name):
                    readings[name].append(backend.seconds(trial.bound(self._launches[name]), device))
        return {name: sorted(times)[len(times) // 4] for name, times in readings.items() if name in self._launches}

    def _winner(self, seconds: Mapping[str, float]) -> str:
        """The fastest if it beats both the fallback and the default by MIN_GAIN, else the faster of those two."""
        holders = [name for name in (self._candidates.default, self._candidates.fallback) if name in seconds]
        holder, fastest = (min(names, key=seconds.__getitem__) for names in (holders, seconds))
        return fastest if seconds[fastest] < (1 - MIN_GAIN) * seconds[holder] else holder

    def _require_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise Inconclusive("the time budget is spent")

    @contextlib.contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name == self._candidates.fallback and isinstance(error, CIRCUMSTANCES):
                raise Inconclusive(summary(error)) from error
            self._drop(name, summary(error))

    def _drop(self, name: str, reason: str) -> None:
        if name == self._candidates.fallback:
            raise TuningError(f"{self._title}: the fallback {name!r} fails its own check: {reason}")
        log.warning("%s: dropped the candidate %r: %s", self._title, name, reason)
        self._dropped[name] = reason
        self._launches.pop(name, None)
