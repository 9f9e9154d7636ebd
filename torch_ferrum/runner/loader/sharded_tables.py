"""Qwen4's n-gram tables, which checkpoints cut into shards of rows. In FP8, all shards share one scale."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.quant.packing import Unpacked
from torch_ferrum.quant.rounding import layout_for
from torch_ferrum.runner.loader.stored import FLOATS, Converted, Stored, StoredTensor, check_floats

_SHARD = re.compile(r"(?P<table>.*\.ngram_embedding)\.shard_(?P<index>\d+)\.(?P<field>.*)")

Source = TypeVar("Source", bound=Stored)


def whole_tables(stored: Mapping[str, Source]) -> tuple[dict[str, Stored], dict[str, Source]]:
    """The tables by the names of their weights, and all other tensors."""
    shards: dict[str, dict[int, Stored]] = defaultdict(dict)
    others = {}
    for name, source in stored.items():
        if not (match := _SHARD.fullmatch(name)):
            others[name] = source
        elif match["field"] == "weight":
            shards[match["table"]][int(match["index"])] = source
        else:
            raise ValueError(f"an n-gram table must hold floats, or FP8 with one scale, but the checkpoint has {name}")
    tables: dict[str, Stored] = {}
    for path, by_index in shards.items():
        if missing := set(range(len(by_index))) - by_index.keys():
            raise ValueError(f"the checkpoint has no weight {path}.shard_{min(missing)}.weight")
        parts = [by_index[index] for index in range(len(by_index))]
        tables[f"{path}.weight"] = _joined(path, parts, others.pop(f"{path}.weight_scale", None))
    return tables, others


def _joined(path: str, parts: Sequence[Stored], scale: Stored | None) -> Converted:
    for index, part in enumerate(parts):
        name, fits = f"{path}.shard_{index}.weight", len(part.shape) == 2 and part.shape[1:] == parts[0].shape[1:]
        require(fits, f"weight {name}", "be a matrix as wide as the first shard", part.shape)
        if scale is None:
            check_floats(name, part)
        else:
            dtype = getattr(part, "dtype", None)
            require(dtype == "F8_E4M3", f"weight {name}", "have dtype F8_E4M3, as the table has a scale", dtype)
    shape = [sum(part.shape[0] for part in parts), parts[0].shape[1]]

    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        return (piece for part in parts if part.shape[0] for piece in part.pieces(rows, device))

    if scale is None:
        return Converted(shape, lambda rows, device: _regrouped(pieces(rows, device), rows))
    if not (isinstance(scale, StoredTensor) and scale.dtype in FLOATS and math.prod(scale.shape) == 1):
        raise ValueError(f"{path}.weight_scale must be one float, got the shape {scale.shape}")
    layout, factor = layout_for("fp8", shape[1]), float(scale.read())

    def packed(rows: int, device: torch.device) -> Iterator[Tensor]:
        for codes in _regrouped((piece.view(torch.uint8) for piece in pieces(rows, device)), rows):
            scales = torch.full((len(codes), shape[1] // layout.group, 1), factor, dtype=torch.float32, device=device)
            yield Unpacked(layout, codes, scales).pack()

    return Converted(shape, packed, layout)


def _regrouped(pieces: Iterable[Tensor], rows: int) -> Iterator[Tensor]:
    """In pieces of `rows`, but for the last. A shard may end inside a tile of a packed table."""
    held: Tensor | None = None
    for piece in pieces:
        held = piece if held is None or not len(held) else torch.cat([held, piece])
        while len(held) >= rows:
            yield held[:rows]
            held = held[rows:]
    if held is not None and len(held):
        yield held
