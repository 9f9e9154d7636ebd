"""The dtypes, sizes and layouts that the sweep combines."""

import itertools
import random
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from benchmarks.cases.case import label

Value = TypeVar("Value")

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SIZES = ("usual", "tiny", "tenfold")
LAYOUTS = ("dense", "transposed", "sliced")


class Variant(NamedTuple):
    device: torch.device
    seed: int
    dtype: torch.dtype
    size: str
    layout: str

    def __str__(self) -> str:
        return f"{label(self.dtype)}-{self.size}-{self.layout}"

    def pick(self, tiny: Value, cpu: Value, gpu: Value) -> Value:
        """Something that is the same for usual and tenfold inputs, such as a width."""
        return tiny if self.size == "tiny" else gpu if self.device.type == "cuda" else cpu

    def amount(self, tiny: int, cpu: int, gpu: int) -> int:
        """The dimension that grows tenfold. The seed moves it by up to a fifth, off the shapes that were tuned."""
        count = round(self.pick(tiny, cpu, gpu) * random.Random(self.seed).uniform(0.8, 1.2))
        return 10 * count if self.size == "tenfold" else count

    def lay_out(self, x: Tensor) -> Tensor:
        """A copy. Only floats of two or more dimensions get another layout."""
        if self.layout == "dense" or x.dim() < 2 or not x.is_floating_point():
            return x.clone()
        if self.layout == "sliced":
            return x.new_zeros((*x.shape[:-1], x.shape[-1] + 16))[..., 8:-8].copy_(x)
        inner = int(x.dim() > 2)  # a matrix's rows, or else the channels or heads
        return x.movedim(inner, -1).clone(memory_format=torch.contiguous_format).movedim(-1, inner)


def variants(device: torch.device, seed: int, strength: int) -> list[Variant]:
    """The commonest variant, and enough others to hold every combination of `strength` of the three traits."""

    def is_wanted(dtype: int, size: int, layout: int) -> bool:
        # Latin squares, which the seed turns.
        if strength == 1:
            return (dtype + seed) % 3 == size == (layout + seed // 3) % 3
        return strength == 3 or (strength == 2 and (dtype + size + layout + seed) % 3 == 0)

    chosen = (at for at in itertools.product(range(3), repeat=3) if not any(at) or is_wanted(*at))
    return [Variant(device, seed, DTYPES[dtype], SIZES[size], LAYOUTS[layout]) for dtype, size, layout in chosen]
