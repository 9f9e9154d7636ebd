"""From the tensors of a quantized module to a packed weight, on the GPU if there is one.

A mixture has tens of thousands of small modules. Converting each alone would take far longer than reading it, so those
of one format go through the same ops together.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.csrc.repack import repack
from torch_ferrum.quant.fp4 import Fp4
from torch_ferrum.quant.grouped import Grouping, on_arrays
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.loader.stored import BatchedRead, Converted, StoredModule, StoredTensor, read_stack

_DEVICE_TURN = threading.Lock()
"""A conversion's temporaries are several times its input. In turns, all readers use the same memory for them."""


class Field(NamedTuple):
    name: str
    by_row: Callable[[Tensor], Tensor]
    """From a stack of the stored tensors to `[modules, rows, :]`."""


@dataclass(frozen=True, eq=False)
class Format:
    """All that modules of one kind and shape have in common."""

    shape: tuple[int, int]
    grouping: Grouping | Fp4
    is_transposed: bool
    """Whether the weight's rows run along the last dimension of the stored codes."""
    codes: Field
    terms: tuple[Field, ...]
    """The scales, and whatever else `grouping.blocks` takes."""

    def weight(self, path: str, tensors: Mapping[str, StoredTensor]) -> Converted:
        module, grouping = StoredModule(path, tensors), self.grouping
        batch = None if self.shape[0] % TILE else BatchedRead(self._convert, module)
        return Converted(
            list(self.shape),
            lambda step, device: self._pieces(module, step, device),
            grouping.layout,
            grouping.order,
            batch,
        )

    def _convert(self, modules: Sequence[StoredModule], device: torch.device) -> Tensor:
        codes = read_stack([module.tensors[self.codes.name] for module in modules], device)
        return self._pack(modules, codes, self._terms(modules, device))

    def _pieces(self, module: StoredModule, step: int, device: torch.device) -> Iterator[Tensor]:
        codes, terms = module.tensors[self.codes.name], self._terms([module], device)
        if self.is_transposed:
            pieces = iter(read_stack([codes], device)[0].split(step * codes.shape[1] // self.shape[0], 1))
        else:
            pieces = codes.pieces(
                step * codes.shape[0] // self.shape[0], device
            )  # it may hold another weight's rows too
        for start, piece in zip(range(0, self.shape[0], step), pieces, strict=True):
            yield self._pack([module], piece[None], [each[start : start + step] for each in terms])

    def _terms(self, modules: Sequence[StoredModule], device: torch.device) -> list[Tensor]:
        """Each `[all modules' rows, groups]`."""
        return [
            field.by_row(read_stack([module.tensors[field.name] for module in modules], device)).flatten(0, 1)
            for field in self.terms
        ]

    def _pack(self, modules: Sequence[StoredModule], stored: Tensor, terms: list[Tensor]) -> Tensor:
        with contextlib.nullcontext() if stored.is_cpu else _DEVICE_TURN:
            codes = self.codes.by_row(stored)
            layout = self.grouping.layout
            if layout.kind == "fp":
                _check_below(modules, on_arrays(lambda xp, octets: octets & 0x7F, codes), 0x7F, "NaN")
            elif layout.codebook:
                limit = 0xFF if layout.factors == "e8m0" else 0x7F
                _check_below(modules, terms[0], limit, "a scale that is negative or NaN")
                for own in terms[1:]:
                    _check_below(modules, ~own.isfinite(), 1, "a scale for the tensor that makes it NaN or infinite")
            kind, blocks = self.grouping.blocks(codes.flatten(0, 1), *terms)
            return repack(kind, blocks) if blocks.is_cpu else kind.read(blocks).pack()


def _check_below(modules: Sequence[StoredModule], octets: Tensor, limit: int, fault: str) -> None:
    largest = on_arrays(lambda xp, rows: xp.amax(rows, 1), octets.reshape(len(modules), -1))
    for module, octet in zip(modules, largest.tolist(), strict=True):
        if octet >= limit:
            raise ValueError(f"quantized weight {module.path} holds {fault}")
