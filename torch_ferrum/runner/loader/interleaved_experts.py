"""gpt-oss's stacks of experts, in which the rows of the gate and the up projection take turns.

Float matrices are stored transposed. In MXFP4 they are not, and each stack is a tensor of blocks and one of scales.
"""

import functools
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.quant import fp4
from torch_ferrum.quant.layout import BLOCK
from torch_ferrum.runner.loader.repacking import Field, Format
from torch_ferrum.runner.loader.stored import FLOATS, Converted, Stored, StoredTensor

_STACK = re.compile(r"(?P<module>.*\.experts)\.(?P<kind>gate_up|down)_proj(?P<suffix>|_bias|_blocks|_scales)")


def with_single_experts(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    single: dict[str, Stored] = {}
    for name, source in stored.items():
        if not (stack := _STACK.fullmatch(name)):
            single[name] = source
        elif stack["suffix"] == "_blocks":
            single.update(_from_mxfp4(stack, source, stored.get(name.removesuffix("blocks") + "scales")))
        elif stack["suffix"] != "_scales":
            single.update(_from_floats(stack, source))
    return single


def expert_matrices(name: str, tensor: Tensor, experts: int) -> Iterator[tuple[str, Tensor]]:
    """Takes a stack in memory apart."""
    if (stack := _STACK.fullmatch(name)) and stack["suffix"] in ("", "_bias"):
        _check_floats(stack, list(tensor.shape))
        require(len(tensor) == experts, f"weight {name}", f"stack the matrices of {experts} experts", tensor.shape)
        for own, expert, rows in _parts(stack, experts):
            yield own, tensor[expert].t()[rows]
    else:
        yield name, tensor


def _parts(stack: re.Match[str], experts: int) -> Iterator[tuple[str, int, slice]]:
    """The name of each weight in a stack, its expert, and its rows among that expert's."""
    projections, field = stack["kind"].split("_"), "bias" if stack["suffix"] == "_bias" else "weight"
    for expert in range(experts):
        for at, projection in enumerate(projections):
            yield f"{stack['module']}.{expert}.{projection}_proj.{field}", expert, slice(at, None, len(projections))


def _check_floats(stack: re.Match[str], shape: list[int]) -> None:
    axes = ["experts", "outputs"] if stack["suffix"] else ["experts", "inputs", "outputs"]
    fits = len(shape) == len(axes) and 0 not in shape and shape[-1] % len(stack["kind"].split("_")) == 0
    require(fits, f"weight {stack[0]}", f"have shape [{', '.join(axes)}]", shape)


def _of_expert(stack: StoredTensor, expert: int) -> StoredTensor:
    return stack._replace(offset=stack.offset + expert * (stack.nbytes // stack.shape[0]), shape=stack.shape[1:])


def _from_floats(stack: re.Match[str], source: Stored) -> Iterator[tuple[str, Stored]]:
    if not isinstance(source, StoredTensor) or source.dtype not in FLOATS:
        raise ValueError(f"weight {stack[0]} must hold floats")
    _check_floats(stack, source.shape)

    def pieces(own: StoredTensor, rows: slice, count: int, device: torch.device) -> Iterator[Tensor]:
        return (piece.contiguous() for piece in next(own.pieces(own.shape[0], device)).t()[rows].split(count))

    for name, expert, rows in _parts(stack, source.shape[0]):
        shape = [source.shape[-1] // rows.step, *source.shape[1:-1]]
        yield name, Converted(shape, functools.partial(pieces, _of_expert(source, expert), rows))


def _from_mxfp4(stack: re.Match[str], blocks: Stored, scales: Stored | None) -> Iterator[tuple[str, Stored]]:
    if not (isinstance(blocks, StoredTensor) and isinstance(scales, StoredTensor)):
        raise ValueError(f"the checkpoint has no scales for {stack[0]}")
    parts, name = len(stack["kind"].split("_")), f"weight {stack[0]}"
    require(blocks.dtype == scales.dtype == "U8", name, "hold bytes, like its scales", [blocks.dtype, scales.dtype])
    fits = len(scales.shape) == 3 and blocks.shape == [*scales.shape, BLOCK // 2] and 0 not in blocks.shape
    need = f"have shape [experts, outputs, blocks, {BLOCK // 2}], with a scale for each block"
    require(fits and blocks.shape[1] % parts == 0, name, need, [blocks.shape, scales.shape])
    shape = (blocks.shape[1] // parts, blocks.shape[2] * BLOCK)

    def format_of(part: int) -> Format:
        codes, terms = (Field(each, lambda both: both[:, part::parts].flatten(2).contiguous()) for each in tensors)
        return Format(shape, fp4.mxfp4(shape[1]), False, codes, (terms,))

    tensors = {"blocks": blocks, "scales": scales}
    formats = list(map(format_of, range(parts)))
    for own, expert, rows in _parts(stack, blocks.shape[0]):
        fields = {field: _of_expert(tensor, expert) for field, tensor in tensors.items()}
        yield own, formats[rows.start].weight(own.removesuffix(".weight"), fields)
