"""Experts whose down projections are quantized in act-order.

Such a projection wants the hidden units in an order of its own. The gate and up projections get their rows in that
order as they are read, so a step has nothing to reorder there, and ranks can split the units between whole groups.
"""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.quant.packing import Unpacked, unpack
from torch_ferrum.runner.loader.stored import Converted, Stored

_DOWN = re.compile(r"(?P<expert>.*\.experts\.\d+)\.down_proj\.weight")
_WIDENING = [f"{part}_proj.{field}" for part in ("gate", "up") for field in ("weight", "bias")]


def with_ordered_hidden_units(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    result = dict(stored)
    for name, source in stored.items():
        if isinstance(source, Converted) and source.order is not None and (down := _DOWN.fullmatch(name)):
            result[name] = source._replace(order=None)
            for other in stored.keys() & {f"{down['expert']}.{each}" for each in _WIDENING}:
                result[other] = _with_rows_in(source.order, other, stored[other])
    return result


def _with_rows_in(order: Tensor, name: str, source: Stored) -> Converted:
    require(source.shape[0] == len(order), f"weight {name}", f"have {len(order)} rows", source.shape)

    def pieces(count: int, device: torch.device) -> Iterator[Tensor]:
        whole = torch.cat(list(source.pieces(count, device)))
        rows = order.to(whole.device)
        if source.layout is None:
            yield whole[rows]
        else:
            layout, codes, scales, factors = unpack(whole, source.layout, len(rows))
            yield Unpacked(layout, codes[rows], scales[rows], None if factors is None else factors[rows]).pack()

    return Converted(source.shape, pieces, source.layout, source.order)
