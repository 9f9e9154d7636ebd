"""`quantize=`: which layout each matrix of a float checkpoint gets, and its rounding on the way in."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.quant import allocation, rounding
from torch_ferrum.quant.layout import Layout
from torch_ferrum.runner.loader import parameters
from torch_ferrum.runner.loader.packed import FLOATS_ONLY
from torch_ferrum.runner.loader.stored import HOST, Converted, Stored
from torch_ferrum.runner.loader.weight_names import EMBEDDING, HEAD
from torch_ferrum.runner.models.decoder import Decoder

_GATES = re.compile(r"\.(gate|shared_expert_gate|router\.proj|in_proj_a|in_proj_b)\.weight")
"""Tiny matrices whose errors would change the choice of experts, or add up in a state."""
_LAYER_BITS = {"int4": 4.79, "int5": 5.64, "int6": 6.55}
"""For each weight in the layers, on average: just under what llama.cpp's Q4_K_M, Q5_K_M and Q6_K take."""
_HEAD_BITS = 6.55
"""What the head adds to the budget for each of its weights. All three hold it in Q6_K."""

_SENSITIVITY = {"qkv_proj": 3.5, "o_proj": 0.5, "gate_up_proj": 2.0, "down_proj": 1.0}
"""How the KL divergence divides among a middle layer's projections when all are rounded alike."""
_OTHER_SENSITIVITY = 2.0
_HEAD_SENSITIVITY = 3.0
"""For each layer of the model."""
_BY_DEPTH = {0: 3.0, -2: 64.0, -1: 32.0}
"""Factors for the first MLP and for the last two, which take the few massive activations out of the stream."""
_SUPER_WEIGHT, _SUPER_SENSITIVITY = 1.5, 32.0
"""A down projection writes such activations if its peak is that many times the median one, and has this sensitivity."""
_PIECE_ROWS = 256


class _Unit(NamedTuple):
    """Matrices with one layout: a projection's parts, which share a launch, or all experts, as transformers needs."""

    names: list[str]
    sensitivity: float


def layouts_for(model: Decoder, stored: Mapping[str, Stored], scheme: str) -> dict[str, Layout]:
    """By name, for the matrices of `model`, which is still in floats."""
    if packed := [name for name, source in stored.items() if source.layout]:
        raise ValueError(f"quantize needs a float checkpoint, but {packed[0]} is quantized already")
    matrices = {name: each for name, each in stored.items() if len(each.shape) == 2}
    matrices = {name: each for name, each in matrices.items() if not (_GATES.search(name) or FLOATS_ONLY.search(name))}
    layouts = {name: _plain_layout(name, source, scheme) for name, source in matrices.items()}
    if scheme not in _LAYER_BITS:
        return layouts
    units, sizes, budget = _units(model, matrices), [], 0.0
    for path, (names, sensitivity) in units.items():
        weights = sum(math.prod(matrices[name].shape) for name in names)
        sizes.append(allocation.Matrix(weights, math.gcd(*(matrices[name].shape[1] for name in names)), sensitivity))
        budget += weights * (_HEAD_BITS if path == "lm_head" else _LAYER_BITS[scheme])
    # Experts leave so much of the budget that all else would get 8 bits, and every token would have to read those.
    bits = int(scheme[-1])
    chosen = allocation.allocate(sizes, bits, bits + 2 if model.shape.mixture else 8, budget)
    return layouts | {name: layout for unit, layout in zip(units.values(), chosen, strict=True) for name in unit.names}


def _units(model: Decoder, matrices: Mapping[str, Stored]) -> dict[str, _Unit]:
    units, massive = dict[str, _Unit](), _with_super_weights(matrices)
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            names = [f"{part}.weight" for part in parameters.stored_parts(model, path, module.out_features)]
            names = [EMBEDDING if name == HEAD and model.shape.tied else name for name in names]
            key = "experts" if isinstance(model.get_submodule(path.rpartition(".")[0]), nn.Experts) else path
            earlier, sensitivity = units.get(key, _Unit([], 0))
            if names := [name for name in names if name in matrices]:
                own = _SUPER_SENSITIVITY if names[0] in massive else _sensitivity(path, len(model.layers))
                units[key] = _Unit(earlier + names, sensitivity + own)
    return units


def _with_super_weights(matrices: Mapping[str, Stored]) -> set[str]:
    """See "The Super Weight in Large Language Models" (Yu et al., 2024). This reads the dense down projections."""
    peaks = {name: _peak(source) for name, source in matrices.items() if name.endswith(".mlp.down_proj.weight")}
    usual = statistics.median(peaks.values() or [0])
    return {name for name, peak in peaks.items() if peak > _SUPER_WEIGHT * usual}


def _peak(source: Stored) -> float:
    """The largest magnitude over the root mean square."""
    largest = squares = 0.0
    for piece in source.pieces(_PIECE_ROWS, HOST):
        largest = max(largest, float(piece.abs().max()))
        squares += float(torch.linalg.vector_norm(piece.float())) ** 2
    return largest / (math.sqrt(squares / math.prod(source.shape)) or 1)


def rounded(stored: Mapping[str, Stored], layouts: Mapping[str, Layout]) -> dict[str, Stored]:
    """The same weights, with those that have a layout rounded as they are read."""
    return {name: _rounded(source, layouts[name]) if name in layouts else source for name, source in stored.items()}


def _rounded(source: Stored, layout: Layout) -> Converted:
    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        return (rounding.round_to(layout, piece).pack() for piece in source.pieces(rows, device))

    return Converted(source.shape, pieces, layout)


def _plain_layout(name: str, source: Stored, scheme: str) -> Layout:
    try:
        return rounding.layout_for(scheme, source.shape[1])
    except ValueError as error:
        raise ValueError(f"weight {name} cannot be quantized: {error}") from None


def _sensitivity(path: str, layers: int) -> float:
    if not (layer := re.match(r"layers\.(\d+)\.", path)):
        return _HEAD_SENSITIVITY * layers if path == "lm_head" else _OTHER_SENSITIVITY
    index, name = int(layer[1]), path.rpartition(".")[2]
    depth = _BY_DEPTH.get(index - layers) or _BY_DEPTH.get(index, 1) if name in ("gate_up_proj", "down_proj") else 1
    return _SENSITIVITY.get(name, _OTHER_SENSITIVITY) * depth
