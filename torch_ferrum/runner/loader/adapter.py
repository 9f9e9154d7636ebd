"""A PEFT LoRA adapter, merged into the weights as they are read. What a merge would not reproduce is refused."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.files import ADAPTER_CONFIG, Files
from torch_ferrum.runner.loader.stored import Converted, Stored, StoredTensor, check_floats
from torch_ferrum.runner.loader.weight_names import EMBEDDING, HEAD, decoder_name, is_text

_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model alone. PiSSA and its like train on a changed one."""
_VARIANT = re.compile(
    r"use_\w+|\w+_config|layer_replication|alora_invocation_tokens|target_parameters|trainable_token_indices"
)
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "loftq_config", "runtime_config", "velora_config")
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?"
)


class Adapter:
    def __init__(self, files: Files) -> None:
        self.files, self._settings = files, files.json(ADAPTER_CONFIG)
        kind, start = self._settings.get("peft_type"), self._settings.get("init_lora_weights")
        if kind != "LORA":
            raise self._refusal(f"its peft_type is {kind!r}, not LORA")
        if start not in _PLAIN_STARTS:
            raise self._refusal(f"init_lora_weights={start!r} also changes the base model's weights")
        for name, value in self._settings.items():
            if value and _VARIANT.fullmatch(name) and name not in _HARMLESS:
                raise self._refusal(f"it sets {name}")

    def base(self) -> tuple[str, str | None]:
        """The name and revision of the model that it was trained on."""
        if not isinstance(name := self._settings.get("base_model_name_or_path"), str) or not name:
            raise ValueError(f"the adapter {self.files.name} names no base model: pass that, and this as the adapter")
        return name, self._settings.get("revision")

    def merged(self, base: Mapping[str, Stored], tied: bool) -> dict[str, Stored]:
        """`base` is by the decoder's names. If `tied`, its embedding is also its head, unless it has one."""
        stored = {**base}
        copies: dict[str, Stored] = {}
        factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in self._tensors.items():
            if factor := _FACTOR.fullmatch(name):
                factors[factor["module"]][factor["part"]] = tensor
            elif (own := _replaced(name)) not in {*base, HEAD}:
                raise self._refusal(f"the model has no place for its tensor {name}")
            else:
                (copies if self._is_trained_copy(name) else stored)[own] = tensor
        # PEFT wraps the embedding and the head one by one, so a change to either leaves the other as it was.
        changed = {*copies, *(decoder_name(f"{path}.weight") for path in factors)}
        if tied and changed & {EMBEDDING, HEAD} and EMBEDDING in stored:
            stored.setdefault(HEAD, stored[EMBEDDING])
        stored |= copies
        for path, tensors in factors.items():
            stored |= self._merged_module(path, tensors, stored)
        return stored

    def vocab_size(self) -> int | None:
        """An adapter that was trained with added tokens holds the whole embedding."""
        tables = (tensor for name, tensor in self._tensors.items() if _replaced(name) == EMBEDDING)
        return next((table.shape[0] for table in tables if table.shape), None)

    @functools.cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        found = self.files.tensors("adapter_model.safetensors")
        named = {name.removeprefix("base_model.model."): tensor for name, tensor in found.items()}
        if not (tensors := {name: tensor for name, tensor in named.items() if is_text(name)}):
            raise self._refusal("it holds no tensor for the language model")
        for name, tensor in tensors.items():
            check_floats(name, tensor)
        return tensors

    def _is_trained_copy(self, name: str) -> bool:
        path = name.rpartition(".")[0]
        return any(path.endswith(module) for module in self._settings.get("modules_to_save") or ())

    def _merged_module(
        self, path: str, tensors: dict[str, StoredTensor], stored: Mapping[str, Stored]
    ) -> dict[str, Stored]:
        name, bias = (decoder_name(f"{path}.{field}") for field in ("weight", "bias"))
        if len((weight := self._floats(name, stored)).shape) != 2:
            raise self._refusal(f"{name} is not a matrix")
        is_table = tensors.keys() == {"embedding_A", "embedding_B"}
        if not is_table and tensors.keys() - {"B.bias", "magnitude_vector"} != {"A", "B"}:
            raise self._refusal(f"for {path} it holds {', '.join(f'lora_{each}' for each in sorted(tensors))}")
        rows, columns = weight.shape
        rank = math.prod(tensors["embedding_A" if is_table else "A"].shape[:1])
        shapes = {"A": [rank, columns], "B": [rows, rank], "embedding_A": [rank, rows], "embedding_B": [columns, rank]}
        for part, tensor in tensors.items():
            shape = shapes.get(part, [rows])
            need = f"have shape {shape} to fit the model"
            require(rank > 0 and tensor.shape == shape, f"the adapter's {path}.lora_{part}", need, tensor.shape)
        scale = self._alpha(path) / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        merged = {name: _plus_low_rank(weight, tensors, scale)}
        if added := tensors.get("B.bias"):
            merged[bias] = _plus_vector(self._floats(bias, stored), added, scale)
        return {**merged}

    def _floats(self, name: str, stored: Mapping[str, Stored]) -> Stored:
        if name not in stored:
            raise self._refusal(f"it changes {name}, which the model does not have")
        if stored[name].layout:
            raise self._refusal(f"{name} is quantized; load the float model with this adapter and quantize")
        check_floats(name, stored[name])
        return stored[name]

    def _alpha(self, path: str) -> float:
        patterns: dict[str, Any] = self._settings.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = next(own, self._settings.get("lora_alpha", 8))
        require(isinstance(alpha, int | float), "the adapter's lora_alpha", "be a number", alpha)
        return alpha

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"the adapter {self.files.name} cannot be merged: {cause}")


def _replaced(name: str) -> str:
    """The model's weight that a whole tensor in an adapter takes the place of."""
    return decoder_name(name.replace(".base_layer.", "."))


def _plus_low_rank(weight: Stored, tensors: dict[str, StoredTensor], scale: float) -> Converted:
    """`weight + scale * B @ A` in float32. DoRA then gives each row the length that it has learnt."""

    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        held = {part: tensor.read().float().to(device) for part, tensor in tensors.items()}
        b, a = (held["B"], held["A"]) if "A" in held else (held["embedding_A"].T, held["embedding_B"].T)
        start = 0
        for piece in weight.pieces(rows, device):
            run = slice(start, start := start + len(piece))
            merged = torch.addmm(piece.to(device).float(), b[run], a, alpha=scale)
            if "magnitude_vector" in held:
                merged *= (held["magnitude_vector"][run] / merged.norm(dim=1))[:, None]
            yield merged

    return Converted(weight.shape, pieces)


def _plus_vector(bias: Stored, added: StoredTensor, scale: float) -> Converted:
    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        for own, more in zip(bias.pieces(rows, device), added.pieces(rows, device), strict=True):
            yield own.float() + scale * more.float()

    return Converted(bias.shape, pieces)
