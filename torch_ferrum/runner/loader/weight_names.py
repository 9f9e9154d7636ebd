"""Checkpoints name and cut the same weights in several ways. The decoder reads one.

In it, each expert has matrices of its own, and gated attention's gates are apart from its queries.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.loader import interleaved_experts
from torch_ferrum.runner.loader.stored import Stored, StoredTensor, expert_names, matrices_of, rows_of
from torch_ferrum.runner.models.architecture import Architecture, Mixture

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")
_OTHER_PREFIX = re.compile(
    r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|visual|mtp)\."
)
_PREDICTOR = re.compile(r"(model\.)?mtp\.")
_MIXTRAL = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
_STACK = re.compile(r"(?P<module>.*\.experts)\.(?P<kind>gate_up|down)_proj")
_QUERIES = re.compile(r".*\.self_attn\.q_proj\.(weight|bias)")

Weight = TypeVar("Weight")
Part = Callable[[Mapping[str, Any]], dict[str, Any]]
"""Picks some of a checkpoint's weights, as `text_part` does."""


def is_text(name: str) -> bool:
    """False for the parts that see or hear, or that predict further tokens."""
    return not _OTHER_PREFIX.match(name)


def decoder_name(name: str) -> str:
    for old, new in _MIXTRAL.items() if ".block_sparse_moe." in name else ():
        name = name.replace(old, new)
    return _TEXT_PREFIX.sub("" if "lm_head" in name else "model.", name)


def checkpoint_name(name: str, model_type: str) -> str:
    """The reverse of `decoder_name`, for a checkpoint of text alone."""
    for old, new in _MIXTRAL.items() if model_type == "mixtral" else ():
        name = name.replace(new, old)
    return name


def text_part(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {decoder_name(name): weight for name, weight in weights.items() if is_text(name)}


def predictor_part(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The layer that predicts further tokens, whose names start with `mtp.`."""
    return {name.removeprefix("model."): weight for name, weight in weights.items() if _PREDICTOR.match(name)}


def renamed(weights: Mapping[str, Weight], shape: Architecture) -> dict[str, Weight]:
    return {own: weight for name, weight in weights.items() if (own := shape.weight_name(name))}


def with_single_experts(stored: Mapping[str, Stored], mixture: Mixture | None) -> dict[str, Stored]:
    if mixture and mixture.stored_interleaved:
        return interleaved_experts.with_single_experts(stored)
    return dict(part for name, source in stored.items() for part in _experts(name, source))


def with_separate_gates(stored: Mapping[str, Stored], shape: Architecture) -> dict[str, Stored]:
    return dict(part for name, source in stored.items() for part in _queries_and_gates(name, source, shape))


def _experts(name: str, source: Stored) -> Iterator[tuple[str, Stored]]:
    if stack := _STACK.fullmatch(name):
        if not isinstance(source, StoredTensor) or len(source.shape) != 3:
            raise ValueError(f"weight {name} must be a stack of float matrices, got {source.shape}")
        yield from matrices_of(name, source, stack["module"], stack["kind"]).items()
    else:
        yield name, source


def expert_matrices(name: str, tensor: Tensor, mixture: Mixture | None) -> Iterator[tuple[str, Tensor]]:
    """Takes a stack of experts in memory apart."""
    experts = mixture.experts if mixture else 0
    if mixture and mixture.stored_interleaved:
        yield from interleaved_experts.expert_matrices(name, tensor, experts)
    elif stack := _STACK.fullmatch(name):
        parts = len(stack["kind"].split("_"))
        fits = tensor.dim() == 3 and len(tensor) == experts
        require(fits, f"weight {name}", f"stack the matrices of {experts} experts", tensor.shape)
        matrices = (matrix for expert in tensor for matrix in expert.tensor_split(parts))
        yield from zip(expert_names(stack["module"], experts, stack["kind"]), matrices, strict=True)
    else:
        yield name, tensor


def _queries_and_gates(name: str, source: Stored, shape: Architecture) -> Iterator[tuple[str, Stored]]:
    if shape.gated_attention and _QUERIES.fullmatch(name):
        size, rows = shape.head_size, 2 * shape.heads * shape.head_size
        require(source.shape[:1] == [rows], f"weight {name}", f"have {rows} rows to match the config", source.shape)
        require(size % TILE == 0, "the head size of gated attention", f"be a multiple of {TILE}", size)
        for first, module in ((0, "q_proj"), (size, "q_gate_proj")):
            heads = [range(start, start + size) for start in range(first, rows, 2 * size)]
            yield name.replace("q_proj", module), rows_of(name, source, heads)
    else:
        yield name, source
