"""Gives a decoder the quantized modules that a checkpoint's weights need."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.quant.layout import TILE
from torch_ferrum.quant.packing import unpack
from torch_ferrum.runner.loader import parameters
from torch_ferrum.runner.loader.stored import Converted, Stored, expert_names
from torch_ferrum.runner.loader.weight_names import EMBEDDING, HEAD
from torch_ferrum.runner.models.decoder import Decoder

FLOATS_ONLY = re.compile(r"\.(kv_b_proj|block_inject_weight)\.weight")
"""Matrices of ops that take no packed weight."""


def with_needed_floats(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The same weights, with those unpacked that cannot stay packed."""
    return {
        name: _unpacked(each) if each.layout and FLOATS_ONLY.search(name) else each for name, each in stored.items()
    }


def _unpacked(source: Stored) -> Converted:
    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        assert source.layout
        whole = unpack(torch.cat([*source.pieces(rows, device)]), source.layout, source.shape[0]).dequantize()
        yield whole if source.order is None else whole[:, source.order.argsort().to(whole.device)]

    return Converted(source.shape, pieces)


def install(model: Decoder, stored: Mapping[str, Stored]) -> None:
    """The new modules have only shapes, like the rest, except for their column orders."""
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Experts) and not _gate_and_up_alike(f"model.{path}", module.count, stored):
            module.separate_gate_and_up()
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Embedding) and (layout := stored[f"model.{path}.weight"].layout):
            rows, width = module.weight.shape
            table = nn.QuantizedEmbedding(rows, width, str(layout), device="meta", dtype=model.dtype)
            model.set_submodule(path, table)
        elif isinstance(module, nn.Linear):
            names = [f"{part}.weight" for part in parameters.stored_parts(model, path, module.out_features)]
            sources = [stored[EMBEDDING if name == HEAD and model.shape.tied else name] for name in names]
            if any(source.layout for source in sources):
                if isinstance(block := model.get_submodule(path.rpartition(".")[0]), nn.Experts):
                    _check_stackable(names, sources)
                    model.set_submodule(path, _stack(module, sources, block.count, model.device))
                else:
                    model.set_submodule(path, _projection(module, sources, model.device))


def allow_rounding(model: Decoder, activations: str) -> None:
    """Not in the head, whose errors reach the logits undamped."""
    for module in model.layers.modules():
        if isinstance(module, nn.QuantizedLinear):
            module.activations = activations


def _order(source: Stored) -> Tensor:
    return torch.arange(source.shape[1], dtype=torch.int32) if source.order is None else source.order


def _gate_and_up_alike(path: str, count: int, stored: Mapping[str, Stored]) -> bool:
    def alike(gate: Stored, up: Stored) -> bool:
        return gate.layout == up.layout and (gate.order is up.order or torch.equal(_order(gate), _order(up)))

    sources = [stored[name] for name in expert_names(path, count, "gate_up")]
    return all(map(alike, sources[::2], sources[1::2]))


def _stack(planned: nn.Linear, sources: list[Stored], count: int, device: torch.device) -> nn.QuantizedLinear:
    """A projection of `count` experts. Its `order` has a row for each."""
    sizes = (planned.in_features, planned.out_features, str(sources[0].layout))
    module = nn.QuantizedLinear(*sizes, planned.bias is not None, "meta")
    if any(source.order is not None for source in sources):
        module.order = torch.stack([_order(source) for source in sources[:: len(sources) // count]]).to(device)
    return module


def _check_stackable(names: list[str], sources: list[Stored]) -> None:
    for name, source in zip(names, sources, strict=True):
        if source.layout != sources[0].layout or source.shape[0] % TILE:
            need = f"be packed like {names[0]} ({sources[0].layout or 'not at all'}), in whole tiles of {TILE} rows"
            raise ValueError(f"weight {name} must {need}, got {source.shape[0]} rows of {source.layout or 'floats'}")


def _projection(planned: nn.Linear, sources: list[Stored], device: torch.device) -> torch.nn.Module:
    def kind(at: int) -> tuple[object, ...]:
        """Neighbours of one kind share a launch."""
        source = sources[at]
        return source.layout, None if source.order is None else source.order.tolist(), source.shape[0] % TILE and at + 1

    def part(run: list[Stored], **steps: Any) -> torch.nn.Module:
        first, sizes = run[0], (run[0].shape[1], sum(source.shape[0] for source in run))
        options = {"bias": planned.bias is not None, "device": "meta", **steps}
        module: Any = (
            nn.QuantizedLinear(*sizes, str(first.layout), **options) if first.layout else nn.Linear(*sizes, **options)
        )
        if first.order is not None:
            module.order = first.order.to(device, copy=True)
        module.constant_weight, module.float32_fields = planned.constant_weight, getattr(planned, "float32_fields", ())
        for name in module.float32_fields:  # a router's selection bias
            setattr(module, name, getattr(planned, name))
        return module

    runs = [[sources[at] for at in run] for _, run in itertools.groupby(range(len(sources)), kind)]
    if len(runs) == 1:
        return part(runs[0], activation=planned.activation, gated=planned.gated)
    return nn.StackedLinear([part(run) for run in runs], planned.activation if planned.gated else None)
