"""Runs candidates on scratch copies of one call's tensors, and compares what they leave with the fallback's result."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_ferrum.launch import Launch
from torch_ferrum.tuning import acceptance
from torch_ferrum.tuning.call import Inconclusive, TunedCall
from torch_ferrum.tuning.scratch import Scratch, bits, span_bytes

SMALL = 64 << 20
"""An input that is only read is copied up to this many bytes. Larger ones, like a KV cache, are used in place."""
SPARSEST = 16
"""A written view whose span is this many times its size, and not small, is not worth copying."""
FOOTPRINT = 6
"""Three copies of each written tensor, and the temporaries of a comparison."""


class Trial:
    def __init__(self, call: TunedCall, tensors: Sequence[Tensor | None]) -> None:
        present = {at: tensor for at, tensor in enumerate(tensors) if tensor is not None and tensor.numel()}
        self._exact = call.exact
        self._fresh = [at for at in present if at < call.outputs]
        self._mutated = [at for at in present if at in call.written]
        self._targets = self._fresh + self._mutated
        self._inputs = [tensor for at, tensor in present.items() if at not in self._fresh]
        copied = {at: tensor for at, tensor in present.items() if at in self._targets or span_bytes(tensor) <= SMALL}
        _require_room(call, list(copied.values()))

        self._scratch = {at: Scratch(tensor) for at, tensor in copied.items()}
        for at, scratch in self._scratch.items():
            if at in self._fresh:
                scratch.tensor.fill_(1)
            else:
                scratch.load()
        self.tensors = [self._scratch[at].tensor if at in copied else tensor for at, tensor in enumerate(tensors)]
        self._start = {at: scratch.memory.clone() for at, scratch in self._scratch.items()}
        self._expected: dict[int, Tensor] = {}

    def learn(self, fallback: Launch) -> None:
        """Takes the fallback's result as the truth. From then on, what it overwrites starts out poisoned."""
        self.run(fallback)
        self._expected = {at: self._scratch[at].memory.clone() for at in self._targets}
        for at in self._fresh:
            start, expected = (self._scratch[at].within(each[at]) for each in (self._start, self._expected))
            start[...] = math.nan if start.is_floating_point() else ~expected

        # An `out` tensor or a cache slot may hold the answer already, which would let an idle candidate pass.
        # The elements that come out the same from NaN are those which the op overwrites without reading.
        floats = [at for at in self._mutated if self._start[at].is_floating_point()]
        if floats:
            self.reset()
            for at in floats:
                self._scratch[at].memory.fill_(math.nan)
            fallback(*self.tensors)
            for at in floats:
                self._start[at].masked_fill_(self._scratch[at].memory == self._expected[at], math.nan)
            if self.fault(fallback):  # Another result reads them first, as with the state of a convolution.
                for at in floats:
                    self._scratch[at].load()
                    self._start[at].copy_(self._scratch[at].memory)

    def reset(self) -> None:
        for at, scratch in self._scratch.items():
            scratch.memory.copy_(self._start[at])

    def run(self, launch: Launch) -> None:
        self.reset()
        launch(*self.tensors)

    def bound(self, launch: Launch) -> Callable[[], None]:
        return functools.partial(launch, *self.tensors)

    def fault(self, launch: Launch) -> str | None:
        """What is wrong with the launch's result, if anything."""
        self.run(launch)
        for at, scratch in self._scratch.items():
            if at not in self._targets:
                if not torch.equal(bits(scratch.memory), bits(self._start[at])):
                    return "it writes to an input"
            elif not scratch.memory.is_floating_point():
                if not torch.equal(scratch.memory, self._expected[at]):
                    return "integer results differ"
            else:
                # Untouched elements may be garbage, and a large cache of them would drown an error in the rest.
                touched = self._changed(at, scratch.memory) | self._changed(at, self._expected[at])
                expected, got = self._expected[at][touched], scratch.memory[touched]
                if fault := acceptance.disagreement(expected, got, acceptance.nmse_limit(got.dtype)):
                    return fault
                if self._exact and not torch.equal(bits(expected), bits(got)):
                    return "its bits differ from the fallback's, which batch invariance forbids"
        return None

    def results(self, *, expected: bool) -> list[Tensor]:
        """The values that the fallback wrote, or the last launch. Fresh outputs count in full."""
        memory = self._expected if expected else {at: self._scratch[at].memory for at in self._targets}
        fresh = [self._scratch[at].within(memory[at]) for at in self._fresh]
        return fresh + [memory[at][self._changed(at, self._expected[at])] for at in self._mutated]

    def inputs_are_finite(self) -> bool:
        # Unlike `isfinite`, these reductions need no memory, and they pass NaN on.
        return all(x.amax().isfinite() and x.amin().isfinite() for x in self._inputs if x.is_floating_point())

    def _changed(self, at: int, memory: Tensor) -> Tensor:
        """A NaN that stays NaN is unchanged, whatever its bits."""
        return (memory != self._start[at]) & ~(memory.isnan() & self._start[at].isnan())


def _require_room(call: TunedCall, copied: Sequence[Tensor]) -> None:
    for tensor in copied:
        if span_bytes(tensor) > max(SMALL, SPARSEST * tensor.nbytes):
            raise Inconclusive(f"it writes a sparse view, whose copy would take {span_bytes(tensor) >> 20} MiB")
    needed = FOOTPRINT * sum(map(span_bytes, copied))
    if needed > SMALL and needed > call.backend("runtime.device").free_bytes(call.device):
        raise Inconclusive(f"scratch copies would need {needed >> 20} MiB, which is more than is free")
