"""Picks the candidate that an op runs: a forced one, a saved one, or the default."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.launch import Candidates, Launch
from torch_ferrum.tuning import store
from torch_ferrum.tuning.call import CIRCUMSTANCES, TunedCall, TuningError, log, summary
from torch_ferrum.tuning.search import TunedProblem
from torch_ferrum.tuning.session import Session

DEFAULT_BUDGET = 600.0

Picker = Callable[[str, Candidates], str]
Item = TypeVar("Item")

_caches: list[dict] = []
_pickers: dict[object, Picker] = {}
_sessions: dict[object, Session] = {}


def choice_cache() -> dict:
    """A new dictionary for what depends on `choose`. It is emptied whenever the answers may have changed."""
    _caches.append({})
    return _caches[-1]


def forget_choices() -> None:
    for cache in _caches:
        cache.clear()


@interrupts.contextmanager
def enabled(
    budget: float = DEFAULT_BUDGET, retune: bool = False, on_result: Callable[[TunedProblem], object] | None = None
) -> Iterator[list[TunedProblem]]:
    """In this block, in all threads, an op's first call on each problem tunes it. Gives the list of results so far.

    `budget` limits the seconds spent on tuning. A problem with a saved result is left alone unless `retune` is set.
    """
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, got {budget!r}")
    store.reload()
    session = Session(budget, retune, on_result)
    with _in_force(_sessions, session):
        yield session.results


def forced(pick: Picker) -> contextlib.AbstractContextManager[None]:
    """In this block, in all threads, an op with candidates runs the one that `pick(op, candidates)` names."""
    return _in_force(_pickers, pick)


def offered(run: Callable[[], object]) -> list[Candidates]:
    """Calls `run` on the default choices, and returns what each of its distinct op calls had to choose from."""
    seen: list[Candidates] = []

    def note(op: str, candidates: Candidates) -> str:
        seen.append(candidates)
        return candidates.default

    with forced(note):
        run()
    return seen


def choose(candidates: Candidates, call: TunedCall) -> Launch:
    _require(candidates, call, "fallback", candidates.fallback)
    _require(candidates, call, "default", candidates.default)
    if pick := _innermost(_pickers):
        name = pick(call.op, candidates)
        _require(candidates, call, "forced candidate", name)
        return candidates.options[name]()
    session = _innermost(_sessions)
    return _tuning_first(session, candidates, call) if session else _saved_or_default(candidates, call)


def _require(candidates: Candidates, call: TunedCall, role: str, name: str) -> None:
    if name not in candidates.options:
        among = ", ".join(candidates.options) or "none"
        raise TuningError(f"ferrum.{call.op} ({candidates.problem}): the {role} {name!r} is not a candidate: {among}")


@interrupts.contextmanager
def _in_force(stack: dict[object, Item], item: Item) -> Iterator[None]:
    block = object()

    def end() -> None:
        stack.pop(block, None)
        forget_choices()

    with interrupts.finishing(end):
        stack[block] = item
        forget_choices()
        yield


def _innermost(stack: dict[object, Item]) -> Item | None:
    return next(reversed([*stack.values()]), None)


def _tuning_first(session: Session, candidates: Candidates, call: TunedCall) -> Launch:
    """Tunes when launched, not when planned: a plan made during a capture is kept, and serves later calls too."""
    settled: Launch | None = None

    def launch(*tensors: Tensor | None) -> None:
        nonlocal settled
        if settled is None and session in _sessions.values() and session.settle(candidates, call, tensors):
            settled = _saved_or_default(candidates, call)
        (settled or _saved_or_default(candidates, call))(*tensors)

    return launch


def _default(candidates: Candidates, call: TunedCall) -> Launch:
    """A back end that loads a kernel at its first launch may find only then that it needs the next candidate."""
    first_that_loads = getattr(call.backend("runtime.device"), "first_that_loads", None)
    if first_that_loads is None:
        return candidates.options[candidates.default]()

    def report(name: str, error: Exception) -> None:
        _warn_once(
            f"ferrum.{call.op} ({candidates.problem}): {name!r} gives way to the next candidate: {summary(error)}"
        )

    names = sorted(candidates.options, key=lambda name: (name != candidates.default, name == candidates.fallback))
    return first_that_loads([(name, candidates.options[name]) for name in names], report)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _saved_or_default(candidates: Candidates, call: TunedCall) -> Launch:
    name, build_default = store.saved(call, candidates.problem), functools.partial(_default, candidates, call)
    if name is None or name == candidates.default or name not in candidates.options:
        return build_default()
    chosen: Launch | None = None

    # The result may come from a neighbour in the same bucket, and kernels compile only when they are launched.
    def launch(*tensors: Tensor | None) -> None:
        nonlocal chosen
        try:
            chosen = chosen or candidates.options[name]()
            chosen(*tensors)
        except CIRCUMSTANCES:
            raise
        except Exception as error:
            chosen = build_default()
            log.warning(
                "ferrum.%s (%s): the saved choice %r failed: %s", call.op, candidates.problem, name, summary(error)
            )
            chosen(*tensors)

    return launch
