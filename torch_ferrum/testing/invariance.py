"""Checks that, under `batch_invariant`, a row's result has the same bits in any batch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_ferrum import tuning
from torch_ferrum.invariance import batch_invariant
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.testing.accuracy import differing, first_of
from torch_ferrum.testing.backend import DEVICES, Backend
from torch_ferrum.testing.batching import Comparison, Results
from torch_ferrum.testing.case import Arguments, Case
from torch_ferrum.testing.guards import GuardedArguments
from torch_ferrum.testing.runs import Result, check, forcing, outcome, resolve

_NO_ROWS = "the case has no rows to batch in another way"


def check_invariance(
    case: Case, backend: Backend | str, dtype: torch.dtype, seed: int = 0, candidates: bool = False
) -> Result:
    """`check` under `batch_invariant`, and then the case's `batching`. With `candidates`, each must give equal bits."""
    backend = resolve(backend)
    if case.batching is None or backend.name == "interpreter":
        reason = _NO_ROWS if case.batching is None else "Triton's interpreter sums in other orders than a GPU"
        return Result(case.op, case.name, backend.name, str(dtype).removeprefix("torch."), None, "not run", reason)
    with batch_invariant():
        if (result := check(case, backend, dtype, seed)).status != "passed":
            return result
        try:
            with backend.active():
                comparisons = _comparisons(case, backend, case.arguments(dtype, seed), candidates)
                faults = [_fault(comparison) for comparison in comparisons]
        except Exception as error:
            return replace(result, status="failed", reason=f"raised {type(error).__name__}: {error}")
    if not faults:
        return replace(result, status="not run", reason=_NO_ROWS)
    return replace(result, status="failed", reason="; ".join(filter(None, faults))) if any(faults) else result


def check_all_invariance(
    cases: Sequence[Case], backends: Iterable[Backend | str] = DEVICES, seed: int = 0, candidates: bool = False
) -> Iterator[Result]:
    """`check_invariance` for every case in each of its dtypes."""
    runs = [(case, dtype) for case in cases for dtype in case.dtypes]
    for backend in map(resolve, backends):
        if backend.device.type != "cpu" and not backend.absence():
            _compile(runs, backend, seed, candidates)
        yield from (check_invariance(case, backend, dtype, seed, candidates) for case, dtype in runs)


def _compile(runs: Sequence[tuple[Case, torch.dtype]], backend: Backend, seed: int, candidates: bool) -> None:
    """The kernels of our own ops, side by side. Whatever fails here fails again in the case's own run."""
    with contextlib.suppress(Exception), batch_invariant(), backend.active(), compile_ahead(backend.device):
        for case, dtype in runs:
            if case.batching and getattr(case.function, "namespace", None) == "ferrum":
                with contextlib.suppress(Exception):
                    list(_comparisons(case, backend, case.arguments(dtype, seed), candidates))


def _comparisons(case: Case, backend: Backend, arguments: Arguments, candidates: bool) -> Iterator[Comparison]:
    def run(given: Arguments, function: Callable[..., Any] = case.function) -> Results:
        values = GuardedArguments(given, backend.device).values
        return outcome(case, function(**values), values)

    assert case.batching
    whole = run(arguments)
    yield from case.batching(run, arguments, whole)
    for offer in tuning.offered(functools.partial(run, arguments)) if candidates else ():
        for name in offer.options.keys() - {offer.default}:
            with forcing(name):
                got = run(arguments)
            yield Comparison(f"with the candidate {name}", got, whole)


def _fault(comparison: Comparison) -> str | None:
    way, got, expected = comparison
    for name in expected:
        if (wrong := differing(got[name], expected[name])).any():
            return f"{name} differs {way}, in {first_of(wrong, got[name], expected[name])}"
    return None
