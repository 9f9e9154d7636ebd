"""The block types of GGUF files whose bits cannot just be moved into a layout.

The IQ1, IQ2 and IQ3 types store an index into a grid of points for each four or eight weights. A point's coordinates
take only a few values, so each becomes a code of its own: that takes more memory, but no lookup in memory.

Each decoder turns blocks `[:, bytes]` into the three fields of `nibble_blocks`.
"""

import functools

import gguf
import numpy as np
from numpy.typing import NDArray

from torch_ferrum.quant.codebooks import CODEBOOKS

Fields = tuple[NDArray, NDArray, NDArray]


def joined(codes: NDArray, factors: NDArray, scales: NDArray) -> NDArray:
    fields = (codes, factors.astype(np.uint8), scales.astype(np.float32))
    return np.concatenate([np.ascontiguousarray(each).reshape(len(codes), -1).view(np.uint8) for each in fields], 1)


def _nibbles(codes: NDArray) -> NDArray:
    """Each row as one integer."""
    return (codes << 4 * np.arange(codes.shape[1])).sum(1).astype(f"<u{codes.shape[1] // 2}")


def _grid(type_name: str) -> NDArray:
    kind = getattr(gguf.quants, type_name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape)


def _as_codes(levels: NDArray, codebook: str) -> NDArray:
    return _nibbles((levels[..., None] == CODEBOOKS[codebook].levels).argmax(-1))


@functools.cache
def _points(type_name: str, codebook: str) -> NDArray:
    return _as_codes(_grid(type_name), codebook)


@functools.cache
def _shifted_points() -> NDArray:
    """IQ1's grid, an eighth up and then an eighth down, in eighths."""
    return _as_codes(np.concatenate([8 * _grid("IQ1_S") + 1, 8 * _grid("IQ1_S") - 1]), "iq1m3")


@functools.cache
def _mirrored_points() -> NDArray:
    """The same, with the second half negated, so that it has the levels of the first."""
    return _as_codes(np.concatenate([8 * _grid("IQ1_S") + 1, 1 - 8 * _grid("IQ1_S")]), "iq1s2")


@functools.cache
def _signs(bits: int, with_parity: bool) -> NDArray:
    """From a bit for each of eight weights to the top bits of their codes. With parity, the eighth evens the count."""
    negative = np.arange(256)[:, None] >> np.arange(8) & 1
    if with_parity:
        negative[:, 7] = negative[:, :7].sum(1) & 1
    return _nibbles(negative << bits - 1)


def _cut(words: NDArray, width: int, count: int) -> NDArray:
    """The lowest `count` fields of each word, in turn."""
    fields = [words >> shift & (1 << width) - 1 for shift in range(0, count * width, width)]
    return np.stack(fields, -1).reshape(len(words), -1)


def _words(blocks: NDArray, start: int, end: int, size: int) -> NDArray:
    return np.ascontiguousarray(blocks[:, start:end]).view(f"<u{size}")


@np.errstate(invalid="ignore")  # a NaN stays one, as in the other types
def _scale(half: NDArray, unit: float) -> NDArray:
    return half.view(np.float16).astype(np.float32) * unit


def _signed(magnitudes: NDArray, signs: NDArray, factors: NDArray, blocks: NDArray, unit: float) -> Fields:
    """IQ2 and IQ3 start with their scale, and their factors are odd."""
    return magnitudes.view(np.uint32) | signs, 2 * factors + 1, _scale(_words(blocks, 0, 2, 2), unit)


def iq1_s(blocks: NDArray) -> Fields:
    rest = _words(blocks, 34, 50, 2)
    is_down = rest >> 15
    index = blocks[:, 2:34] | _cut(rest, 3, 4) << 8 | is_down.repeat(4, 1) << 11
    factors = (2 * (rest >> 12 & 7) + 1).astype(np.int8) * (1 - 2 * is_down.astype(np.int8))
    return _mirrored_points().take(index), factors, _scale(_words(blocks, 0, 2, 2), 1 / 8)


def iq1_m(blocks: NDArray) -> Fields:
    index, rest = blocks[:, :32] | _cut(_words(blocks, 32, 48, 2), 4, 4) << 8, _words(blocks, 48, 56, 2)
    return _shifted_points().take(index), 2 * _cut(rest, 3, 4) + 1, _scale(_nibbles_of_scale(rest), 1 / 8)


def _nibbles_of_scale(words: NDArray) -> NDArray:
    return np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), 1)


def iq2_xxs(blocks: NDArray) -> Fields:
    words = _words(blocks, 2, 66, 4)
    index, rest = np.ascontiguousarray(words[:, 0::2]).view(np.uint8), words[:, 1::2]
    signs = _signs(3, True).take(_cut(rest, 7, 4))
    return _signed(_points("IQ2_XXS", "iq2s3").take(index), signs, rest >> 28, blocks, 1 / 8)


def iq2_xs(blocks: NDArray) -> Fields:
    words = _words(blocks, 2, 66, 2)
    magnitudes, signs = _points("IQ2_XS", "iq2s3").take(words & 511), _signs(3, True).take(words >> 9)
    return _signed(magnitudes, signs, _cut(blocks[:, 66:], 4, 2), blocks, 1 / 8)


def iq2_s(blocks: NDArray) -> Fields:
    index = blocks[:, 2:34] | _cut(_words(blocks, 66, 74, 2), 2, 8) << 8
    magnitudes, signs = _points("IQ2_S", "iq2s3").take(index), _signs(3, False).take(blocks[:, 34:66])
    return _signed(magnitudes, signs, _cut(blocks[:, 74:], 4, 2), blocks, 1 / 8)


def iq3_xxs(blocks: NDArray) -> Fields:
    rest = _words(blocks, 66, 98, 4)
    signs = _signs(4, True).take(_cut(rest, 7, 4))
    return _signed(_points("IQ3_XXS", "iq3xxs4").take(blocks[:, 2:66]), signs, rest >> 28, blocks, 1 / 4)


def iq3_s(blocks: NDArray) -> Fields:
    index = blocks[:, 2:66] | _cut(_words(blocks, 66, 74, 2), 1, 16) << 8
    magnitudes, signs = _points("IQ3_S", "iq3s4").take(index), _signs(4, False).take(blocks[:, 74:106])
    return _signed(magnitudes, signs, _cut(blocks[:, 106:], 4, 2), blocks, 1)


def nvfp4(blocks: NDArray) -> Fields:
    """A row holds any number of GGUF's blocks. llama.cpp reads NaN as 0, and ignores the sign."""
    factors, codes = np.split(blocks.reshape(len(blocks), -1, 36), [4], 2)
    return codes, np.where(factors == 0x7F, 0, factors & 0x7F), np.full(len(blocks), 0.5)
