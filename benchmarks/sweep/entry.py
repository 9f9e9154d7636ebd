"""One row of the sweep: two calls that do the same work, and the race between them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.report import OURS, Ratio, Row
from benchmarks.sweep.variants import Variant

CALL_OVERHEAD = {"cpu": 5, "cuda": 7}
"""The microseconds that an eager op is stated to cost on top of torch's own. They raise the bound, not the ratio."""
READING_SECONDS = 1e-3

Calls = dict[str, timing.Run]


@dataclass(eq=False)
class Entry:
    work: str
    variant: Variant
    build: Callable[[], Calls]
    """Gives our call and its peer, having checked the output of each."""
    rounds: int
    group: str
    """The entries of a group need the same kernels, so one process prepares them."""
    eager_ops: int = 0
    is_slow_to_build: bool = False
    _kept: Calls | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return f"{self.work}/{self.variant}"

    @functools.cached_property
    def job(self) -> Job:
        return Job(self.name, self._race)

    def prepare(self) -> None:
        calls = self._calls()
        self._kept = calls if self.is_slow_to_build else None

    def _calls(self) -> Calls:
        torch.manual_seed(self.variant.seed)
        torch.backends.cudnn.allow_tf32 = False  # ours, and torch's other products, round to TF32 only on request
        return self.build()

    def _race(self, row: Row) -> None:
        device, calls, self._kept = self.variant.device, self._kept or self._calls(), None
        clocks = {who: _clock(call, device) for who, call in calls.items()}
        seconds = timing.in_turn(clocks, self.rounds, summary=min)  # other programs only ever add time
        row.unit, row.figures = "us", {who: value * 1e6 for who, value in seconds.items()}

    def judge(self, row: Row, earlier: Row | None = None) -> Row:
        """Enters the ratio, from each contender's best time."""
        if row.figures:
            row.figures = {who: min(us, (earlier or row).figures[who]) for who, us in row.figures.items()}
            (peer,) = row.figures.keys() - {OURS}
            allowed = row.figures[peer] + self.eager_ops * CALL_OVERHEAD[self.variant.device.type]
            row.ratios = [
                Ratio("ratio", row.figures[OURS] / row.figures[peer], allowed / row.figures[peer], at_most=True)
            ]
        return row


def _clock(call: timing.Run, device: torch.device) -> Callable[[], float]:
    """Reads seconds per call, with a warm cache."""
    once = timing.wall_seconds(call, device)
    if once < 20 * READING_SECONDS:
        once = min(once, *(timing.wall_seconds(call, device) for _ in range(2)))
    count = math.ceil(READING_SECONDS / once)

    def loop() -> None:
        for _ in range(count):
            call()

    return lambda: timing.wall_seconds(loop, device) / count
