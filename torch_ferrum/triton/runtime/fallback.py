"""Moves on to an op's next candidate when a kernel does not compile or load.

A candidate may fail after some of its kernels have started. The next can still take over, because those write only
workspaces, or what it will write again.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.launch import Launch
from torch_ferrum.triton.runtime.compiler import KernelUnavailable, Wanted, ahead


def first_that_loads(
    candidates: Sequence[tuple[str, Callable[[], Launch]]], report: Callable[[str, Exception], None]
) -> Launch:
    """Takes names and builders, the best first. `report` hears of each that is given up."""
    (name, build), *others = candidates
    own = build()
    if not others:
        return own
    chosen = own

    def give_way(error: Exception) -> None:
        nonlocal chosen
        if chosen in (own, ask_ahead):
            report(name, error)
            chosen = first_that_loads(others, report)

    def ask_ahead(*tensors: Tensor | None) -> None:
        """Also has the next candidate compiled ahead, should this one fail."""
        nonlocal chosen
        wanted, chosen = ahead.wanted, own
        if wanted is None:
            return own(*tensors)
        outlines = [None if tensor is None else torch.empty_like(tensor, device="meta") for tensor in tensors]

        def ask_for_next(error: Exception) -> None:
            give_way(error)
            with contextlib.suppress(Exception):  # its first launch will then compile it
                chosen(*outlines)

        needed: Wanted = {}
        with interrupts.assigned(ahead, "wanted", needed):
            own(*tensors)
        for key in needed:
            wanted.setdefault(key, []).append(ask_for_next)

    def launch(*tensors: Tensor | None) -> None:
        try:
            (tried := chosen)(*tensors)
        except KernelUnavailable as error:
            if tried not in (own, ask_ahead):
                raise  # all the others have failed too
            give_way(error)
            chosen(*tensors)

    if ahead.wanted is not None:
        chosen = ask_ahead
    return launch
