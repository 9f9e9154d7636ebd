"""A decoder's weights as a checkpoint sees them: their memory, and the stored tensor that fills each part."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torch_ferrum import interrupts, nn
from torch_ferrum.ops import backends
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import OffsetNorm


@interrupts.in_inference_mode(False)  # torch counts no writes to an inference tensor
def allocate(model: Decoder) -> None:
    """Gives the weights memory, unwritten. They must be complete before the first call."""
    plan = model.weights()
    for name, each in plan.items():
        owner, _, field = name.rpartition(".")
        stays = field in getattr(model.get_submodule(owner), "float32_fields", ())
        plan[name] = each.to(torch.float32 if stays else model.dtype) if each.is_floating_point() else each
    hosts = tuple(f"{path}." for path, module in model.named_modules() if hasattr(module, "has_weights_on_host"))
    runtime, sizes = backends.module(model.device, "runtime.device"), {name: plan[name].nbytes for name in plan}
    memory = {name: runtime.host_memory(sizes.pop(name), model.device) for name in plan if name.startswith(hosts)}
    memory.update(zip(sizes, runtime.weight_memory([*sizes.values()], model.device), strict=True))
    for name, planned in plan.items():
        owner, _, field = name.rpartition(".")
        weight = memory[name].view(planned.dtype).view(planned.shape)
        is_float = weight.is_floating_point()
        setattr(model.get_submodule(owner), field, torch.nn.Parameter(weight, False) if is_float else weight)
    model.tie_weights()


def randomize(model: Decoder, deviation: float) -> None:
    """Draws the weights, the same ones each time."""
    generator = torch.Generator(model.device).manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(1 if re.search(r"norm(_\d)?\.weight|scalar|scale$", name) else 0, deviation, generator=generator)


def stored_parts(model: Decoder, path: str, rows: int) -> dict[str, int]:
    """The checkpoint's modules that the module at `path` stacks, and the rows of each."""
    parent, _, module = path.rpartition(".")
    block, parts = model.get_submodule(parent), {module: rows}
    if hasattr(block, "stored_parts") and (own := cast(Any, block).stored_parts(module)):
        parts = own
    elif model.shape.stored_stacked:
        pass
    elif isinstance(block, nn.PagedAttention) and module == "qkv_proj":
        queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
        parts = {f"{part}_proj": queries if part == "q" else keys for part in block.parts}
        parts |= {"q_gate_proj": queries} if block.gated else {}
    elif isinstance(block, nn.GatedDeltaNet) and module == "in_proj":
        parts = {f"in_proj_{part}": size for part, size in zip(("qkv", "z", "b", "a"), block.widths, strict=True)}
    elif module == "gate_up_proj":
        parts = dict.fromkeys(("gate_proj", "up_proj"), cast(Any, block).down_proj.in_features)
    if isinstance(block, nn.Experts):
        parts = parts if module == "gate_up_proj" else {module: rows // block.count}
        parts = {f"{index}.{part}": size for index in range(block.count) for part, size in parts.items()}
    prefix = "" if module == "lm_head" else f"model.{path.removesuffix(module)}"
    return {prefix + part: size for part, size in parts.items()}


class Part(NamedTuple):
    """A tensor of a checkpoint, and the part of a module's weight that it fills."""

    name: str
    held: Tensor
    rows: int
    owner: torch.nn.Module


def held_parts(model: Decoder) -> Iterator[Part]:
    return _parts(model, model.weights().items())


def stored_weights(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a checkpoint by name, and the part of a weight that it fills."""
    return (part[:2] for part in held_parts(model))


def float_weights(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """The same, with a float32 copy in place of each weight that is held in another form."""

    def in_floats(name: str, weight: Tensor) -> tuple[str, Tensor]:
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, OffsetNorm):
            return name, owner.to_stored()
        return name, weight if weight.is_floating_point() else owner.dequantize()

    return (part[:2] for part in _parts(model, itertools.starmap(in_floats, model.weights().items())))


def _parts(model: Decoder, weights: Iterable[tuple[str, Tensor]]) -> Iterator[Part]:
    waiting: dict[tuple[str, str], Iterator[tuple[str, int]]] = {}
    for name, weight in weights:
        path, field = re.sub(r"\.parts\.\d+", "", name).rsplit(".", 1)  # see nn.StackedLinear
        height, owner = 1 if weight.is_floating_point() else TILE, model.get_submodule(name.rpartition(".")[0])
        parts = waiting.setdefault((path, field), iter(stored_parts(model, path, len(weight) * height).items()))
        while len(weight):
            part, rows = next(parts)
            filled, weight = weight.tensor_split([math.ceil(rows / height)])
            yield Part(f"{part}.{field}", filled, rows, owner)
