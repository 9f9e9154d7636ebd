"""Which tiles, warps, pipeline stages and splits attention gets, and the tuner's other candidates."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Candidates, Launch, Spec, bucket, key_reach, score_scale
from torch_ferrum.triton.attention.rows import WARP_COLUMNS, TileShape
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import at_matmul_precision

UNLIMITED = 2**31 - 1
"""As a window or a lookahead."""
FEW_QUERIES = 4
"""Of a dense sequence. Up to this many, each takes its own pass over the keys, as in decoding."""
SCHEDULED = 0
"""As a number of splits: those that the `schedule` gives each sequence."""
_MOST_EVEN_SPLITS = 64
_SHORT_CONTEXT = 256
"""Keys that one program reads in the time that a merge's launch would take."""
_LONG_CONTEXT, _LONG_PROMPT = 8192, 1024
_WIDEST_BLOCK, _MOST_STAGES, _SPLITS_TO_BEAT_PIPELINE = 512, 4, 3
_REGISTERS_FOR_BLOCKS = 160
_LIGHT_ROW_BYTES = 256
_LOPSIDED_SEQUENCES, _LOPSIDED_REACH, _LOPSIDED_KEYS = 4, 2048, 2**15
_MANY_DECODES = 1.5
"""Items for each SM, from which two more launches should pay. This is an estimate."""
_FEW_LATENTS = 2**14
"""Keys, counted once for each tile of 16 heads."""
_SHORT_PASS_KEYS, _SHORT_WAVE_KEYS = 64, 2048
"""Of one program: if all run at once, and if they take several waves."""


class Config(NamedTuple):
    rows: int
    """Query rows: several tokens, each with the heads of a GQA group."""
    keys: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: int = 0
    """Keys that each program asks for while the kernel before it still runs."""
    gluon: bool = False
    leaves_decodes: bool = False
    """Whether a ragged batch's sequences of one query go to the kernel for decoding."""

    @property
    def name(self) -> str:
        """In tuning files."""
        return "-".join(["tile", *(str(int(field)) for field in self[:-1])]) + "-apart" * self.leaves_decodes


DECODERS_PER_SM = 2
"""Programs of the next two. Each hides the other's start and end."""
SCHEDULED_WARPS = Config(8, 64, 4, 1, SCHEDULED, gluon=True)
SCHEDULED_STAGES = SCHEDULED_WARPS._replace(stages=2, prefetch=128)
"""For `one_token_hopper.py`."""


class Work(NamedTuple):
    """One attention call, in the terms that decide its kernels."""

    out: Spec
    """As `[tokens, H, dv]`."""
    lse: Spec | None
    q: Spec
    sinks: Spec | None
    sequences: int
    kv_heads: int
    keys: int
    """The most that a sequence may have."""
    scale: float | None
    softcap: float | None
    window: int | None
    lookahead: int
    page: int = 0
    int8_cache: bool = False
    boundaries: tuple[Spec | None, ...] = ()
    """`cu_seqlens_q`, `seq_lens` and `cu_seqlens_k`, as the schedule takes them."""
    boundaries_at: tuple[int, ...] = ()
    """Their places among the op's tensors, or -1."""

    @property
    def tokens(self) -> int:
        return self.out.shape[0]

    @property
    def heads(self) -> int:
        return self.out.shape[1]

    @property
    def d(self) -> int:
        return self.q.shape[-1]

    @property
    def dv(self) -> int:
        return self.out.shape[2]

    @property
    def card(self) -> Hardware:
        return hardware(self.out.device)

    @property
    def reach(self) -> int:
        """The most keys that one query may see."""
        return min(self.keys, (self.window or UNLIMITED) + self.lookahead)

    @property
    def band(self) -> dict[str, int]:
        window, lookahead = key_reach(True, self.window, self.lookahead, UNLIMITED)
        return {"window": window, "lookahead": lookahead}

    @property
    def has_whole_runs(self) -> bool:
        """Whether 16 keys from a multiple of 16 on always lie in one block."""
        return self.page % 16 == 0 or self.keys <= self.page

    @property
    def suits_hopper(self) -> bool:
        """Whether the card, the dtype and the scale allow the `pipeline`, which cannot change the queries' sign."""
        return self.card.capability == 90 and self.out.dtype.itemsize == 2 and score_scale(self.q, self.scale) > 0

    def tile_shape(self, config: Config, precision: str = "ieee") -> TileShape:
        scale, narrowest = score_scale(self.q, self.scale), 64 if config.gluon else 16
        block_d, block_dv = (min(max(bucket(size), narrowest), _WIDEST_BLOCK) for size in (self.d, self.dv))
        # On Hopper, the ptxas of Triton 3.6 miscompiles keys and values that use one buffer with different swizzles.
        block_dv = max(block_dv, min(block_d, 64))
        if config.gluon and self.d > 128 and not self.int8_cache:
            block_d = triton.cdiv(self.d, 64) * 64
        # A thread of the pipeline holds its share of the values, the scores, their weights and perhaps the queries.
        registers = block_dv // 2 + config.keys // 2 + config.keys // 4 + block_d // 4
        return TileShape(
            kv_heads=self.kv_heads,
            group=self.heads // self.kv_heads,
            d=self.d,
            dv=self.dv,
            sign=(scale > 0) - (scale < 0),
            windowed=self.window is not None,
            page=self.page,
            rows=config.rows,
            keys=config.keys,
            block_d=block_d,
            block_dv=block_dv,
            precision=precision,
            q_in_registers=registers <= _REGISTERS_FOR_BLOCKS and not self.int8_cache,
            invariant=is_batch_invariant(),
        )

    def arguments(self, config: Config) -> dict[str, Any]:
        return {
            **self.band,
            "scale": abs(score_scale(self.q, self.scale)) * math.log2(math.e) or 1.0,
            "softcap": self.softcap and self.softcap * math.log2(math.e),
            "splits": config.splits,
            "THREADS": 32 * config.warps,
            "num_warps": config.warps,
            "num_stages": config.stages,
        }


def cache_arguments(work: Work, k: Spec, v: Spec, block_table: Spec | None) -> dict[str, Any]:
    strides = {"q_strides": work.q.strides[:2], "k_strides": k.strides, "v_strides": v.strides}
    return {**strides, "table_stride": block_table.strides[0] if block_table else 0, "blocks": k.shape[0]}


def _row_bytes(work: Work) -> int:
    return max(bucket(work.d), 16) * work.out.dtype.itemsize


def _is_heavy(work: Work) -> bool:
    """Whether rows are too long to load far ahead."""
    return _row_bytes(work) > _LIGHT_ROW_BYTES or work.out.dtype == torch.float32


def _fallback(work: Work) -> Config:
    return Config(16, 32 if _row_bytes(work) <= 512 else 16, 4, 1)


def _fits(work: Work, config: Config) -> bool:
    """Whether the pass in `tiles.py` has room for its queries, weights and stages."""
    tile = work.tile_shape(config)
    # Products that read shared memory by themselves keep the current stage there too.
    stages = max(config.stages - (work.card.capability // 10 not in (9, 10)), 1)
    elements = tile.rows * (tile.block_d + tile.keys) + stages * tile.keys * (tile.block_d + tile.block_dv)
    return elements * work.out.dtype.itemsize + 2048 <= work.card.shared_bytes


def _in_tiles(work: Work) -> list[Config]:
    """The default first, the fallback last."""
    if not _is_heavy(work):
        wide = [Config(128, 64, 8, 3), Config(64, 64, 4, 3), Config(128, 64, 8, 2)]
    elif _row_bytes(work) == 512 and work.out.dtype.itemsize == 2:
        wide = [Config(128, 64, 8, 2)] * (work.card.capability == 90) + [Config(64, 32, 4, 2)]
    else:
        wide = []
    return [*[config for config in wide if _fits(work, config)][:2], _fallback(work)]


def _invariant_keys(work: Work) -> int:
    """The keys in a block. Passes give equal bits if they agree on these, and take all of a query's keys in order."""
    return next((keys for keys in (64, 32) if _fits(work, Config(16, keys, 4, 2))), 16)


def _invariant(work: Work, configs: list[Config]) -> list[Config]:
    keys = _invariant_keys(work)
    alike = [config._replace(keys=keys) for config in configs if not config.gluon or config.keys >= keys]
    return [*dict.fromkeys(config for config in alike[:-1] if config.gluon or _fits(work, config)), alike[-1]]


def for_dense(work: Work, has_pipeline: bool) -> list[Config]:
    configs = [Config(128, 128, 4, 2, gluon=True)] * (has_pipeline and work.d <= 128) + _in_tiles(work)
    if is_batch_invariant():
        return _invariant(work, configs)
    # A few queries after a long context would leave most SMs idle.
    portable = next(config for config in configs if not config.gluon)
    tile = work.tile_shape(portable)
    programs = work.sequences * triton.cdiv(work.tokens // work.sequences, tile.tokens) * tile.head_tiles
    splits = _even_splits(work, programs, _SHORT_CONTEXT)
    return [portable._replace(splits=splits), *configs] if splits >= _SPLITS_TO_BEAT_PIPELINE else configs


def for_ragged(work: Work, has_pipeline: bool) -> list[Config]:
    configs = _ragged(work, has_pipeline)
    return _invariant(work, configs) if is_batch_invariant() else configs


def _ragged(work: Work, has_pipeline: bool) -> list[Config]:
    if not has_pipeline or (work.int8_cache and work.d > 256):
        return _in_tiles(work)
    # A consumer's registers hold 64 rows of 256 values at most, and an int8 producer's two blocks of codes.
    rows, most_keys = (128, 128) if work.dv <= 128 else (128, 64) if work.dv <= 256 else (64, 32)
    if work.int8_cache:
        most_keys = min(most_keys, 8192 // max(bucket(work.d), 64))
    shapes = (Config(rows, keys, 4, 1, SCHEDULED, gluon=True) for keys in (128, 64, 32) if keys <= most_keys)
    # An int8 producer hands over keys and values together. With two stages, it and the consumers would deadlock.
    fewest_stages = 3 if work.int8_cache else 2
    configs = [config for config in shapes if pipeline_stages(work, work.tile_shape(config)).v >= fewest_stages][:2]
    # Half blocks waste less at the ends of short sequences, and leave room for the queries in registers.
    is_long = work.reach >= _LONG_CONTEXT or work.tokens >= _LONG_PROMPT * work.sequences
    if len(configs) == 2 and 64 < work.d <= 128 and not (is_long or work.int8_cache):
        configs.reverse()
    return [*configs, *_in_tiles(work)]


class StageCounts(NamedTuple):
    q: int
    k: int
    v: int


def pipeline_stages(work: Work, tile: TileShape) -> StageCounts:
    """As many as fit. A second of queries lets the next item start at once, and keys are needed before values."""
    q, k, v = (2 * size for size in (tile.rows * tile.block_d, tile.keys * tile.block_d, tile.keys * tile.block_dv))
    room = work.card.shared_bytes - 1024  # for the barriers
    q_stages = 2 if 2 * (q + k + v) <= room and not tile.q_in_registers else 1
    v_stages = min((room - q_stages * q) // (k + v), _MOST_STAGES)
    return StageCounts(q_stages, min((room - q_stages * q - v_stages * v) // k, _MOST_STAGES), v_stages)


def _even_splits(work: Work, programs: float, fewest_keys: int = 64) -> int:
    """As many as give each SM one program."""
    wanted = int(work.card.sm_count / programs)
    return max(min(wanted, triton.cdiv(work.reach, fewest_keys), _MOST_EVEN_SPLITS), 1)


def _around(splits: int) -> list[int]:
    return [splits, max(splits // 2, 1), min(2 * splits, _MOST_EVEN_SPLITS)]


def for_decode(work: Work, is_regular: bool, has_stages: bool = False) -> list[Config]:
    """For a pass for each token. `is_regular` says that the layout of the keys and values suits `warps.py`.

    `has_stages` says the same of `one_token_hopper.py`.
    """
    heavy, fallback = _is_heavy(work), _fallback(work)
    if is_batch_invariant():
        prefetch = _SHORT_CONTEXT * (work.tokens * work.kv_heads <= 2 * work.card.sm_count)
        configs = _invariant(work, [*(Config(16, 64, 4, stages, prefetch=prefetch) for stages in (3, 2)), fallback])
        fallback = configs[-1]
    elif is_regular and _suits_warps(work):
        configs = _in_warps(work)
    else:
        config = fallback._replace(prefetch=fallback.keys) if heavy else Config(16, 64, 4, 3)
        if heavy and work.out.dtype.itemsize == 2 and _fits(work, staged := config._replace(stages=3)):
            config = staged
        # Each step of a heavy tile costs more than a merge.
        is_short = work.reach <= _SHORT_CONTEXT and not heavy
        splits = 1 if is_short else _even_splits(work, work.tokens * work.kv_heads / 2, config.keys)
        configs = [config._replace(splits=parts) for parts in _around(splits)]
    if work.boundaries:
        scheduled = SCHEDULED_WARPS if configs[0].gluon else configs[0]._replace(splits=SCHEDULED, prefetch=0)
        offered = [SCHEDULED_STAGES] * (has_stages and configs[0].gluon) + [scheduled]
        configs = offered + configs if _may_be_lopsided(work) else configs + offered
    return [*configs, fallback]


def decodes_by_tokens(work: Work) -> bool:
    """Rather than as a ragged batch. Latents fill its tiles with one token's heads, but it takes longer to start."""
    if work.d == work.dv:
        return True
    keys = work.tokens * work.reach * work.kv_heads * triton.cdiv(work.heads // work.kv_heads, 16)
    return keys <= _FEW_LATENTS and not is_batch_invariant()


def may_decode_apart(work: Work) -> bool:
    """In a ragged batch. The pipeline's tiles are too tall for one token, and it is slow to start so many items."""
    is_plain = not (work.lookahead or is_batch_invariant())
    return is_plain and _suits_warps(work) and work.sequences * work.kv_heads >= _MANY_DECODES * work.card.sm_count


def decodes_in_pipeline(work: Work) -> bool:
    """Without split-KV, the pipeline's quicker pass soon repays the launches that come before it."""
    return is_batch_invariant() and work.reach > _SHORT_CONTEXT


def _may_be_lopsided(work: Work) -> bool:
    """Whether one long sequence could hold up the rest for much longer than a schedule's two launches take."""
    has_many_keys = work.sequences * work.reach >= _LOPSIDED_KEYS
    return work.sequences >= _LOPSIDED_SEQUENCES and work.reach >= _LOPSIDED_REACH and has_many_keys


def _suits_warps(work: Work) -> bool:
    is_whole = work.d <= 128 or work.d in (WARP_COLUMNS, 2 * WARP_COLUMNS)  # wider heads are not padded
    return work.card.runs_gluon and work.out.dtype.itemsize == 2 and work.d == work.dv and is_whole


def _in_warps(work: Work) -> list[Config]:
    programs = work.tokens * work.kv_heads * triton.cdiv(work.heads // work.kv_heads, 8)
    team = triton.cdiv(work.d, WARP_COLUMNS)
    splits, waves = _even_splits(work, programs, 64 // team), triton.cdiv(programs, work.card.sm_count)
    if work.reach <= _SHORT_CONTEXT and (splits < 4 or _row_bytes(work) < 256):
        splits = 1
    # Four warps leave registers for a second program on the SM, which hides a short pass's start and end.
    warps = 4 if work.reach <= (_SHORT_PASS_KEYS // team * splits if waves == 1 else _SHORT_WAVE_KEYS) else 8
    if waves > 2 and work.reach <= _SHORT_CONTEXT:
        warps = 2 * team
    shapes = itertools.product((warps, 8 if warps == 4 else 4), _around(splits))
    prefetch = 256 // team * (waves <= 2)
    return [Config(8, 16 * count // team, count, 1, parts, prefetch, gluon=True) for count, parts in shapes]


def candidates(work: Work, configs: list[Config], launch: Callable[[Config, str], Launch]) -> Candidates:
    """`launch` plans a config at a matmul precision. The first is the default, and the last is trusted."""

    def plan(config: Config) -> Launch:
        return at_matmul_precision(work.out.dtype, functools.partial(launch, config))

    sizes = f"{bucket(work.sequences)} sequences, {bucket(work.tokens)} tokens, {bucket(work.keys)} keys"
    heads = f"{work.heads}/{work.kv_heads} heads of {work.d}" + f" and {work.dv}" * (work.dv != work.d)
    heads += " in int8" * work.int8_cache
    problem = f"{str(work.out.dtype).removeprefix('torch.')} {sizes}, {heads}, window {work.window}"
    options = {config.name: functools.partial(plan, config) for config in configs}
    return Candidates(problem, options, default=configs[0].name, fallback=configs[-1].name)
