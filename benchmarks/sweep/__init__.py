"""Every op and feature through each interface, in each dtype, size and layout, ranked by its time over PyTorch's.

A row's name is INTERFACE/WORK/DTYPE-SIZE-LAYOUT. The interfaces are ops, capture, nn, compile, accelerate, llm, cli and
server. The peer is torch's own op or module, in a CUDA graph for capture on a GPU; Inductor for compile; else
transformers.

The seed picks the values, moves the row counts by up to a fifth, and picks the combinations: an op gets every pair of
dtype, size and layout. Both outputs are checked. The two are then timed in turn from a warm cache, by the host's clock,
and the best time counts. The rows furthest beyond their bound are timed again, so in the JSON file a name's last line
counts.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.options import Options
from benchmarks.report import Report, Row
from benchmarks.sweep import calls, models
from benchmarks.sweep.crew import Crew
from benchmarks.sweep.entry import Entry

WORST = 10
MAX_WORKERS = 16
"""Each holds a CUDA context."""
PREPARING_SHARE = 0.6
"""Of a limited time."""


def entries(options: Options, seed: int, full: bool, scratch: Path) -> list[Entry]:
    every = [*calls.entries(options, seed, full), *models.entries(options, seed, full, scratch)]
    return [entry for entry in every if options.wants(entry.name)]


def run(entries: list[Entry], report: Report, workers: int | None, seconds: float, timeout: float) -> int:
    """Returns the exit status."""
    (device, seed, *_), deadline = entries[0].variant, time.monotonic() + seconds
    workers = workers or (min(os.cpu_count() or 1, MAX_WORKERS) if device.type == "cuda" else 1)
    rows: dict[Entry, Row] = {}

    def race(chosen: Iterable[Entry]) -> None:
        for entry in chosen:
            row = crew.run(entry.job, min(timeout, max(deadline - time.monotonic(), 0)), entry.group)
            if time.monotonic() >= deadline:
                return
            if earlier := rows.get(entry):
                report.rows.remove(earlier)
            rows[entry] = entry.judge(row, earlier)
            report.add(row)

    def worst() -> list[Entry]:
        """By ratio over bound, or the known cost of a tiny eager call would hide everything else."""
        excess = {entry: (r.value or 0) / (r.target or 1) for entry, row in rows.items() for r in row.ratios}
        return sorted(excess, key=lambda entry: -excess[entry])[:WORST]

    with contextlib.closing(Crew(entries, device, workers)) as crew:
        if workers > 1:
            report.add(crew.prepare(min(PREPARING_SHARE * seconds, timeout)))
        machine = crew.run(crew.machine, timeout)
        machine.notes.append(f"seed {seed}")
        report.add(machine)
        race(sorted(entries, key=lambda entry: entry.group not in crew.prepared))
        # The worst of many rows is often just the unluckiest, so it must lose twice.
        confirmed: set[Entry] = set()
        while time.monotonic() < deadline and (doubtful := [entry for entry in worst() if entry not in confirmed]):
            race(doubtful)
            confirmed.update(doubtful)

    print(f"\nThe worst of {len(rows)} rows, with seed {seed}; {len(entries) - len(rows)} more found no time:")
    print(*(rows[entry] for entry in worst()), *[row for row in rows.values() if row.errors][:WORST], sep="\n")
    return report.finish({})
