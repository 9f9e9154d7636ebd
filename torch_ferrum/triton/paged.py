"""Plans attention over a paged KV cache."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_ferrum.launch import Candidates, Launch, RopeOptions, Spec
from torch_ferrum.triton.attention import choices, one_token, one_token_hopper, ragged, ragged_hopper, split_kv
from torch_ferrum.triton.attention.choices import Config, Work
from torch_ferrum.triton.attention.new_token import RopeShape
from torch_ferrum.triton.attention.schedule import DECODES
from torch_ferrum.triton.rope import rope_arguments
from torch_ferrum.triton.runtime.launcher import Kernel, in_aligned_rows

_MOST_KEYS = 2**30
"""Positions, and sums of two of them, have 32 bits."""
_ONE_TOKEN_TENSORS = (
    "q", "k_cache", "v_cache", "block_table", "cu_seqlens", "seq_lens", "cos_sin", "q_norm", "k_norm", "sinks"
)  # fmt: skip


def _work(out: Spec, lse: Spec | None, tensors: dict[str, Any], **options: Any) -> Work:
    """`tensors` are the op's, in its order."""
    (_, page, kv_heads, _), (sequences, width) = tensors["k_cache"].shape, tensors["block_table"].shape
    names = ("cu_seqlens", "seq_lens", "cu_seqlens_k")
    return Work(
        *(out, lse, tensors["q"], tensors["sinks"], sequences, kv_heads, min(width * page, _MOST_KEYS)),
        **options,
        page=page,
        int8_cache=tensors["k_cache"].dtype != out.dtype,
        boundaries=tuple(tensors.get(name) for name in names),
        boundaries_at=_places(tensors, names),
    )


def _places(tensors: dict[str, Any], names: tuple[str, ...]) -> tuple[int, ...]:
    return tuple([*tensors].index(name) if name in tensors else -1 for name in names)


def _one_token(
    work: Work, tensors: dict[str, Any], options: RopeOptions, config: Config, precision: str, **overrides: Any
) -> split_kv.Attention:
    positions, rotary_dim = tensors["cos_sin"].shape if "cos_sin" in tensors else (0, 0)
    kv_parts = options.kv_parts if "cos_sin" in tensors else 0
    reorder = operator.itemgetter(*_places(tensors, _ONE_TOKEN_TENSORS))
    function, parts = one_token.IN_WARPS if config.gluon else one_token.IN_TILES
    tile = work.tile_shape(config, precision)
    values = {
        **work.arguments(config),
        **choices.cache_arguments(work, tensors["k_cache"], tensors["v_cache"], tensors["block_table"]),
        **(parts | {"JOINS": False} | overrides),
        **rope_arguments(options),
        "sequences": work.sequences,
        "tokens": work.tokens,
        "capacity": work.keys,
        "positions": positions,
        "ahead": config.prefetch,
        "ROPE": RopeShape(rotary_dim, options.interleaved, kv_parts, options.v_norm),
        "TILE": tile,
    }

    def attention(partial: Spec | None, schedule: Spec | None, most_items: int) -> Launch:
        programs = (most_items if schedule else work.tokens * config.splits) * tile.head_tiles
        pointers = work.out, work.lse, partial, schedule, *map(tensors.get, _ONE_TOKEN_TENSORS)
        if config == choices.SCHEDULED_STAGES:
            kernel = one_token_hopper.plan(work, config, programs, pointers, **values)
        else:
            kernel = Kernel(function, programs, *pointers, **values)
        return lambda out, lse, workspace, items, *given: kernel(out, lse, workspace, items, *reorder((*given, None)))

    return attention


def _scheduled(attention: split_kv.Attention, work: Work, config: Config, precision: str) -> split_kv.Pass:
    tile, per_sm = work.tile_shape(config, precision), choices.DECODERS_PER_SM if config.gluon else 1
    merges = config == choices.SCHEDULED_STAGES
    return split_kv.Pass(attention, tile, 1, per_sm, merges=merges, prefetch=config.prefetch)


def _by_tokens(work: Work, tensors: dict[str, Any], options: RopeOptions) -> Candidates:
    k_cache, v_cache = tensors["k_cache"], tensors["v_cache"]
    if choices.decodes_in_pipeline(work) and ragged_hopper.takes(work, k_cache, v_cache):
        return _after_append(work, tensors, options) if "cos_sin" in tensors else _ragged(work, tensors)

    def launch(config: Config, precision: str) -> Launch:
        attention = _one_token(work, tensors, options, config, precision)
        if config.splits == choices.SCHEDULED:
            run = split_kv.as_scheduled(work, _scheduled(attention, work, config, precision))
        else:
            run = split_kv.evenly(work, config.splits, attention)
        return (lambda out, *given: run(out, None, *given)) if "cos_sin" in tensors else run

    is_regular = work.has_whole_runs and (work.int8_cache or (in_aligned_rows(k_cache) and in_aligned_rows(v_cache)))
    configs = choices.for_decode(work, is_regular, one_token_hopper.takes(work, k_cache, v_cache))
    return choices.candidates(work, configs, launch)


def _ragged(work: Work, tensors: dict[str, Any]) -> Candidates:
    caches = ("k_cache", "v_cache", "block_table")
    inputs = operator.itemgetter(*_places(tensors, ("q", *caches, "sinks")))
    k_cache, v_cache, block_table = (tensors[name] for name in caches)
    decodes = None
    if choices.may_decode_apart(work) and split_kv.can_order(work):
        config = choices.SCHEDULED_STAGES if one_token_hopper.takes(work, k_cache, v_cache) else choices.SCHEDULED_WARPS
        attention = _one_token(work, tensors, RopeOptions(), config, "ieee", JOINS=True)
        decodes = _scheduled(attention, work, config, "ieee")._replace(listed=DECODES)
    return ragged.plan(work, k_cache, v_cache, block_table, inputs, decodes)


def _after_append(work: Work, tensors: dict[str, Any], options: RopeOptions) -> Candidates:
    """`decode_attention` through the kernels of a ragged batch."""
    append = _one_token(work, tensors, options, Config(16, 16, 4, 1), "ieee", ATTEND=None)(None, None, 0)
    offer, new_queries = _ragged(work._replace(q=work.out), tensors), work.out.allocator()

    def plan(build: Callable[[], Launch]) -> Launch:
        attend = build()

        def run(out: Tensor, qkv: Tensor, *rest: Tensor | None) -> None:
            append(q := new_queries(), None, None, None, qkv, *rest)
            attend(out, None, q, *rest)

        return run

    return dataclasses.replace(
        offer, options={name: functools.partial(plan, each) for name, each in offer.options.items()}
    )


def paged_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    cu_seqlens_q: Spec,
    seq_lens: Spec,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    lookahead: int,
) -> Candidates:
    caches = {"k_cache": k_cache, "v_cache": v_cache, "block_table": block_table}
    tensors = {"q": q, **caches, "cu_seqlens": cu_seqlens_q, "seq_lens": seq_lens, "sinks": sinks}
    work = _work(out, lse, tensors, scale=scale, softcap=softcap, window=window, lookahead=lookahead)
    if work.tokens <= work.sequences and not lookahead and choices.decodes_by_tokens(work):
        return _by_tokens(work, tensors, RopeOptions())
    return _ragged(work, tensors)


def decode_attention(
    out: Spec,
    qkv: Spec,
    cos_sin: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    seq_lens: Spec,
    q_norm: Spec | None,
    k_norm: Spec | None,
    eps: float,
    interleaved: bool,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    *head_options: Any,
) -> Candidates:
    caches = {"k_cache": k_cache, "v_cache": v_cache, "block_table": block_table, "seq_lens": seq_lens}
    tensors = {"q": qkv, "cos_sin": cos_sin, **caches, "q_norm": q_norm, "k_norm": k_norm, "sinks": sinks}
    work = _work(out, None, tensors, scale=scale, softcap=softcap, window=window, lookahead=0)
    return _by_tokens(work, tensors, RopeOptions(eps, interleaved, *head_options))
