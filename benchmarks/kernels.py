"""Checks, then times, each kernel beside its peers.

A timed run calls the op once on each of several copies of the inputs, after the cache was flushed, so that every call
reads from memory; paged attention alone runs warm. On a GPU the run is a CUDA graph.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import torch_ferrum
from benchmarks import ceilings, timing
from benchmarks.cases import all_cases
from benchmarks.cases.case import Case, Contender, Inputs
from benchmarks.isolation import Job, attempt
from benchmarks.options import Options
from benchmarks.peers import flashinfer
from benchmarks.report import OURS, Ratio, Row, quotient
from torch_ferrum import tuning
from torch_ferrum.ops.capture import compile_ahead

MAX_COPIES = 48
MIN_GRAPH_CALLS = 8
"""Spreads the cost of starting a graph."""
ENOUGH_CPU_OPERATIONS = 10**10
"""For one timed run: tens of milliseconds."""


def jobs(options: Options, candidates: bool) -> list[Job]:
    cases = [case for case in all_cases(options.device) if options.wants(case.name)]
    found = []
    if cases and options.device.type == "cuda":
        found.append(Job("compile", functools.partial(_compile, cases, options.device, candidates)))
    if options.prepare:
        return [*found, Job("compile/peers", functools.partial(_compile_peers, cases, options))]
    return found + [Job(case.name, functools.partial(measure, case, options, candidates=candidates)) for case in cases]


class Trial:
    """The contenders for one case. Each gets a clock once its output has passed the check."""

    def __init__(self, case: Case, device: torch.device, row: Row) -> None:
        self._case, self._device, self._row, self._inputs = case, device, row, case.make()
        count = min(-(-timing.cold_bytes(device) // sum(x.nbytes for x in self._inputs)), MAX_COPIES)
        if device.type == "cpu" and case.operations:
            count = min(count, -(-ENOUGH_CPU_OPERATIONS // case.operations))
        self._check = case.checker(*self._inputs)
        self.copies = [_copy(self._inputs) for _ in range(1 if case.warm else count)]
        self.clocks: dict[str, Callable[[], float]] = {}

    def enter(self, who: str, contender: Contender, captured: bool) -> None:
        with attempt(self._row, who):
            self._check(contender(*_copy(self._inputs))())
            calls = [contender(*copy) for copy in self.copies]
            self.clocks[who] = _clock(calls, self._device, captured, self._case.warm)

    def share_of_ceiling(self, seconds: float) -> str:
        case, device = self._case, self._device
        reading = case.moved_bytes / ceilings.read_rate(device)
        multiplying = case.operations and case.operations / ceilings.matrix_rate(device, self._inputs[0].dtype)
        amount, unit = (case.moved_bytes, "GB/s") if reading > multiplying else (case.operations, "GFLOP/s")
        return f"{amount / seconds / 1e9:,.1f} {unit}, {max(reading, multiplying) / seconds:.0%} of ceiling"


def measure(case: Case, options: Options, row: Row, candidates: bool = False) -> None:
    trial, peers = Trial(case, options.device, row), options.chosen(case.peers, case.name)
    for who, contender in {OURS: case.ours, **case.variants, **peers}.items():
        trial.enter(who, contender, captured=options.device.type == "cuda")
    if candidates and OURS in trial.clocks:
        for name in _candidate_names(case.ours(*trial.copies[0]), row):
            with _forcing(name):  # only a capture keeps the choice beyond this block
                trial.enter(f"[{name}]", case.ours, captured=True)

    seconds = timing.in_turn(trial.clocks, options.rounds)
    row.unit, row.figures = "us", {who: value * 1e6 for who, value in seconds.items()}
    rivals = case.against or peers
    best = min(
        (who for who in rivals if who in seconds), key=seconds.__getitem__, default=" or ".join(rivals) or "peer"
    )
    row.speedup = quotient(seconds.get(best), seconds.get(OURS))
    row.ratios.append(Ratio(f"x {best}", row.speedup, case.target))
    if OURS in seconds:
        row.notes.append(trial.share_of_ceiling(seconds[OURS]))


def _copy(inputs: Inputs) -> Inputs:
    return tuple(x.clone() for x in inputs)


def _clock(calls: Sequence[timing.Run], device: torch.device, captured: bool, warm: bool) -> Callable[[], float]:
    """Reads seconds per call."""
    count = max(len(calls), MIN_GRAPH_CALLS) if device.type == "cuda" else len(calls)

    def call_all() -> None:
        for call in itertools.islice(itertools.cycle(calls), count):
            call()

    graph = torch_ferrum.capture(call_all, device=device, borrow=True) if captured else None

    def run() -> None:
        # Naming `call_all` here also keeps alive the tensors that the graph reads.
        graph.replay() if graph else call_all()

    run()
    seconds = timing.warm_seconds if warm else timing.cold_seconds
    return lambda: seconds(run, device) / count


def _forcing(name: str) -> contextlib.AbstractContextManager[None]:
    return tuning.forced(lambda op, candidates: name if name in candidates.options else candidates.default)


def _candidate_names(call: timing.Run, row: Row) -> list[str]:
    offers = tuning.offered(call)
    row.notes += [f"default [{offer.default}]" for offer in offers]
    return list(dict.fromkeys(name for offer in offers for name in offer.options))


def _compile(cases: Sequence[Case], device: torch.device, candidates: bool, row: Row) -> None:
    def compile_all() -> None:
        with compile_ahead(device):
            for case in cases:
                with contextlib.suppress(Exception):  # the case's own row will tell
                    _plan(case, candidates)

    row.unit, row.figures = "s", {OURS: timing.wall_seconds(compile_all, device)}


def _plan(case: Case, candidates: bool) -> None:
    inputs = case.make()
    for contender in (case.ours, *case.variants.values()):
        contender(*inputs)()
    for name in _candidate_names(case.ours(*inputs), Row(case.name)) if candidates else ():
        with _forcing(name), contextlib.suppress(Exception):
            case.ours(*inputs)()


def _compile_peers(cases: Sequence[Case], options: Options, row: Row) -> None:
    """Builds FlashInfer's modules side by side. Within a group, all cases use the same ones."""

    def warm(case: Case) -> Any:
        with attempt(row, case.name):
            return case.peers[flashinfer.NAME](*case.make())()

    users = [case for case in reversed(cases) if flashinfer.NAME in options.chosen(case.peers, case.name)]
    firsts = {case.name.split("/")[-2]: case for case in users}
    if firsts:
        flashinfer.library()
        with ThreadPoolExecutor(len(firsts)) as pool:
            seconds = timing.wall_seconds(lambda: list(pool.map(warm, firsts.values())), options.device)
        row.unit, row.figures = "s", {flashinfer.NAME: seconds}
