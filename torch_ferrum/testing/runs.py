"""Runs cases and judges the results."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from torch_ferrum import interrupts, tuning
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.testing.accuracy import Accuracy, differing, measure
from torch_ferrum.testing.backend import BACKENDS, DEVICES, Backend
from torch_ferrum.testing.case import Arguments, Case
from torch_ferrum.testing.guards import POISONS, GuardedAllocations, GuardedArguments


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    backend: str
    dtype: str
    candidate: str | None
    """The way to run that was forced, if any."""
    status: Literal["passed", "failed", "not run"]
    reason: str = ""
    """Why it failed or did not run."""
    nmse: float | None = None
    """Of the result that came nearest to its limit."""
    nmse_limit: float | None = None
    max_error: float | None = None

    def __str__(self) -> str:
        where = ", ".join(filter(None, (self.backend, self.dtype, self.candidate)))
        return f"{self.op}: {self.case} [{where}] {self.status}. {self.reason}".rstrip()


def check(
    case: Case, backend: Backend | str, dtype: torch.dtype, seed: int = 0, candidate: str | None = None
) -> Result:
    """Runs a case twice, on differently poisoned memory. An error from the op is a failure, and is not raised."""
    backend = resolve(backend)
    result = Result(case.op, case.name, backend.name, str(dtype).removeprefix("torch."), candidate, "failed")
    if reason := backend.absence() or backend.objection(arguments := case.arguments(dtype, seed), dtype):
        return replace(result, status="not run", reason=reason)
    try:
        with backend.active(), forcing(candidate):
            (first, damage), (second, more_damage) = (_run(case, backend, arguments, poison) for poison in POISONS)
    except Exception as error:
        return replace(result, reason=f"raised {type(error).__name__}: {error}")

    accuracies = _accuracies(case, arguments, first)
    problems = damage or more_damage
    problems += [f"{name} {accuracy.problem}" for name, accuracy in accuracies.items() if accuracy.problem]
    if not problems:
        unsteady = [name for name in first if differing(first[name], second[name]).any()]
        problems = [
            f"{name} differs between two runs: a race, or memory read before it is written" for name in unsteady
        ]
    worst = max(accuracies.values(), key=lambda each: each.nmse / (each.nmse_limit or 1), default=Accuracy())
    return replace(
        result,
        status="failed" if problems else "passed",
        reason="; ".join(problems),
        nmse=worst.nmse,
        nmse_limit=worst.nmse_limit,
        max_error=max((accuracy.max_error for accuracy in accuracies.values()), default=0.0),
    )


def check_all(
    cases: Sequence[Case], backends: Iterable[Backend | str] = DEVICES, seed: int = 0, candidates: bool = False
) -> Iterator[Result]:
    """Checks every case in each of its dtypes. With `candidates`, also every kernel that the tuner may pick."""
    runs = [(case, dtype) for case in cases for dtype in case.dtypes]
    for backend in map(resolve, backends):
        others = _prepare(runs, backend, seed, candidates)
        for index, (case, dtype) in enumerate(runs):
            for candidate in (None, *others.get(index, ())):
                yield check(case, backend, dtype, seed, candidate)


def assert_passes(case: Case, backend: Backend | str, dtype: torch.dtype, seed: int = 0) -> None:
    """Raises `AssertionError` unless the case ran and passed."""
    result = check(case, backend, dtype, seed)
    if result.status != "passed":
        raise AssertionError(str(result))


def resolve(backend: Backend | str) -> Backend:
    if isinstance(backend, str) and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    return BACKENDS[backend] if isinstance(backend, str) else backend


def forcing(candidate: str | None) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if candidate is None else tuning.forced(lambda op, offer: candidate)


def _prepare(
    runs: Sequence[tuple[Case, torch.dtype]], backend: Backend, seed: int, candidates: bool
) -> dict[int, list[str]]:
    """Compiles the kernels of our own ops side by side. Returns the further candidates to check, by run."""
    others: dict[int, list[str]] = {}
    if backend.absence() or (backend.device.type == "cpu" and not candidates):
        return others
    # Whatever fails here fails again in the case's own run, which reports it.
    with backend.active(), contextlib.ExitStack() as compiling:
        compiling.enter_context(compile_ahead(backend.device))
        for index, (case, dtype) in enumerate(runs):
            arguments = case.arguments(dtype, seed)
            if getattr(case.function, "namespace", None) != "ferrum" or backend.objection(arguments, dtype):
                continue
            call = functools.partial(case.function, **GuardedArguments(arguments, backend.device).values)
            with contextlib.suppress(Exception):
                offers = tuning.offered(call)
                if candidates:
                    others[index] = [name for offer in offers for name in offer.options if name != offer.default]
                for name in others.get(index, ()):
                    with forcing(name):
                        call()
        with contextlib.suppress(Exception):
            compiling.close()
    return others


def outcome(case: Case, returned: Any, arguments: Arguments) -> dict[str, Tensor]:
    """What a call returned and what it mutated, by name, copied to the CPU."""
    outputs = [returned] if isinstance(returned, Tensor) else returned or ()
    named = {f"output {index}": output for index, output in enumerate(outputs)}
    named |= {name: arguments[name] for name in case.mutates if arguments.get(name) is not None}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in named.items()}


def _run(case: Case, backend: Backend, arguments: Arguments, poison: int) -> tuple[dict[str, Tensor], list[str]]:
    guarded = GuardedArguments(arguments, backend.device, poison)
    with interrupts.dispatching_to(allocations := GuardedAllocations(poison)):
        returned = case.function(**guarded.values)
    results = outcome(case, returned, guarded.values)
    return results, [*guarded.damage([name for name in case.mutates if name in results]), *allocations.damage()]


def _reference(case: Case, arguments: Arguments, dtype: torch.dtype | None) -> dict[str, Tensor]:
    copies = arguments | {
        name: value.to(dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    }
    return outcome(case, case.reference(**copies), copies)


def _accuracies(case: Case, arguments: Arguments, actual: dict[str, Tensor]) -> dict[str, Accuracy]:
    exact, peer = _reference(case, arguments, torch.float64), _reference(case, arguments, None)
    if actual.keys() != exact.keys():
        return {"the op": Accuracy(problem=f"gave {list(actual)}, expected {list(exact)}")}
    if not actual:
        return {"the op": Accuracy(problem="returned nothing, and the case names no argument that it mutates")}
    return {
        name: measure(actual[name], exact[name], peer[name], rounds=not case.exact, before=arguments.get(name))
        for name in actual
    }
