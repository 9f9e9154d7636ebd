"""Tile shapes and key splits for the attention kernels."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton

from torch_ferrum.launch import Candidates, Launch, Spec, bucket, score_scale
from torch_ferrum.triton.attention.online_softmax import MAX_SPLITS, split_keys
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import at_matmul_precision

NO_WINDOW = 2**31 - 1
_SHORT = 256


class Tile(NamedTuple):
    rows: int
    """Query rows: several tokens, each with the heads that share a KV head."""
    keys: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: int = 0
    """Keys that each program asks for while the kernel before it still runs."""
    gluon: bool = False


class Work(NamedTuple):
    """One attention call, in the terms that decide its tiles."""

    out: Spec
    sequences: int
    tokens: int
    heads: int
    kv_heads: int
    keys: int
    """The most that a sequence may have."""
    scale: float | None
    window: int | None
    has_gluon: bool = False
    """Whether the device and the tensors' layout allow the op's Gluon kernel."""
    int8_cache: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def decoding(self) -> bool:
        return self.tokens <= 4 * self.sequences

    @property
    def visible(self) -> int:
        return min(self.keys, self.window or self.keys)

    def heads_per_tile(self, tile: Tile) -> int:
        return min(self.group, tile.rows)

    def programs(self, tile: Tile, token_tiles: int) -> int:
        return token_tiles * self.kv_heads * triton.cdiv(self.group, self.heads_per_tile(tile)) * tile.splits

    def arguments(self, tile: Tile) -> dict[str, Any]:
        size, scale = self.out.shape[-1], score_scale(self.out, self.scale)
        return {
            # The running peak is taken before scaling, so the sign goes to the queries.
            "scale": abs(scale) * math.log2(math.e) or 1.0,
            "SIGN": (scale > 0) - (scale < 0),
            "window": min(self.window or NO_WINDOW, NO_WINDOW),
            "splits": tile.splits,
            "ahead": tile.prefetch,
            "SPLIT": tile.splits > 1,
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "TILE_HEADS": self.heads_per_tile(tile),
            "D": size,
            "BLOCK_M": tile.rows,
            "BLOCK_N": tile.keys,
            "BLOCK_D": max(bucket(size), 64 if tile.gluon else 16),
            "THREADS": 32 * tile.warps,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }


def tiles(work: Work) -> list[Tile]:
    """The default first, the fallback last."""
    row_bytes = max(bucket(work.out.shape[-1]), 16) * work.out.dtype.itemsize
    heavy = row_bytes > 256 or work.out.dtype.itemsize == 4
    fallback = Tile(16, 32 if row_bytes <= 512 else 16, 4, 1)
    if work.decoding and work.has_gluon and not heavy:
        return [*_in_warps(work, row_bytes), fallback]
    if work.decoding:
        tile = fallback if heavy else Tile(16, 64, 4, 3)
        # A heavy tile loads nothing ahead, so each of its steps costs more than a merge.
        is_short = work.visible <= _SHORT and not heavy
        splits = 1 if is_short else _splits(work, work.tokens * work.kv_heads / 2, tile.keys)
        tile = tile._replace(prefetch=tile.keys * heavy)
        return [*(tile._replace(splits=parts) for parts in _around(splits)), fallback]
    if heavy:
        wide = [Tile(128, 64, 8, 2)] * (hardware(work.out.device).capability == 90) + [Tile(64, 32, 4, 2)]
        return [*wide, fallback] if row_bytes == 512 and work.out.dtype.itemsize == 2 else [fallback]
    plain = [Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), fallback]
    return [Tile(128, 128, 4, 2, gluon=True), *plain] if work.has_gluon else plain


def _splits(work: Work, programs: float, fewest_keys: int = 64) -> int:
    """As many as give each SM one program."""
    wanted = int(hardware(work.out.device).sm_count / programs)
    return max(min(wanted, triton.cdiv(work.visible, fewest_keys), MAX_SPLITS), 1)


def _around(splits: int) -> list[int]:
    return [splits, max(splits // 2, 1), min(2 * splits, MAX_SPLITS)]


def _in_warps(work: Work, row_bytes: int) -> list[Tile]:
    programs = work.tokens * work.kv_heads * triton.cdiv(work.group, 8)
    splits, waves = _splits(work, programs), triton.cdiv(programs, hardware(work.out.device).sm_count)
    if work.visible <= _SHORT and (splits < 4 or row_bytes < 256):
        splits = 1  # the merge's launch would cost more than it saves
    # Four warps leave registers for a second program on the SM, which hides a short pass's start and end.
    warps = 4 if work.visible <= (64 * splits if waves == 1 else 2048) else 8
    if waves > 2 and work.visible <= _SHORT:
        warps = 2
    shapes = itertools.product((warps, 8 if warps == 4 else 4), _around(splits))
    return [Tile(8, 16 * count, count, 1, parts, 256 * (waves <= 2), gluon=True) for count, parts in shapes]


def candidates(work: Work, kernel: Callable[[Spec, Tile, str], Launch]) -> Candidates:
    """`kernel` plans the pass for a destination, a tile and a matmul precision."""

    def plan(tile: Tile) -> Launch:
        def attention(out: Spec) -> Launch:
            return at_matmul_precision(work.out.dtype, functools.partial(kernel, out, tile))

        return split_keys(work.out, tile.splits, attention)

    named = [("tile-" + "-".join(str(int(field)) for field in tile), tile) for tile in tiles(work)]
    sizes = f"{bucket(work.sequences)} sequences, {bucket(work.tokens)} tokens, {bucket(work.keys)} keys"
    heads = f"{work.heads}/{work.kv_heads} heads of {work.out.shape[-1]}" + " in int8" * work.int8_cache
    problem = f"{str(work.out.dtype).removeprefix('torch.')} {sizes}, {heads}, window {work.window}"
    options = {name: functools.partial(plan, tile) for name, tile in named}
    return Candidates(problem, options, default=named[0][0], fallback=named[-1][0])


def without_new_tensors(offer: Candidates, has_lse: bool) -> Candidates:
    """Drops `lse` and `sinks`, which the kernels do not take yet."""

    def plan(name: str) -> Launch:
        launch = offer.options[name]()
        return lambda out, *given: launch(out, *given[has_lse:-1])

    options = {name: functools.partial(plan, name) for name in offer.options}
    return Candidates(offer.problem, options, offer.default, offer.fallback)
