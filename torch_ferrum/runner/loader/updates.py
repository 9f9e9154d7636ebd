"""New values for a loaded model's weights. They take the same way in as a checkpoint's."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.ops.checks import require
from torch_ferrum.quant.layout import Layout
from torch_ferrum.runner.loader import parameters, quantizer, weights
from torch_ferrum.runner.loader.sharded_tables import whole_tables
from torch_ferrum.runner.loader.stored import FLOATS, Stored, in_memory
from torch_ferrum.runner.loader.weight_names import (
    EMBEDDING,
    HEAD,
    decoder_name,
    expert_matrices,
    is_text,
    renamed,
    with_separate_gates,
)
from torch_ferrum.runner.models.decoder import Decoder

if TYPE_CHECKING:
    from torch_ferrum.runner.parallel.ranks import Ranks
    from torch_ferrum.runner.parallel.shards import Shard

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_PIECE_SIZE = 2**24  # elements that are converted at once


class WeightUpdater:
    """`whole` is the model in floats, before it is split among ranks. Only its shapes are used.

    `layouts` are those of `quantize`. `shares_head` says that the config ties the head, even if the checkpoint held a
    copy of it.
    """

    def __init__(self, whole: Decoder, layouts: Mapping[str, Layout], shares_head: bool = False) -> None:
        self._whole, self._layouts, self._shares_head = whole.shape, layouts, shares_head
        self._shapes = {name: list(weight.shape) for name, weight in parameters.stored_weights(whole)}
        self.shard: Shard | None = None

    def check(self, model: Decoder, named: NamedTensors, ranks: "Ranks | None") -> dict[str, Stored]:
        """Returns what `write` takes. If one rank raises, all do."""
        held = dict(parameters.stored_weights(model))
        try:
            with interrupts.no_grad():
                given = _by_decoder_name(named, self._whole.stored_constants)
                tensors = self._with_one_head(renamed(given, self._whole))
                stored = self._stored(tensors, held)
                summary = sorted(_checked_extremes(tensors, model.dtype).items())
        except Exception:
            if ranks:
                with contextlib.suppress(ValueError):  # this rank knows the cause
                    ranks.agree("new weights", "refused")
            raise
        # transformers ties a head that is stored as a copy, and then lists only the embedding.
        lacks_head = self._shares_head and HEAD in held and EMBEDDING in stored and HEAD not in stored
        is_copy = lacks_head and torch.equal(held[HEAD], held[EMBEDDING])
        if all(ranks.agree("new weights", summary, is_copy) if ranks else [is_copy]):
            stored[HEAD] = stored[EMBEDDING]
        stored |= weights.offset_norms(model, stored)
        stored = quantizer.rounded(stored, self._layouts)
        return {name: self.shard.part_of(name, source) for name, source in stored.items()} if self.shard else stored

    def check_modules(self, model: Decoder) -> None:
        """Raises if the user has changed which weights the model has, so that its config no longer describes it."""
        if odd := dict(parameters.stored_weights(model)).keys() ^ self._shapes.keys():
            raise ValueError(f"the model's modules no longer match its config: it has gained or lost {min(odd)}")

    def _with_one_head(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state dict names a tied weight twice."""
        if self._whole.tied and (head := tensors.pop(HEAD, None)) is not None:
            table = tensors.setdefault(EMBEDDING, head)
            if not table.is_set_to(head) and not torch.equal(table, head.to(table.device)):
                raise ValueError(f"{HEAD} is tied to {EMBEDDING} in this model, so they must be equal")
        return tensors

    def _stored(self, tensors: dict[str, Tensor], held: dict[str, Tensor]) -> dict[str, Stored]:
        mixture = self._whole.mixture
        matrices = (part for name, tensor in tensors.items() for part in expert_matrices(name, tensor, mixture))
        tables, others = whole_tables({name: in_memory(tensor) for name, tensor in matrices})
        stored = with_separate_gates(others, self._whole) | tables
        for name, source in stored.items():
            if name not in self._shapes:
                raise ValueError(f"the model has no weight {name}; names are like {next(reversed(self._shapes))}")
            require(
                source.shape == self._shapes[name], f"weight {name}", f"have shape {self._shapes[name]}", source.shape
            )
            if not (name in self._layouts or held[name].is_floating_point()):
                raise ValueError(f"weight {name} is quantized in the checkpoint; load a float model with quantize")
        return stored


def write(model: Decoder, stored: Mapping[str, Stored]) -> None:
    """In place, so that captured steps stay valid. If Ctrl-C cuts it short, it is finished first."""
    waiting = [(stored[name], weight) for name, weight in parameters.stored_weights(model) if name in stored]

    def write_the_rest() -> None:
        with interrupts.no_grad():
            while waiting:
                weights.fill(*waiting[-1], _PIECE_SIZE)
                waiting.pop()
        weights.synchronize(model.device)  # the products read their weights ahead of earlier work

    with interrupts.finishing(write_the_rest):
        write_the_rest()


def _by_decoder_name(named: NamedTensors, constants: Container[str]) -> dict[str, Tensor]:
    pairs = named.items() if isinstance(named, Mapping) else named
    if not isinstance(pairs, Iterable) or isinstance(pairs, str):
        raise TypeError(f"update_weights takes pairs of a name and a tensor, got {type(named).__name__}")
    tensors: dict[str, Tensor] = {}
    owners: dict[int, str] = {}
    for pair in pairs:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"update_weights takes pairs of a name and a tensor, got {type(pair).__name__}")
        if not is_text(pair[0]) or decoder_name(pair[0]) in constants:
            continue
        name, tensor = decoder_name(pair[0]), pair[1]
        _check_tensor(name, tensor)
        if name in tensors:
            raise ValueError(f"weight {name} is given twice")
        owner = owners.setdefault(tensor.data_ptr(), name)
        if isinstance(pairs, Iterator) and owner != name and {owner, name} != {EMBEDDING, HEAD}:
            raise ValueError(
                f"weights {owner} and {name} share memory. Nothing is written until all have come, so an iterator "
                "cannot reuse a buffer; yield copies, or pass a list if they are meant to be equal"
            )
        tensors[name] = tensor.detach()
    return tensors


def _check_tensor(name: str, tensor: object) -> None:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not isinstance(tensor, Tensor):
        hint = "; gather it with full_tensor()" if hasattr(tensor, "full_tensor") else ""
        raise TypeError(f"weight {name} must be a plain tensor, got {type(tensor).__name__}{hint}")
    if tensor.dtype not in FLOATS.values():
        raise TypeError(f"weight {name} must hold floats of 16 bits or more, got {tensor.dtype}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"weight {name} must be dense and have values, got {tensor.layout} on {tensor.device}")


def _checked_extremes(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, list[float]]:
    """Each tensor's least and greatest value. They also show if ranks were given different weights."""
    queued = {name: torch.stack(tensor.aminmax()) for name, tensor in tensors.items()}
    extremes = {name: pair.tolist() for name, pair in queued.items()}
    for name, pair in extremes.items():
        for value in pair:
            require(abs(value) <= torch.finfo(dtype).max, f"weight {name}", f"be finite in {dtype}", value)
    return extremes
