"""Checkpoints that store each quantized weight as several tensors: GPTQ, AWQ, compressed-tensors, FP8 and FP4."""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.ops.checks import require
from torch_ferrum.quant import fp4
from torch_ferrum.quant.grouped import Grouping, on_arrays, split_words, transposed
from torch_ferrum.runner.loader.quantization_config import bits_by_target, packing_of, weight_schemes
from torch_ferrum.runner.loader.repacking import Field, Format
from torch_ferrum.runner.loader.stored import DTYPES, FLOATS, Stored, StoredTensor, contents

_FOR_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "input_scale_ub", "input_global_scale", "output_scale"),
    *("k_scale", "v_scale", "k_bias", "v_bias", "activation_scale"),
)
_NEVER_IDLE = ("pre_quant_scale", "weight_g_idx", "weight_zero_point")
"""They change the product, so a module whose format has no place for one is refused."""
_ZERO_POINTS = ("qzeros", "weight_zero_point")
_DECIDING = (*_ZERO_POINTS, "g_idx", "weight_g_idx", "weight_shape")
"""The tensors whose values, and not only their shapes, bear on a module's format."""
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that holds each of its eight rows."""


def gather(stored: Mapping[str, StoredTensor], settings: dict[str, Any]) -> dict[str, Stored]:
    """Puts one weight in place of the tensors of each quantized module."""
    left: dict[str, Stored] = {}
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        path, _, field = name.rpartition(".")
        if field not in _FOR_ACTIVATIONS:
            left[name] = modules[path][field] = tensor
    digests, formats = _digests(stored), dict[tuple, tuple[Format, list[str]]]()
    named_bits = bits_by_target(settings)
    for path, tensors in modules.items():
        if not (reader := _reader(tensors, settings)):
            continue
        kinds = ((field, each.dtype, *each.shape, digests.get(f"{path}.{field}")) for field, each in tensors.items())
        key = (bits := named_bits.get(path, 8), *kinds)
        if key not in formats:
            try:
                formats[key] = reader(module := _Module(tensors, bits), settings), module.taken
                if left_out := [field for field in _NEVER_IDLE if field in tensors and field not in module.taken]:
                    raise ValueError(f"its {left_out[0]} is not supported")
            except ValueError as error:
                raise ValueError(f"quantized weight {path}: {error}") from None
        format, taken = formats[key]
        for field in taken:
            del left[f"{path}.{field}"]
        left[f"{path}.weight"] = format.weight(path, tensors)
    return left


def _reader(tensors: Mapping[str, StoredTensor], settings: dict[str, Any]) -> Callable[..., Format] | None:
    if "qweight" in tensors:
        return _awq if packing_of(settings) == "awq" else _gptq
    if "weight_packed" in tensors:
        return _fp4 if tensors["weight_packed"].dtype == "U8" else _packed_integers
    return {"F8_E4M3": _bytes, "I8": _bytes, "U8": _fp4}.get(tensors["weight"].dtype) if "weight" in tensors else None


def _digests(stored: Mapping[str, StoredTensor]) -> dict[str, bytes | None]:
    """Of the deciding tensors. Packed zero points that vary have none, as any such values give the same format."""
    deciding = {name: each for name, each in stored.items() if name.endswith(_DECIDING) and each.dtype in DTYPES}
    return {
        name: None
        if name.endswith(_ZERO_POINTS) and tensor.dtype == "I32" and not _is_one_word(data)
        else hashlib.sha256(data).digest()
        for (name, tensor), data in zip(deciding.items(), contents(deciding.values()), strict=True)
    }


def _is_one_word(data: bytearray) -> bool:
    """Whether all words of four bytes are the same."""
    return data[4:] == data[:-4]


class _Module:
    """The tensors of a module, and which of them its format accounts for."""

    def __init__(self, tensors: Mapping[str, StoredTensor], bits: int) -> None:
        self.tensors, self.taken = tensors, list[str]()
        self.bits = bits
        """How many of a byte's an integer uses, if each has one."""

    def has(self, field: str) -> bool:
        return field in self.tensors

    def take(self, field: str, dtypes: Collection[str], *shape: int | None) -> StoredTensor:
        """None stands for any size, and no sizes for any shape."""
        if not self.has(field):
            raise ValueError(f"the checkpoint has no {field} for it")
        tensor = self.tensors[field]
        self.taken.append(field)
        require(tensor.dtype in dtypes, field, f"have dtype {' or '.join(dtypes)}", tensor.dtype)
        fits = len(shape) == len(tensor.shape) and all(a in (None, b) for a, b in zip(shape, tensor.shape, strict=True))
        wanted = f"have shape [{', '.join(str(size or 'any') for size in shape)}]"
        require((fits or not shape) and math.prod(tensor.shape) > 0, field, wanted, tensor.shape)
        return tensor

    def groups(self, field: str, columns: int, count: int, *sizes: object) -> Tensor:
        """The group of each column. `sizes` are the config's, and count only if the last group is short."""
        if self.has(field):
            groups = self.take(field, ("I32", "I64"), columns).read()
            if (groups != -1).any():  # compressed-tensors' mark for no order
                low, high = map(int, groups.aminmax())
                require(
                    low >= 0 and high < count, field, f"hold groups from 0 to {count - 1}", low if low < 0 else high
                )
                return groups
        fitting = [size for size in sizes if isinstance(size, int) and size > 0 and math.ceil(columns / size) == count]
        if not (size := min(fitting, default=0)):
            require(columns % count == 0, "the scales", f"cut the {columns} columns into equal groups", count)
            size = columns // count
        return torch.arange(columns) // size

    def zero_points_are(self, zeros: Field, point: int) -> bool:
        tensor = self.tensors[zeros.name]
        (data,) = contents([tensor])
        return _is_one_word(data) and bool((zeros.by_row(tensor.read()[None]) == point).all())

    def format(
        self, rows: int, groups: Tensor, kind: str, bits: int, codes: Field, scales: Field, zeros: Field | None = None
    ) -> Format:
        if zeros and self.zero_points_are(zeros, 1 << bits - 1):
            zeros = None
        grouping = Grouping.of("uint" if zeros else kind, bits, DTYPES[self.tensors[scales.name].dtype], groups)
        return Format(
            (rows, len(groups)), grouping, codes.name == "qweight", codes, (scales, zeros) if zeros else (scales,)
        )


_TRANSPOSED_SCALES = Field("scales", lambda scales: scales.mT)


def _gptq(module: _Module, settings: dict[str, Any]) -> Format:
    scales = module.take("scales", FLOATS, None, None)
    count, rows = scales.shape
    words, points = module.take("qweight", ["I32"], None, rows), module.take("qzeros", ["I32"], count, None)
    bits = 32 * points.shape[1] // rows  # a config can set them layer by layer
    require(bits in (4, 8) and bits * rows == 32 * points.shape[1], "qzeros", "hold 4 or 8 bits a row", points.shape)
    groups = module.groups("g_idx", words.shape[0] * 32 // bits, count, settings.get("group_size"))
    # Version 1 stores each zero point less one, wrapping round.
    shift = int(packing_of(settings) != "gptq_v2")

    codes = Field("qweight", lambda stored: transposed(stored).view(torch.uint8))
    as_stored, middle = Field("qzeros", lambda stored: split_words(stored, bits).mT), 1 << bits - 1
    # A symmetric zero point is the middle code, whichever version the file claims to be.
    if settings.get("sym") is not False and any(module.zero_points_are(as_stored, at) for at in (middle - 1, middle)):
        return module.format(rows, groups, "int", bits, codes, _TRANSPOSED_SCALES)
    zeros = Field("qzeros", lambda stored: as_stored.by_row(stored) + shift & (1 << bits) - 1)
    return module.format(rows, groups, "int", bits, codes, _TRANSPOSED_SCALES, zeros)


def _awq(module: _Module, settings: dict[str, Any]) -> Format:
    words = module.take("qweight", ["I32"], None, None)
    columns, rows = words.shape[0], 8 * words.shape[1]
    scales = module.take("scales", FLOATS, None, rows)
    module.take("qzeros", ["I32"], scales.shape[0], rows // 8)
    groups = module.groups("g_idx", columns, scales.shape[0], settings.get("group_size"))
    codes, zeros = (Field(name, _awq_rows) for name in ("qweight", "qzeros"))
    return module.format(rows, groups, "int", 4, codes, _TRANSPOSED_SCALES, zeros)


def _awq_rows(stored: Tensor) -> Tensor:
    def nibbles(xp: Any, words: Any) -> Any:
        return xp.stack([xp.asarray(words >> 4 * place, dtype=xp.uint8) for place in _AWQ_PLACES], 2) & 15

    return on_arrays(nibbles, transposed(stored)).flatten(1, 2)


def _packed_integers(module: _Module, settings: dict[str, Any]) -> Format:
    rows, columns = module.take("weight_shape", ("I32", "I64"), 2).read().tolist()
    words = module.take("weight_packed", ["I32"], rows, None)
    bits = 32 * words.shape[1] / max(columns, 1)
    # Before compressed-tensors packed codes across words, those of 5 and 6 bits had gaps.
    is_odd = bits in (5, 6) and bits in weight_schemes(settings, "num_bits") and not module.has("weight_zero_point")
    need = f"hold 4 or 8 bits for each of {columns} columns, or 5 or 6 with no gaps and no zero points"
    require(bits in (4, 8) or is_odd, "weight_packed", need, words.shape)
    bits = int(bits)
    count, scales = _scale_grid(module, "weight_scale", rows)
    groups = module.groups("weight_g_idx", columns, count, *weight_schemes(settings, "group_size"))
    codes, zeros = _as_stored("weight_packed"), None
    if module.has("weight_zero_point"):
        module.take("weight_zero_point", ["I32"], math.ceil(rows * bits / 32), count)
        zeros = Field("weight_zero_point", lambda stored: split_words(stored.mT, bits).mT[:, :rows])
    return module.format(rows, groups, "int", bits, codes, scales, zeros)


def _bytes(module: _Module, settings: dict[str, Any]) -> Format:
    """FP8, or compressed-tensors' unpacked integers."""
    values = module.take("weight", ("F8_E4M3", "I8"), None, None)
    (rows, columns), is_float = values.shape, values.dtype == "F8_E4M3"
    blocks = list(filter(None, [settings.get("weight_block_size"), *weight_schemes(settings, "block_structure")]))
    field = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    count, scales = _scale_grid(module, field, rows, *(block[0] for block in blocks))
    if module.has("weight_zero_point"):
        points = module.take("weight_zero_point", DTYPES).read().float()
        require(not points.any(), "weight_zero_point", "be zero for weights that are not packed", float(points.max()))
    bits = module.bits if module.bits in (4, 5, 6) and not is_float else 8
    codes = _as_stored("weight") if is_float else Field("weight", functools.partial(_unsigned, bits))
    groups = module.groups("weight_g_idx", columns, count, *(block[1] for block in blocks))
    return module.format(rows, groups, "fp" if is_float else "int", bits, codes, scales)


def _unsigned(bits: int, levels: Tensor) -> Tensor:
    codes = on_arrays(lambda xp, octets: octets + (1 << bits - 1), levels.view(torch.uint8))
    if bits < 8 and on_arrays(lambda xp, rows: xp.amax(rows, -1), codes).max() >= 1 << bits:
        raise ValueError(f"a quantized weight holds values beyond the {bits} bits that the config gives it")
    return codes


def _fp4(module: _Module, settings: dict[str, Any]) -> Format:
    """ModelOpt multiplies by NVFP4's scale for the tensor, and compressed-tensors divides by it."""
    codes = _as_stored("weight_packed" if module.has("weight_packed") else "weight")
    rows, pairs = module.take(codes.name, ["U8"], None, None).shape
    columns, is_mx = 2 * pairs, module.has("weight_scale") and module.tensors["weight_scale"].dtype == "U8"
    grouping, terms = (fp4.mxfp4 if is_mx else fp4.nvfp4)(columns), [_as_stored("weight_scale")]
    module.take("weight_scale", ("F8_E4M3", "U8"), rows, columns // grouping.layout.subgroup)
    if not is_mx:
        field, power = ("weight_scale_2", 1) if codes.name == "weight" else ("weight_global_scale", -1)
        shape = module.take(field, FLOATS).shape
        require(math.prod(shape) == 1, field, "be one number", shape)
        terms.append(Field(field, lambda scales: scales.float().pow(power).view(-1, 1, 1).expand(-1, rows, 1)))
    return Format((rows, columns), grouping, False, codes, tuple(terms))


def _as_stored(name: str) -> Field:
    return Field(name, lambda stored: stored.view(torch.uint8))


def _scale_grid(module: _Module, field: str, rows: int, *block_rows: int) -> tuple[int, Field]:
    """For a scale per tensor, row, group or block: the groups in a row, and how to give each row its own."""
    scales = module.take(field, FLOATS)
    down, across = [*scales.shape, 1, 1][:2]
    height = min((each for each in (1, rows, *block_rows) if math.ceil(rows / each) == down), default=0)
    fits = len(scales.shape) <= 2 and height > 0
    require(fits, "the scales", f"have one row, {rows} rows or one for each block of rows", scales.shape)
    return across, Field(field, lambda grids: grids.view(-1, down, across).repeat_interleave(height, 1)[:, :rows])
