"""Results, their targets, and how both are printed."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

OURS = "ferrum"
UNTUNED = "untuned/"
UNTUNED_SHARE = 0.9
"""Shapes that no kernel was tuned on must keep this share of the tuned shapes' speed-up."""
HELD_OUT = UNTUNED + "held-out/"
"""Among those, shapes that have not even informed a default. One that comes to do so must be replaced."""
MIN_GROUP = 3
"""Fewer rows than this get no mean."""


@dataclass(frozen=True)
class Ratio:
    """A ratio and its target, if it has one. The value is None when one side could not be measured."""

    what: str
    value: float | None
    target: float | None = None
    at_most: bool = False

    @property
    def verdict(self) -> str | None:
        if self.target is None:
            return None
        if self.value is None:
            return "not measured"
        return "met" if (self.value <= self.target if self.at_most else self.value >= self.target) else "MISSED"

    def __str__(self) -> str:
        value = "" if self.value is None else f" {number(self.value)}"
        bound = "at most" if self.at_most else "target"
        return self.what + value + ("" if self.target is None else f" ({bound} {self.target:.3g}: {self.verdict})")


@dataclass
class Row:
    """One piece of work: each contender's figure in `unit`, or why it has none."""

    name: str
    unit: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    ratios: list[Ratio] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    speedup: float | None = None
    """Counts towards the geometric mean of the group, which is the name up to its last slash."""

    def without_targets(self) -> "Row":
        return dataclasses.replace(self, ratios=[Ratio(ratio.what, ratio.value) for ratio in self.ratios])

    def __str__(self) -> str:
        figures = ", ".join(f"{who} {number(figure)}" for who, figure in self.figures.items())
        parts = [f"{figures} {self.unit}".strip(), *self.notes, *map(str, self.ratios)]
        errors = (f"\n    FAILED {who}: {error}" for who, error in self.errors.items())
        return f"{self.name:<40} {' | '.join(filter(None, parts))}{''.join(errors)}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def quotient(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else top / bottom


class Report:
    """Prints each row as it comes, and appends it to a file of JSON lines, so that an interrupted run loses nothing."""

    def __init__(self, path: Path | None) -> None:
        self.rows: list[Row] = []
        self._path = path

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(row, flush=True)
        if self._path:
            ratios = [{**dataclasses.asdict(ratio), "verdict": ratio.verdict} for ratio in row.ratios]
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps({**dataclasses.asdict(row), "ratios": ratios}), file=file)

    def finish(self, mean_targets: Mapping[str, float]) -> int:
        """Adds each group's mean and a tally. The exit status is 1 if something failed to run or was wrong."""
        for row in list(self._means(mean_targets)):
            self.add(row)
        verdicts = [ratio.verdict for row in self.rows for ratio in row.ratios]
        failures = sum(len(row.errors) for row in self.rows)
        tally = ", ".join(f"{verdicts.count(kind)} {kind.lower()}" for kind in ("met", "MISSED", "not measured"))
        print(f"targets: {tally}; failures: {failures}", flush=True)
        return int(failures > 0)

    def _means(self, targets: Mapping[str, float]) -> Iterator[Row]:
        speedups = defaultdict(list)
        for row in self.rows:
            if row.speedup:
                speedups[row.name.rpartition("/")[0]].append(row.speedup)
        means = {
            group: statistics.geometric_mean(values) for group, values in speedups.items() if len(values) >= MIN_GROUP
        }
        for group, mean in means.items():
            ratios = [Ratio(f"geometric mean speed-up of {len(speedups[group])}", mean, targets.get(group))]
            if group.startswith(UNTUNED):
                share = quotient(mean, means.get(group.removeprefix(HELD_OUT).removeprefix(UNTUNED)))
                ratios.append(Ratio("over the tuned shapes'", share, UNTUNED_SHARE))
            yield Row(group, ratios=ratios)
