"""Spends a budget of bits on the matrices whose rounding errors would cost most."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch_ferrum.quant.layout import BLOCK, Layout

_WIDTHS = (4, 5, 6, 8)
_GROUP_ERRORS = {2 * BLOCK: 1.3, BLOCK: 1.0}
"""By the size of a group, the relative squared error of trained weights. Each further bit quarters it."""


class Matrix(NamedTuple):
    """Or several that need the same layout."""

    weights: int
    width: int
    """What a group must divide."""
    sensitivity: float
    """The loss that a given relative error in it causes, in any unit."""

    def size(self, layout: Layout) -> float:
        """In bits."""
        return self.weights * (layout.bits + layout.scale_bits / layout.group)

    def loss(self, layout: Layout) -> float:
        return self.sensitivity * _GROUP_ERRORS[layout.group] / 4**layout.bits


def allocate(matrices: Sequence[Matrix], least_bits: int, most_bits: int, budget: float) -> list[Layout]:
    """Each starts in its smallest layout. The steps up that gain most for a bit are taken, while they fit."""
    widths = [bits for bits in _WIDTHS if least_bits <= bits <= most_bits]
    ladder = [Layout("int", bits, group) for bits in widths for group in _GROUP_ERRORS]
    chosen, steps = [], []
    for index, matrix in enumerate(matrices):
        rungs = [layout for layout in ladder if matrix.width % layout.group == 0]
        chosen.append(rungs[0])
        budget -= matrix.size(rungs[0])
        for low, high in itertools.pairwise(rungs):
            cost = matrix.size(high) - matrix.size(low)
            steps.append(((matrix.loss(high) - matrix.loss(low)) / cost, index, cost, low, high))
    for _, index, cost, low, high in sorted(steps, key=lambda step: step[:2]):
        if chosen[index] == low and cost <= budget:
            chosen[index], budget = high, budget - cost
    return chosen
