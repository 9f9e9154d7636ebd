"""Reads a GGUF file's tensors as weights, and takes back the ways in which llama.cpp's converter rearranges them."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from torch_ferrum.csrc.repack import repack
from torch_ferrum.ops.checks import require
from torch_ferrum.quant import fp4, ggml
from torch_ferrum.quant.layout import TILE
from torch_ferrum.quant.packing import unpack
from torch_ferrum.runner.engine.transfer import is_asynchronous
from torch_ferrum.runner.loader.gguf.header import Entry
from torch_ferrum.runner.loader.stored import DTYPES, FLOATS, HOST, Converted, Stored, in_memory

_SCALE = re.compile(
    r"(.*(?:attn_\w+|ffn_(?:gate|up|down)(?:_shexp)?|ffn_(?:gate|up|gate_up)_exps|ssm_\w+)|output)\.scale"
)
"""Those that can only be a matrix's own. Some families give `ffn_down_exps.scale` another meaning."""


def with_scales(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """An NVFP4 matrix takes in the tensor of its scale. The scale of its input is left out, as x keeps its bits."""
    kept = {name: entry for name, entry in entries.items() if not name.endswith(".input_scale")}
    for name in [name for name in kept if name.endswith(".scale")]:
        own, scale = name.removesuffix("scale") + "weight", kept[name]
        if own in kept and kept[own].type_name == "NVFP4":
            shape = kept[own].shape[:-2] or [1]
            fits = scale.type_name in FLOATS and scale.shape == shape
            require(fits, f"tensor {name}", f"hold floats of shape {shape}", f"{scale.type_name} {scale.shape}")
            kept[own] = kept[own]._replace(scales=tuple(kept.pop(name).data.read().tolist()))
        elif _SCALE.fullmatch(name):
            raise ValueError(f"tensor {name} is supported only beside a weight of type NVFP4")
    return kept


def unchanged(entry: Entry) -> Stored:
    return entry.data if entry.type_name in FLOATS else _packed(entry, entry.data.pieces)


def computed(name: str, entry: Entry, function: Callable[[Tensor], Tensor]) -> Converted:
    """`function` of a small tensor, which it gets whole and in float32."""
    fits = entry.type_name in FLOATS or len(entry.shape) == 2
    require(fits, f"tensor {name}", "hold floats, or be a matrix", entry.shape)
    return in_memory(function(in_floats(entry)))


def in_floats(entry: Entry) -> Tensor:
    """All of a tensor, in float32."""
    if entry.type_name in FLOATS:
        return entry.data.read().float()
    rows = math.prod(entry.shape[:-1])
    matrix = entry.data._replace(shape=[rows, entry.data.shape[-1]])
    packed = _packed(entry, matrix.pieces)
    assert packed.layout
    return unpack(next(packed.pieces(rows, HOST)), packed.layout, rows).dequantize().view(entry.shape)


def without_interleaving(entry: Entry, head_size: int) -> Converted:
    """llama.cpp's RoPE pairs neighbours, so some files interleave the two halves of each head's rows."""

    def pieces(rows: int) -> Iterator[Tensor]:
        for piece in entry.data.pieces(rows + -rows % math.lcm(TILE, head_size)):
            yield piece.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)

    return _packed(entry, pieces)


def with_rows(entry: Entry, order: numpy.ndarray) -> Converted:
    """Row i is the file's row `order[i]`. Neighbours are read together."""
    row_bytes = entry.data.nbytes // entry.shape[0]

    def pieces(rows: int) -> Iterator[Tensor]:
        for wanted in numpy.split(order, range(rows, len(order), rows)):
            data = torch.empty(len(wanted), row_bytes, dtype=torch.uint8, device="cpu")
            cuts = numpy.flatnonzero(numpy.diff(wanted) != 1) + 1
            for start, stop in itertools.pairwise([0, *cuts.tolist(), len(wanted)]):
                entry.data.read_into(data[start:stop].view(-1), int(wanted[start]) * row_bytes)
            yield data.view(DTYPES[entry.data.dtype]).view(len(wanted), *entry.data.shape[1:])

    return _packed(entry._replace(shape=[len(order), *entry.shape[1:]]), pieces)


def with_columns(entry: Entry, order: numpy.ndarray, run: int) -> Stored:
    """Column i is the file's column `order[i]`, in runs of `run`. If those cut blocks, x is reordered instead."""
    if (numpy.diff(order) == 1).all():
        return unchanged(entry)
    if entry.type_name in ggml.TYPES and run % ggml.TYPES[entry.type_name].layout.group:
        return _packed(entry, entry.data.pieces)._replace(order=torch.from_numpy(order.argsort()).int())
    runs = torch.from_numpy(order[::run] // run)

    def pieces(rows: int) -> Iterator[Tensor]:
        return (piece.unflatten(1, (len(runs), -1))[:, runs].flatten(1) for piece in entry.data.pieces(rows))

    return _packed(entry, pieces)


def split(name: str, entry: Entry, heights: Sequence[int]) -> list[Entry]:
    """The parts of a tensor that stacks the rows of several."""
    require(entry.shape[0] == sum(heights), f"tensor {name}", f"have {sum(heights)} rows", entry.shape)
    data, row_bytes = entry.data, entry.data.nbytes // max(entry.shape[0], 1)
    return [
        entry._replace(
            shape=[rows, *entry.shape[1:]],
            data=data._replace(offset=data.offset + start * row_bytes, shape=[rows, *data.shape[1:]]),
        )
        for start, rows in zip(itertools.accumulate(heights, initial=0), heights, strict=False)
    ]


def unstacked(name: str, entry: Entry, parts: int) -> list[Entry]:
    """Of `[experts, parts * rows, ...]`: each part of each expert."""
    (count, rows, *rest), data = entry.shape, entry.data
    require(rows > 0 and rows % parts == 0, f"weight {name}", f"stack {parts} matrices for each expert", entry.shape)
    flat = entry._replace(shape=[count * rows, *rest], data=data._replace(shape=[count * rows, *data.shape[2:]]))
    matrices = enumerate(split(name, flat, [rows // parts] * (count * parts)))
    return [each._replace(scales=entry.scales[at // parts : at // parts + 1]) for at, each in matrices]


def _packed(entry: Entry, read: Callable[[int], Iterator[Tensor]]) -> Converted:
    """`read` gives about so many rows at a time, as the file holds them."""
    kind = ggml.block_type(entry.type_name, entry.shape[-1]) if entry.type_name in ggml.TYPES else None

    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        for piece in read(rows + -rows % TILE):
            if kind:
                piece = repack(kind, piece, is_asynchronous(device))
                for scale in entry.scales:
                    fp4.rescale(piece, kind.layout, scale)
            yield piece

    return Converted(entry.shape, pieces, kind.layout if kind else None)
