"""GPTQ, AWQ, compressed-tensors and FP8 checkpoints, which store each quantized weight as several tensors."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ferrum.csrc.repack import repack
from torch_ferrum.ops.checks import require
from torch_ferrum.quant.grouped import Grouping, split_words
from torch_ferrum.runner.engine.transfer import is_asynchronous
from torch_ferrum.runner.loader.stored import DTYPES, FLOATS, Converted, Stored, StoredTensor

_SETTINGS: dict[str, dict[str, Collection[object]]] = {
    "gptq": {"bits": (4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")},
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",)},
    "compressed-tensors": {"format": ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")},
    "fp8": {"fmt": ("e4m3",)},
    "fbgemm_fp8": {},
}
"""By `quant_method`, the values that a field may have if it is present."""
_UNSUPPORTED = ("transform_config", "is_marlin_format", "adapter")
_FOR_ACTIVATIONS = ("input_scale", "input_zero_point", "input_scale_ub", "output_scale", "k_scale", "v_scale")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that holds each of its eight rows."""


def check_settings(settings: Any) -> None:
    """`settings` is the config's `quantization_config`."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    require(str(method) in _SETTINGS, "quantization_config's quant_method", f"be one of {', '.join(_SETTINGS)}", method)
    for field, allowed in _SETTINGS[str(method)].items():
        value = settings.get(field)
        supported = value is None or str(value).lower() in map(str, allowed)
        require(supported, f"{method}'s {field}", f"be one of {', '.join(map(str, allowed))}", value)
    for field in _UNSUPPORTED:
        require(not settings.get(field), f"{method}'s {field}", "be empty, as it is not supported", settings.get(field))


def gather(stored: Mapping[str, StoredTensor], settings: dict[str, Any]) -> dict[str, Stored]:
    """Puts one weight in place of the tensors of each quantized module."""
    left = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _FOR_ACTIVATIONS}
    weights: dict[str, Stored] = {}
    for name, tensor in stored.items():
        path, _, field = name.rpartition(".")
        if field == "qweight":
            reader = _awq if settings["quant_method"] == "awq" else _gptq
        elif field == "weight_packed" or (field == "weight" and tensor.dtype in ("F8_E4M3", "I8")):
            reader = _packed_integers if field == "weight_packed" else _bytes
        else:
            continue
        try:
            weights[f"{path}.weight"] = reader(_Module(path, left), settings)
        except ValueError as error:
            raise ValueError(f"quantized weight {path}: {error}") from None
    return {**left, **weights}


class _Module:
    """Takes a module's tensors out of those that are left."""

    def __init__(self, path: str, left: dict[str, StoredTensor]) -> None:
        self.path, self._left = path, left

    def has(self, field: str) -> bool:
        return f"{self.path}.{field}" in self._left

    def take(self, field: str, dtypes: Collection[str], *shape: int | None) -> StoredTensor:
        """None stands for any size, and no sizes for any shape."""
        if not self.has(field):
            raise ValueError(f"the checkpoint has no {field} for it")
        tensor = self._left.pop(f"{self.path}.{field}")
        require(tensor.dtype in dtypes, field, f"have dtype {' or '.join(dtypes)}", tensor.dtype)
        fits = len(shape) == len(tensor.shape) and all(a in (None, b) for a, b in zip(shape, tensor.shape, strict=True))
        wanted = f"have shape [{', '.join(str(size or 'any') for size in shape)}]"
        require((fits or not shape) and math.prod(tensor.shape) > 0, field, wanted, tensor.shape)
        return tensor

    def groups(self, field: str, columns: int, count: int, size: object) -> Tensor:
        """The group of each column. `size` is the config's, and counts only if the last group is short."""
        if self.has(field):
            groups = self.take(field, ("I32", "I64"), columns).read()
            if (groups != -1).any():  # compressed-tensors' mark for no order
                low, high = map(int, groups.aminmax())
                require(
                    low >= 0 and high < count, field, f"hold groups from 0 to {count - 1}", low if low < 0 else high
                )
                return groups
        if not (isinstance(size, int) and size > 0 and math.ceil(columns / size) == count):
            require(columns % count == 0, "the scales", f"cut the {columns} columns into equal groups", count)
            size = columns // count
        return torch.arange(columns) // size


def _weight(
    rows: int,
    groups: Tensor,
    kind: str,
    bits: int,
    codes: Callable[[int], Iterator[Tensor]],
    scales: StoredTensor,
    by_row: Callable[[Tensor], Tensor],
    zeros: Callable[[], Tensor] | None = None,
) -> Converted:
    """`by_row` turns the stored scales into `[N, groups]`, which is also the shape of the zero points."""
    if zeros and (zeros() == 1 << bits - 1).all():
        zeros = None
    grouping = Grouping.of("uint" if zeros else kind, bits, DTYPES[scales.dtype], groups)

    def pieces(step: int, device: torch.device) -> Iterator[Tensor]:
        all_scales, all_zeros = by_row(scales.read()), zeros() if zeros else None
        for start, piece in zip(range(0, rows, step), codes(step), strict=True):
            run = slice(start, start + step)
            blocks = grouping.blocks(piece, all_scales[run], None if all_zeros is None else all_zeros[run])
            yield repack(*blocks, is_asynchronous(device))

    return Converted([rows, len(groups)], pieces, grouping.layout, grouping.order)


def _turned(words: Tensor) -> Tensor:
    """The bytes of the transpose. Padding keeps rows that are a power of two apart from evicting each other."""
    return torch.from_numpy(np.pad(words.numpy(), ((0, 0), (0, 17)))[:, :-17].T.copy().view(np.uint8))


def _gptq(module: _Module, settings: dict[str, Any]) -> Converted:
    scales = module.take("scales", FLOATS, None, None)
    count, rows = scales.shape
    words, points = module.take("qweight", ["I32"], None, rows), module.take("qzeros", ["I32"], count, None)
    bits = 32 * points.shape[1] // rows  # a config can set them layer by layer
    require(bits in (4, 8) and bits * rows == 32 * points.shape[1], "qzeros", "hold 4 or 8 bits a row", points.shape)
    groups = module.groups("g_idx", words.shape[0] * 32 // bits, count, settings.get("group_size"))
    # Version 1 stores each zero point less one, wrapping round.
    shift = int(str(settings.get("checkpoint_format") or settings.get("format")).lower() != "gptq_v2")

    def codes(step: int) -> Iterator[Tensor]:
        return (_turned(piece) for piece in words.read().split(step, 1))

    def zeros() -> Tensor:
        stored, middle = split_words(points.read(), bits).T, 1 << bits - 1
        # A symmetric zero point is the middle code, whichever version the file claims to be.
        if settings.get("sym") is not False and any((stored == code).all() for code in (middle - 1, middle)):
            return torch.full_like(stored, middle)
        return stored + shift & (1 << bits) - 1

    return _weight(rows, groups, "int", bits, codes, scales, torch.t, zeros)


def _awq(module: _Module, settings: dict[str, Any]) -> Converted:
    words = module.take("qweight", ["I32"], None, None)
    columns, rows = words.shape[0], 8 * words.shape[1]
    scales = module.take("scales", FLOATS, None, rows)
    points = module.take("qzeros", ["I32"], scales.shape[0], rows // 8)

    def by_row(piece: Tensor) -> Tensor:
        turned = _turned(piece).numpy().view(np.int32)
        nibbles = np.stack([(turned >> 4 * place).astype(np.uint8) for place in _AWQ_PLACES], 1) & 15
        return torch.from_numpy(nibbles).flatten(0, 1)

    def codes(step: int) -> Iterator[Tensor]:
        return map(by_row, words.read().split(step // 8, 1))

    groups = module.groups("g_idx", columns, scales.shape[0], settings.get("group_size"))
    return _weight(rows, groups, "int", 4, codes, scales, torch.t, lambda: by_row(points.read()))


def _schemes(settings: dict[str, Any], field: str) -> list[Any]:
    """The values that compressed-tensors' groups of modules give to a field."""
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    return [scheme[field] for scheme in schemes if scheme.get(field)]


def _packed_integers(module: _Module, settings: dict[str, Any]) -> Converted:
    rows, columns = module.take("weight_shape", ("I32", "I64"), 2).read().tolist()
    words = module.take("weight_packed", ["I32"], rows, None)
    bits = 32 * words.shape[1] / max(columns, 1)
    require(bits in (4, 8), "weight_packed", f"hold 4 or 8 bits for each of {columns} columns", words.shape)
    bits = int(bits)
    scales = module.take("weight_scale", FLOATS)
    count, by_row = _scale_grid(scales, rows, None)
    groups = module.groups("weight_g_idx", columns, count, next(iter(_schemes(settings, "group_size")), None))

    def codes(step: int) -> Iterator[Tensor]:
        return (piece.view(torch.uint8) for piece in words.pieces(step))

    if not module.has("weight_zero_point"):
        return _weight(rows, groups, "int", bits, codes, scales, by_row)
    points = module.take("weight_zero_point", ["I32"], math.ceil(rows * bits / 32), count)

    def zeros() -> Tensor:
        return split_words(points.read().T, bits).T[:rows]

    return _weight(rows, groups, "int", bits, codes, scales, by_row, zeros)


def _bytes(module: _Module, settings: dict[str, Any]) -> Converted:
    """FP8, or compressed-tensors' unpacked integers."""
    values = module.take("weight", ("F8_E4M3", "I8"), None, None)
    (rows, columns), is_float = values.shape, values.dtype == "F8_E4M3"
    block = settings.get("weight_block_size") or next(iter(_schemes(settings, "block_structure")), None)
    scales = module.take("weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale", FLOATS)
    count, by_row = _scale_grid(scales, rows, block and block[0])
    if module.has("weight_zero_point"):
        points = module.take("weight_zero_point", DTYPES).read().float()
        require(not points.any(), "weight_zero_point", "be zero for weights that are not packed", float(points.max()))

    def codes(step: int) -> Iterator[Tensor]:
        for piece in values.pieces(step):
            if is_float and (piece.view(torch.uint8).numpy() & 0x7F).max() == 0x7F:
                raise ValueError(f"quantized weight {module.path} holds NaN")
            yield piece.view(torch.uint8) if is_float else piece.view(torch.uint8) ^ 128

    groups = module.groups("weight_g_idx", columns, count, block and block[1])
    return _weight(rows, groups, "fp" if is_float else "int", 8, codes, scales, by_row)


def _scale_grid(scales: StoredTensor, rows: int, block_rows: int | None) -> tuple[int, Callable[[Tensor], Tensor]]:
    """For a scale per tensor, row, group or block: the groups in a row, and a function that gives each row its own."""
    down, across = [*scales.shape, 1, 1][:2]
    height = 1 if down == rows else rows if down == 1 else block_rows or 1
    fits = len(scales.shape) <= 2 and math.ceil(rows / height) == down
    require(fits, "the scales", f"have one row, {rows} rows or one for each block of rows", scales.shape)
    return across, lambda grid: grid.view(down, across).repeat_interleave(height, 0)[:rows]
