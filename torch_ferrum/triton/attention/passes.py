"""An attention kernel is written once, and compiled as Triton or as Gluon around either kind of pass over the keys."""

from collections.abc import Callable
from typing import Any

import triton
from triton.experimental import gluon

from torch_ferrum.triton.attention import tiles, warps

_PARTS = ("INDICES", "PAGES", "FIRST_STEP", "ATTEND")
_IN_TILES = (tiles.indices, None, None, tiles.attend)
_IN_WARPS = (warps.indices, warps.pages_at, warps.first_step, warps.attend)


def compiled_both_ways(kernel: Callable[..., None]) -> list[tuple[Any, dict[str, Any]]]:
    """In tiles, then in warps: the function to launch, and the arguments that name its pass."""
    ways = ((triton.jit, _IN_TILES), (gluon.jit, _IN_WARPS))
    return [(jit(kernel), dict(zip(_PARTS, parts, strict=True))) for jit, parts in ways]
