"""Codes that pick their level from a table. The kernels of every back end are given the table, so a new one is data."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

FACTORS = ("int8", "e4m3", "e8m0")
"""What a factor may be. `e4m3` has no sign or NaN, and `e8m0` is `2 ** (byte - 128)`, half of OCP's E8M0."""


class Codebook(NamedTuple):
    levels: tuple[int, ...]
    """By code. Each fits a signed byte."""
    subgroups: tuple[int, ...]
    """Those that a layout may have, with 0 for none."""
    factors: str = "int8"


def table_words(levels: Iterable[int], code: str) -> tuple[int, ...]:
    """A table of 16 bytes, as the integers that `struct` knows by `code`."""
    table = bytes(level & 255 for level in levels).ljust(16, b"\0")
    return struct.unpack(f"<{16 // struct.calcsize(code)}{code}", table)


def _with_signs(*magnitudes: int) -> tuple[int, ...]:
    """The top bit of a code is its sign."""
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


_TWICE_E2M1 = _with_signs(0, 1, 2, 3, 4, 6, 8, 12)

CODEBOOKS = {
    "iq4": Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), (0, 32)),
    "mxfp4": Codebook(_TWICE_E2M1, (32,), "e8m0"),
    "nvfp4": Codebook(_TWICE_E2M1, (16,), "e4m3"),
    "iq1s2": Codebook((-7, 1, 9, 0), (32,)),
    "iq1m3": Codebook((-7, 1, 9, 0, -9, -1, 7, 0), (16,)),
    "iq2s3": Codebook(_with_signs(8, 25, 43, 0), (16, 32)),
    "iq3xxs4": Codebook(_with_signs(4, 12, 20, 28, 36, 44, 52, 62), (32,)),
    "iq3s4": Codebook(_with_signs(1, 3, 5, 7, 9, 11, 13, 15), (32,)),
}
"""By a name that ends in the bits of a code."""
