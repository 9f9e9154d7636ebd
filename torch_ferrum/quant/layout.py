"""The one description of how a quantized weight lies in memory, on every device and in saved files.

A weight `[N, K]` is uint8 `[ceil(N / 16), K / group, record_bytes]`. A record covers 16 rows and `group` columns. All
through it the 16 rows are the innermost dimension, so they fill the lanes of a CPU vector or a tensor core's rows:

    codes    int32 [group / 32][bits][16]
    scales   float [terms][16]                     a scale; then an offset, for unsigned codes. MXFP4 has neither
    factors  byte  [group / subgroup][terms][16]   only with a subgroup; int8, unless the codebook says otherwise

    weight = scale * factor * level(code) + offset * its factor

A row's block of 32 codes is eight quads: quad (h, t) holds columns 16h + 2t + (0, 1, 8, 9), one to a byte. That is both
an operand of a four-byte dot product and what one thread feeds to a tensor core. With 8 bits, it is word 4h + t.
Narrower codes are cut into planes of 4, 2 and 1 bits, low bits first. A plane of w bits has w words, and the quad lies
in word t % w, shifted left by 4h + t // w * w.
"""

import re
from dataclasses import dataclass

import torch

from torch_ferrum.quant.codebooks import CODEBOOKS, Codebook

TILE = 16
BLOCK = 32
GROUPS = (256, 128, 64, 32)
CODES = ("uint2", "int3", "int4", "uint4", "int5", "uint5", "int6", "int8", "uint8", "fp8", *CODEBOOKS)

_SUBGROUPS = {2: (16,), 3: (16,), 6: (0, 16)}
_NAME = re.compile(r"([a-z][a-z\d]*)(\d)-g(32|64|128|256)(?:-f(16|32))?(?:-s(16|32))?")
SUPERBLOCK = 256
"""The only size of group that can have int8 factors, as in llama.cpp's K-quants."""


@dataclass(frozen=True, repr=False)
class Layout:
    kind: str
    """The level of a code: itself for `uint`, less `middle` for `int`, E4M3 for `fp`, and else from the codebook."""
    bits: int
    group: int
    scale_bits: int = 16
    """0 if the factors need no scale."""
    subgroup: int = 0
    """One that the codebook allows. Without one, 16 for codes of 2 and 3 bits, 16 or none for 6, else 32 or none."""

    @classmethod
    def parse(cls, name: str) -> "Layout":
        match = _NAME.fullmatch(name)
        layout = cls(match[1], *(int(size or 0) for size in match.groups()[1:])) if match else None
        if layout is None or not layout._has_kernels():
            raise ValueError(f"layout must be a name like int4-g32-f16 or int6-g256-f16-s16, got {name!r}")
        return layout

    def _has_kernels(self) -> bool:
        subgroups = self.codebook.subgroups if self.codebook else _SUBGROUPS.get(self.bits, (0, 32))
        fits_group = self.group == SUPERBLOCK or not self.subgroup or self.factors != "int8"
        fits_scale = (self.scale_bits == 0) == (self.factors == "e8m0")
        return self.codes in CODES and self.subgroup in subgroups and fits_group and fits_scale

    def __repr__(self) -> str:
        sizes = {"g": self.group, "f": self.scale_bits, "s": self.subgroup}
        return "-".join([self.codes, *(f"{letter}{size}" for letter, size in sizes.items() if size)])

    @property
    def codes(self) -> str:
        return f"{self.kind}{self.bits}"

    @property
    def codebook(self) -> Codebook | None:
        return CODEBOOKS.get(self.codes)

    @property
    def levels(self) -> tuple[int, ...]:
        """The codebook's, if there is one."""
        return self.codebook.levels if self.codebook else ()

    @property
    def factors(self) -> str:
        return self.codebook.factors if self.codebook else "int8"

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def planes(self) -> tuple[int, ...]:
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    @property
    def terms(self) -> int:
        return 2 if self.kind == "uint" else 1

    @property
    def scales(self) -> int:
        """How many values a row has in a record's scales."""
        return self.terms if self.scale_bits else 0

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float16 if self.scale_bits == 16 else torch.float32

    @property
    def scales_start(self) -> int:
        """In bytes from the start of a record, like `factors_start`."""
        return TILE * self.group * self.bits // 8

    @property
    def factors_start(self) -> int:
        return self.scales_start + TILE * self.terms * self.scale_bits // 8

    @property
    def record_bytes(self) -> int:
        return self.factors_start + (self.subgroup and TILE * self.terms * self.group // self.subgroup)

    def shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Of the packed form of a weight."""
        return (rows + TILE - 1) // TILE, columns // self.group, self.record_bytes


def gated_width(height: int, layout: str | None) -> int:
    """The rows of each half of a gated weight whose first dimension is `height`. With a layout, that counts tiles."""
    return height // 2 * (TILE if layout else 1)


def fp4_layout(kind: str, columns: int) -> Layout:
    """Of "mxfp" or "nvfp". Two blocks of the first fill a GPU's 32-byte sectors; the second has a scale per record."""
    group = widest_group(columns)
    return Layout(kind, 4, min(group, 2 * BLOCK), 0, 32) if kind == "mxfp" else Layout(kind, 4, group, 32, 16)


def widest_group(*runs: int) -> int:
    """The largest group that divides each of `runs`."""
    for group in GROUPS:
        if all(run % group == 0 for run in runs):
            return group
    raise ValueError(f"the input width and the group size must be multiples of {BLOCK}, got {sorted(set(runs))}")
