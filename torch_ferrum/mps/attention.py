"""Attention over dense or packed keys and values, and the choice of kernel that the paged ops share."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Candidates, Launch, Spec, bucket, key_reach, score_scale, token_major
from torch_ferrum.mps.kv_cache import cache_settings
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, in_quads, is_float32, is_wide

_THREADS, _TILE_ROWS, _HEADS_PER_TOKEN_GROUP = 128, 32, 4
_BUSY_GROUPS = 256
"""Enough to fill the largest Apple GPU."""
_KEYS_PER_SPLIT, _MAX_SPLITS = 256, 64
_MAX_KEYS = 2**30
_TENSORS = ("q", "k_cache", "v_cache", "table", "starts", "lengths", "mask", "sinks", "cos_sin", "q_norm", "k_norm")


def _output_settings(out: Spec, lse: Spec | None, sinks: Spec | None = None, splits: int = 1) -> dict[str, Any]:
    optional = {"has_lse": lse is not None, "has_sinks": sinks is not None, "float_sinks": is_float32(sinks)}
    return {"size": out.shape[3], "heads": out.shape[2], "splits": splits, **optional}


class Work(NamedTuple):
    out: Spec
    """Like `q`: `[sequences, tokens, heads, Dv]`. With `starts`, the sequences share the tokens of one."""
    lse: Spec | None
    tensors: dict[str, Any]
    """The specs of the op's tensors, in its order and under their names in the kernels."""
    scale: float | None
    window: int | None
    softcap: float | None
    lookahead: int = 0
    causal: bool = True
    rope: dict[str, Any] | None = None

    @property
    def sequences(self) -> int:
        return self.tensors["starts"].shape[0] - 1 if "starts" in self.tensors else self.out.shape[0]

    @property
    def key_size(self) -> int:
        return self.tensors["q"].shape[3]

    @property
    def kv_heads(self) -> int:
        return self.tensors["k_cache"].shape[2]

    @property
    def group(self) -> int:
        return self.out.shape[2] // self.kv_heads

    @property
    def capacity(self) -> int:
        block_size, table = self.tensors["k_cache"].shape[1], self.tensors.get("table")
        return min(table.shape[1] * block_size, _MAX_KEYS) if table else block_size

    @property
    def keys(self) -> int:
        """The most that a query sees."""
        return min(self.window + self.lookahead, self.capacity) if self.window else self.capacity

    def settings(self, splits: int) -> dict[str, Any]:
        q, k_cache, v_cache, table, starts, lengths, mask = map(self.tensors.get, _TENSORS[:7])
        assert q and k_cache and v_cache
        window, lookahead = key_reach(self.causal, self.window, self.lookahead, 2**31 - 1)
        return {
            **cache_settings(k_cache, v_cache, self.key_size),
            "rope": self.rope,
            "output": _output_settings(self.out, self.lse, self.tensors["sinks"], splits),
            "q_strides": q.strides[:3],
            "mask_strides": mask.broadcast_to(q.shape).strides[:3] if mask else (),
            "out_strides": [stride // self.out.shape[3] for stride in self.out.strides[:3]],
            "table_stride": table.strides[0] if table else 0,
            "sequences": self.sequences,
            "group": self.group,
            "window": window,
            "lookahead": lookahead,
            "tokens": self.out.shape[1],
            "capacity": self.capacity,
            "scale": score_scale(q, self.scale),
            "softcap": self.softcap or 0.0,
            "paged": table is not None,
            "ragged": starts is not None,
            "rotates": self.rope is not None,
            "aligned": in_quads(k_cache, v_cache),
            "wide_table": is_wide(table),
            "wide_starts": is_wide(starts),
            "wide_lengths": is_wide(lengths),
            "has_mask": mask is not None,
            "mask_is_bool": mask is not None and mask.dtype == torch.bool,
        }


class _Variant(NamedTuple):
    path: str
    sizes: tuple[int, ...]
    """Of keys and values, rounded up."""
    head_groups: int
    tiles: int


def _by_tokens(work: Work) -> _Variant:
    batch, tokens, _, value_size = work.out.shape
    head_groups = work.kv_heads * divide_up(work.group, _HEADS_PER_TOKEN_GROUP)
    sizes = (
        max(bucket(size), 64) if size <= 512 else divide_up(size, 128) * 128 for size in (work.key_size, value_size)
    )
    return _Variant("paged.attend_token", tuple(sizes), head_groups, batch * tokens)


def _by_tiles(work: Work) -> _Variant:
    batch, tokens, _, value_size = work.out.shape
    if "starts" in work.tensors:
        tiles = tokens * work.group // _TILE_ROWS + work.sequences + 1
    else:
        tiles = batch * divide_up(tokens * work.group, _TILE_ROWS)
    step = 32 if work.key_size <= 128 else 64
    sizes = (divide_up(size, step) * step for size in (work.key_size, value_size))
    return _Variant("attention.attend_tile", tuple(sizes), work.kv_heads, tiles)


def _plan(work: Work, variant: _Variant, splits: int) -> Launch:
    out, size = work.out, work.out.shape[3]
    grid = Grid.of_groups(_THREADS, variant.head_groups, splits, variant.tiles)
    template = (out.dtype, work.tensors["k_cache"].dtype, *variant.sizes)
    attend = Shader(variant.path, template, grid, **(settings := work.settings(splits)))
    partial = Spec.dense((out.numel // size, splits, size + 2), torch.float32, out.device)
    merge = Shader(
        "attention.merge_splits", (out.dtype,), Grid.of_threads(size, partial.shape[0]), **settings["output"]
    )

    def run(out: Tensor, lse: Tensor | None, *given: Tensor | None) -> None:
        tensors = dict(zip(work.tensors, given, strict=True))
        attend(out, lse, workspace := partial.empty() if splits > 1 else None, *map(tensors.get, _TENSORS))
        if workspace is not None:
            merge(out, lse, workspace, tensors["sinks"])

    if work.rope is not None:  # decode_attention has no log-sum-exp
        return lambda out, *given: run(out, None, *given)
    return run


def _split_counts(work: Work, variant: _Variant) -> list[int]:
    """The default comes first."""
    most = min(bucket(divide_up(work.keys, _KEYS_PER_SPLIT)), _MAX_SPLITS)
    wanted = bucket(divide_up(_BUSY_GROUPS, variant.head_groups * variant.tiles))
    return [min(wanted, most), min(4 * wanted, most), 1] if wanted > 1 and not is_batch_invariant() else [1]


def candidates(work: Work) -> Candidates:
    (batch, tokens, heads, value_size), size = work.out.shape, work.key_size
    queries = divide_up(batch * tokens, max(work.sequences, 1))
    variants = {"token": _by_tokens(work), "tile": _by_tiles(work)}
    if work.rope is not None or is_batch_invariant():
        del variants["tile"]  # it cannot append, and sums in another order
    elif queries > 8:
        del variants["token"]
    elif queries > 1 and queries * work.group > 8:
        variants = dict(reversed(variants.items()))  # enough rows share their keys to make tiles the default
    options = {
        f"{name}-{splits}": functools.partial(_plan, work, variant, splits)
        for name, variant in variants.items()
        for splits in _split_counts(work, variant)
    }
    sizes = f"{bucket(work.sequences)}x{bucket(queries)}x{bucket(work.keys)} {heads}/{work.kv_heads}x{size}"
    if value_size != size:
        sizes += f"/{value_size}"
    dtypes = dict.fromkeys(str(spec.dtype).removeprefix("torch.") for spec in (work.out, work.tensors["k_cache"]))
    problem = f"{' '.join(dtypes)} {sizes}{' causal' * work.causal}"
    return Candidates(problem, options, default=next(iter(options)), fallback=f"{next(iter(variants))}-1")


def flash_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k: Spec,
    v: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    mask: Spec | None,
    sinks: Spec | None,
    softcap: float | None,
) -> Candidates:
    out, lse, q, k, v, mask = token_major(out, lse, q, k, v, mask)
    tensors = {"q": q, "k_cache": k, "v_cache": v, "mask": mask, "sinks": sinks}
    return candidates(Work(out, lse, tensors, scale, window, softcap, causal=causal))


def varlen_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k: Spec,
    v: Spec,
    cu_seqlens_q: Spec,
    cu_seqlens_k: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    lookahead: int,
) -> Candidates:
    out, lse, q, k, v = token_major(out, lse, q, k, v)
    tensors = {"q": q, "k_cache": k, "v_cache": v, "starts": cu_seqlens_q, "lengths": cu_seqlens_k, "sinks": sinks}
    return candidates(Work(out, lse, tensors, scale, window, softcap, lookahead, causal))


def merge_attention(out: Spec, lse: Spec, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec) -> Launch:
    out, out_a, lse_a, out_b, lse_b = token_major(out, out_a, lse_a, out_b, lse_b)
    return Shader(
        "attention.merge_results",
        (out.dtype,),
        Grid.of_threads(out.shape[3], lse.numel),
        output=_output_settings(out, lse),
        a={"out_strides": out_a.strides[:3], "lse_strides": lse_a.strides},
        b={"out_strides": out_b.strides[:3], "lse_strides": lse_b.strides},
        tokens=out.shape[1],
    )
