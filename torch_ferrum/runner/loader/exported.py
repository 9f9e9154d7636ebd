"""A loaded model's weights, named and cut as transformers' checkpoints have them: the reverse of loading."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.quant.layout import TILE, Layout
from torch_ferrum.quant.packing import Unpacked, unpack
from torch_ferrum.runner.loader import parameters
from torch_ferrum.runner.loader.weight_names import checkpoint_name
from torch_ferrum.runner.models.architecture import Mixture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import OffsetNorm
from torch_ferrum.runner.models.predictor import MultiTokenPredictor

_PIECE_BYTES = 1 << 22
"""Unpacking takes many times its input."""
_WITH_STACKS_ONLY = ("gemma4_text", "gpt_oss")
"""For these, transformers does not read a matrix for each expert."""
_EXPERT = re.compile(r"(?P<module>.*\.experts)\.\d+\.(?P<part>gate|up|down)_proj\.(?P<field>weight|bias)")


class Exported(NamedTuple):
    held: Callable[[], Tensor]
    """Floats, or the packed tiles. The other fields describe those."""
    layout: Layout | None = None
    rows: int = 0
    is_reordered: bool = False
    is_table: bool = False

    def pieces(self) -> Iterator[Unpacked]:
        """Of a packed weight."""
        assert self.layout
        tiles = self.held()
        step = math.ceil(_PIECE_BYTES / tiles[0].nbytes)
        for start in range(0, len(tiles), step):
            yield unpack(tiles[start : start + step], self.layout, self.rows - start * TILE)


def exported(model: Decoder, model_type: str) -> Iterator[tuple[str, Exported]]:
    weights = {part.name: _exported(part) for part in parameters.held_parts(model)}
    if model_type in _WITH_STACKS_ONLY and model.shape.mixture:
        weights = _with_stacked_floats(weights, model.shape.mixture)
    for name, values in model.shape.stored_constants.items():
        yield name, Exported(functools.partial(torch.tensor, values))
    for name, weight in weights.items():
        if ".q_gate_proj." in name:
            continue
        if (gates := name.replace(".q_proj.", ".q_gate_proj.")) != name and gates in weights:
            weight = _by_head(weight, weights[gates], model.shape.heads)
        name = checkpoint_name(model.shape.stored_name(name), model_type)
        yield name.replace("model.", "mtp.", 1) if isinstance(model, MultiTokenPredictor) else name, weight


def _exported(part: parameters.Part) -> Exported:
    owner: Any = part.owner
    if part.held.is_floating_point():
        return Exported(owner.to_stored if isinstance(owner, OffsetNorm) else part.held.detach)
    is_reordered, is_table = getattr(owner, "order", None) is not None, isinstance(owner, nn.QuantizedEmbedding)
    rows = min(part.rows, owner.num_embeddings if is_table else owner.out_features)  # without a last tile's padding
    return Exported(part.held.detach, Layout.parse(owner.layout), rows, is_reordered, is_table)


def _with_stacked_floats(weights: dict[str, Exported], mixture: Mixture) -> dict[str, Exported]:
    """The format has no stacks of packed matrices, so those stay single."""
    others, stacks = {}, defaultdict[str, list[Exported]](list)
    for name, weight in weights.items():
        if (expert := _EXPERT.fullmatch(name)) and not weight.layout:
            kind, suffix = "down" if expert["part"] == "down" else "gate_up", "_bias" * (expert["field"] == "bias")
            stacks[f"{expert['module']}.{kind}_proj{suffix}"].append(weight)
        else:
            others[name] = weight

    def stacked(parts: list[Exported]) -> Tensor:
        stack = torch.stack([part.held() for part in parts]).unflatten(0, (mixture.experts, -1))
        return stack.transpose(1, 2).flatten(1, 2).movedim(1, -1) if mixture.stored_interleaved else stack.flatten(1, 2)

    return others | {name: Exported(functools.partial(stacked, parts)) for name, parts in stacks.items()}


def _by_head(queries: Exported, gates: Exported, heads: int) -> Exported:
    """Each head's gates follow its queries."""

    def joined() -> Tensor:
        return torch.cat([each.held().unflatten(0, (heads, -1)) for each in (queries, gates)], 1).flatten(0, 1)

    return queries._replace(held=joined, rows=2 * queries.rows)
