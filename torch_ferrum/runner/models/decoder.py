"""One decoder for every family. Its modules are named as in transformers' checkpoints."""

import copy
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.ops import backends
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.layers import Cache, Layer, OffsetNorm

_IN_FLOAT32 = (".A_log", ".dt_bias")


class Decoder(torch.nn.Module):
    """Starts with weights that have only shapes, so that a checkpoint can be checked before any memory is taken."""

    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype, cache: str | None = None) -> None:
        super().__init__()
        self.shape, self.device, self.dtype = shape, device, dtype
        self.cache_dtype = torch.int8 if cache == "int8" else dtype
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
            self.layers = torch.nn.ModuleList(shape.layer(shape, index) for index in range(len(shape.windows)))
            self.norm = shape.layer.stream_norm(shape)
            self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.constant_weight = True
        self._tie()

    def allocate(self) -> None:
        """Gives the weights memory, unwritten. They must be complete before the first call, and never change."""
        plan = dict(self._weights())
        for name, each in plan.items():
            plan[name] = each.to(self.dtype) if each.is_floating_point() and not name.endswith(_IN_FLOAT32) else each
        sizes = [each.nbytes for each in plan.values()]
        memory = backends.module(self.device, "runtime.device").weight_memory(sizes, self.device)
        for (name, planned), room in zip(plan.items(), memory, strict=True):
            owner, _, field = name.rpartition(".")
            weight = room.view(planned.dtype).view(planned.shape)
            is_float = weight.is_floating_point()
            setattr(self.get_submodule(owner), field, torch.nn.Parameter(weight, False) if is_float else weight)
        self._tie()

    def _tie(self) -> None:
        if self.shape.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids: Tensor, batch: nn.PagedBatch, caches: Sequence[Cache], rows: Tensor | None = None) -> Tensor:
        """The logits that follow each token of `ids`, or only the tokens at `rows`.

        `batch.cos_sin` stacks a table for each of `shape.ropes`.
        """
        x = self.embed_tokens(ids)
        batches = [batch._replace(cos_sin=table) for table in batch.cos_sin]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, batches[-1 if layer.window else 0], cache, rows if cache is caches[-1] else None)
        return self.lm_head(x, self.norm)

    @property
    def mixers(self) -> list[Any]:
        """Each layer's `PagedAttention` or `GatedDeltaNet`."""
        return [cast(Layer, layer).mixer for layer in self.layers]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for _, weight in self._weights())

    def outline(self) -> "Decoder":
        """The same weights with one layer of each kind and the last: it launches every kernel that the whole does."""
        kinds = {(layer.window, repr(layer)): layer for layer in list(self.layers)[:-1]}
        outline = copy.copy(self)
        outline._modules = {**self._modules, "layers": torch.nn.ModuleList([*kinds.values(), self.layers[-1]])}
        return outline

    def stored_parts(self, path: str, rows: int) -> dict[str, int]:
        """The checkpoint's modules that the module at `path` stacks, and the rows of each."""
        parent, _, module = path.rpartition(".")
        block, parts = self.get_submodule(parent), {module: rows}
        if isinstance(block, nn.PagedAttention) and module == "qkv_proj":
            queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
            parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            parts |= {"q_gate_proj": queries} if block.gated else {}
        elif isinstance(block, nn.GatedDeltaNet) and module == "in_proj":
            parts = {f"in_proj_{part}": size for part, size in zip(("qkv", "z", "b", "a"), block.widths, strict=True)}
        elif module == "gate_up_proj":
            parts = dict.fromkeys(("gate_proj", "up_proj"), cast(Any, block).down_proj.in_features)
        if isinstance(block, nn.Experts):
            parts = parts if module == "gate_up_proj" else {module: self.shape.width}
            parts = {f"{index}.{part}": size for index in range(block.count) for part, size in parts.items()}
        prefix = "" if module == "lm_head" else f"model.{path.removesuffix(module)}"
        return {prefix + part: size for part, size in parts.items()}

    def stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of a checkpoint by name, and the part of a weight that it fills."""
        return self._by_stored_name(self._weights())

    def float_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The same, with a float32 copy in place of each weight that is held in another form."""

        def in_floats(name: str, weight: Tensor) -> tuple[str, Tensor]:
            owner: Any = self.get_submodule(name.rpartition(".")[0])
            if isinstance(owner, OffsetNorm):
                return name, owner.to_stored()
            return name, weight if weight.is_floating_point() else owner.dequantize()

        return self._by_stored_name(itertools.starmap(in_floats, self._weights()))

    def _by_stored_name(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[tuple[str, str], Iterator[tuple[str, int]]] = {}
        for name, weight in weights:
            path, field = re.sub(r"\.parts\.\d+", "", name).rsplit(".", 1)  # see nn.StackedLinear
            height = 1 if weight.is_floating_point() else TILE
            parts = waiting.setdefault((path, field), iter(self.stored_parts(path, len(weight) * height).items()))
            while len(weight):
                part, rows = next(parts)
                filled, weight = weight.tensor_split([math.ceil(rows / height)])
                yield f"{part}.{field}", filled

    def _weights(self) -> list[tuple[str, Tensor]]:
        """Parameters and packed buffers in the order of their modules. A tied weight comes once."""
        state = self.state_dict(keep_vars=True)
        fields, tied = (".weight", ".bias", *_IN_FLOAT32), "lm_head.weight" if self.shape.tied else None
        return [(name, state[name]) for name in state if name.endswith(fields) and name != tied]

    def randomize(self, deviation: float) -> None:
        """Draws the weights, the same ones each time."""
        generator = torch.Generator(self.device).manual_seed(0)
        for name, weight in self.named_parameters():
            weight.normal_(1 if name.endswith("norm.weight") else 0, deviation, generator=generator)
