"""Tile shapes and key splits for the attention kernels."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import triton

from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.triton.device import hardware
from torch_ferrum.triton.kernel import at_matmul_precision
from torch_ferrum.triton.online_softmax import MAX_SPLITS, split_keys

NO_WINDOW = 2**31 - 1


class Tile(NamedTuple):
    rows: int
    """Query rows: several tokens, each with the heads that share a KV head."""
    keys: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: int = 0
    specialized: int = 0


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

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def decoding(self) -> bool:
        return self.tokens <= 4 * self.sequences

    def heads_per_tile(self, tile: Tile) -> int:
        return min(self.group, tile.rows)

    def programs(self, tile: Tile, token_tiles: int) -> int:
        return token_tiles * self.kv_heads * triton.cdiv(self.group, self.heads_per_tile(tile)) * tile.splits

    def arguments(self, tile: Tile) -> dict[str, object]:
        size = self.out.shape[-1]
        scale = size**-0.5 if self.scale is None else self.scale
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
            "BLOCK_D": max(bucket(size), 64 if tile.specialized else 16),
            "THREADS": 32 * tile.warps,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }


def tiles(work: Work) -> list[Tile]:
    """The default first, the fallback last."""
    gpu, row_bytes = hardware(work.out.device), max(bucket(work.out.shape[-1]), 16) * work.out.dtype.itemsize
    small = row_bytes > 256 or work.out.dtype.itemsize == 4
    fallback = Tile(16, 32 if row_bytes <= 512 else 16, 4, 1)
    if not work.decoding:
        return [fallback] if small else [Tile(128, 128, 4, 2, 1, 0, 1)] * work.has_gluon + [Tile(128, 64, 8, 3), fallback]
    keys = min(work.keys, work.window or work.keys)
    wanted = 2 * gpu.processors // (work.tokens * work.kv_heads)
    splits = 1 if keys <= 256 else max(min(wanted, triton.cdiv(keys, 64), MAX_SPLITS), 1)
    if work.has_gluon and not small:
        programs = work.tokens * work.kv_heads * triton.cdiv(work.group, 8)
        splits = 1 if keys <= 256 else max(min(gpu.processors // programs, triton.cdiv(keys, 128), MAX_SPLITS), 1)
        return [Tile(8, 128, 8, 1, splits, 256 + 4, 1), fallback]
    return [fallback._replace(splits=splits) if small else Tile(16, 64, 4, 3, splits, 256), fallback]


def candidates(work: Work, kernel: Callable[[Spec, Tile, str], Launch]) -> Candidates:
    """`kernel` plans the pass for a destination, a tile and a matmul precision."""

    def plan(tile: Tile) -> Launch:
        def attention(out: Spec) -> Launch:
            return at_matmul_precision(work.out.dtype, functools.partial(kernel, out, tile))

        return split_keys(work.out, tile.splits, attention)

    names = {"tile-" + "-".join(map(str, tile)): tile for tile in tiles(work)}
    sizes = f"{bucket(work.sequences)} sequences, {bucket(work.tokens)} tokens, {bucket(work.keys)} keys"
    heads = f"{work.heads}/{work.kv_heads} heads of {work.out.shape[-1]}"
    problem = f"{str(work.out.dtype).removeprefix('torch.')} {sizes}, {heads}, window {work.window}"
    options = {name: functools.partial(plan, tile) for name, tile in names.items()}
    return Candidates(problem, options, default=next(iter(names)), fallback=next(reversed(names)))
