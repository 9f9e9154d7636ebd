"""The one description of how a quantized weight lies in memory, on every device and in saved files.

A weight `[N, K]` is uint8 `[ceil(N / 16), K / group, record_bytes]`. A record covers 16 rows and `group` columns. All
through it the 16 rows are the innermost dimension, so they fill the lanes of a CPU vector or a tensor core's rows:

    codes    int32 [group / 32][bits][16]
    scales   float [terms][16]                     a scale; then an offset, for unsigned codes
    factors  int8  [group / subgroup][terms][16]   only with a subgroup

    weight = scale * factor * level(code) + offset * its factor

A row's block of 32 codes is eight quads: quad (h, t) holds columns 16h + 2t + (0, 1, 8, 9), one to a byte. That is both
an operand of a four-byte dot product and what one thread feeds to a tensor core. With 8 bits, it is word 4h + t.
Narrower codes are cut into planes of 4, 2 and 1 bits, low bits first. A plane of w bits has w words, and the quad lies
in word t % w, shifted left by 4h + t // w * w.
"""

import re
from dataclasses import dataclass

import torch

TILE = 16
BLOCK = 32
GROUPS = (256, 128, 64, 32)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
CODES = ("uint2", "int3", "int4", "uint4", "int5", "uint5", "int6", "int8", "uint8", "iq4", "fp8")

_NAME = re.compile(r"([a-z]+)(\d)-g(32|64|128|256)-f(16|32)(?:-s(16|32))?")
SUPERBLOCK = 256
"""The only size of group that can have subgroups, as in llama.cpp's K-quants."""


@dataclass(frozen=True, repr=False)
class Layout:
    kind: str
    """The level of a code: itself for `uint`, less `middle` for `int`, from IQ4_LEVELS for `iq`, E4M3 for `fp`."""
    bits: int
    group: int
    scale_bits: int = 16
    subgroup: int = 0
    """16 for codes of 2, 3 and 6 bits; else 32 or none. It needs a group of SUPERBLOCK."""

    @classmethod
    def parse(cls, name: str) -> "Layout":
        match = _NAME.fullmatch(name)
        layout = cls(match[1], *map(int, filter(None, match.groups()[1:]))) if match else None
        if layout is None or not layout._has_kernels():
            raise ValueError(f"layout must be a name like int4-g32-f16 or int6-g256-f16-s16, got {name!r}")
        return layout

    def _has_kernels(self) -> bool:
        subgroups = (16,) if self.bits in (2, 3, 6) else (0, 32)
        return self.codes in CODES and self.subgroup in subgroups and (self.group == SUPERBLOCK or not self.subgroup)

    def __repr__(self) -> str:
        name = f"{self.codes}-g{self.group}-f{self.scale_bits}"
        return f"{name}-s{self.subgroup}" if self.subgroup else name

    @property
    def codes(self) -> str:
        return f"{self.kind}{self.bits}"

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


def widest_group(*runs: int) -> int:
    """The largest group that divides each of `runs`."""
    for group in GROUPS:
        if all(run % group == 0 for run in runs):
            return group
    raise ValueError(f"the input width and the group size must be multiples of {BLOCK}, got {sorted(set(runs))}")
