"""Runs recorded steps again."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import UntypedStorage

from torch_ferrum import interrupts
from torch_ferrum.recording.arena import View
from torch_ferrum.recording.closure import Closure
from torch_ferrum.recording.diversion import Diversion
from torch_ferrum.recording.memory import Addresses, Storages
from torch_ferrum.torch_internals import tree_leaves, tree_map_only, without_autocast


class KernelStep(NamedTuple):
    kernel: Any
    views: list[View | None]


class TorchStep(NamedTuple):
    op: Any
    arguments: tuple[Any, Any]
    results: list[View | None]


Step = KernelStep | TorchStep
Binder = Callable[[Sequence[KernelStep]], Callable[[], None]]
"""A back end's way to replay consecutive launches."""


class Recording:
    def __init__(
        self,
        steps: Sequence[Step],
        memory: UntypedStorage,
        addresses: Addresses,
        closure: Closure | None,
        written: Storages,
        diversion: Diversion,
        bind: Binder,
    ) -> None:
        self.memory = memory
        """Holds the intermediates."""
        self.written = written
        self._steps = steps  # owns the kernels and storages that the runs point to
        self._addresses, self._closure, self._diversion, self._bind = addresses, closure, diversion, bind
        self._runs = self._bound()

    def replay(self) -> None:
        if self._diversion.sink is not None:
            raise RuntimeError("a captured function cannot be replayed while another is being captured")
        if self._closure:
            self._closure.require_unchanged()
        if self._addresses.have_moved():
            self._addresses.require_followable()
            self._runs = self._bound()
            self._addresses.update()
        for run in self._runs:
            run()

    def _bound(self) -> list[Callable[[], None]]:
        runs: list[Callable[[], None]] = []
        for kind, group in itertools.groupby(self._steps, type):
            steps: list[Any] = list(group)
            runs += [self._bind(steps)] if kind is KernelStep else map(_torch_run, steps)
        return runs


def _torch_run(step: TorchStep) -> Callable[[], None]:
    (args, kwargs), targets = tree_map_only(View, View.tensor, (step.arguments, step.results))

    def run() -> None:
        with interrupts.inference_mode(), without_autocast():  # any casts are steps of their own
            for target, result in zip(targets, tree_leaves(step.op(*args, **kwargs)), strict=True):
                # Batch norm leaves empty, and an LSTM leaves out, what their meta kernels do not.
                if target is not None and result is not None and result.numel():
                    target.copy_(result)

    return run
