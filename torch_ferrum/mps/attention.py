"""Attention over dense keys and values, and the choice of kernel that the paged ops share."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Candidates, Launch, Spec, bucket, score_scale
from torch_ferrum.mps.kv_cache import cache_settings
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, in_quads, is_wide

_THREADS, _TILE_ROWS, _HEADS_PER_TOKEN_GROUP = 128, 32, 4
_BUSY_GROUPS = 256
"""Enough to fill the largest Apple GPU."""
_KEYS_PER_SPLIT, _MAX_SPLITS = 256, 64
_MAX_KEYS = 2**30
_TENSORS = ("q", "k_cache", "v_cache", "table", "starts", "lengths", "mask", "cos_sin", "q_norm", "k_norm")


class Work(NamedTuple):
    out: Spec
    """Like `q`: `[sequences, tokens, heads, D]`. With `starts`, the sequences share the tokens of one."""
    tensors: dict[str, Any]
    """The specs of the op's tensors, in its order and under their names in the kernels."""
    scale: float | None
    window: int | None
    causal: bool = True
    rope: dict[str, Any] | None = None

    @property
    def sequences(self) -> int:
        return self.tensors.get("table", self.out).shape[0]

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
        return min(self.window or self.capacity, self.capacity)

    def settings(self) -> dict[str, Any]:
        q, k_cache, v_cache, table, starts, lengths, mask = map(self.tensors.get, _TENSORS[:7])
        assert q and k_cache and v_cache
        size = self.out.shape[3]
        return {
            **cache_settings(k_cache, v_cache, size),
            "rope": self.rope,
            "q_strides": q.strides[:3],
            "mask_strides": mask.broadcast_to(q.shape).strides[:3] if mask else (),
            "out_strides": [stride // size for stride in self.out.strides[:3]],
            "table_stride": table.strides[0] if table else 0,
            "sequences": self.sequences,
            "group": self.group,
            "window": self.keys,
            "tokens": self.out.shape[1],
            "capacity": self.capacity,
            "scale": score_scale(self.out, self.scale),
            "causal": self.causal,
            "paged": table is not None,
            "ragged": starts is not None,
            "appends": self.rope is not None,
            "aligned": in_quads(k_cache, v_cache),
            "wide_table": is_wide(table),
            "wide_starts": is_wide(starts),
            "wide_lengths": is_wide(lengths),
            "has_mask": mask is not None,
            "mask_is_bool": mask is not None and mask.dtype == torch.bool,
        }


class _Shader(NamedTuple):
    path: str
    size: int
    head_groups: int
    tiles: int


def _by_tokens(work: Work) -> _Shader:
    batch, tokens, _, size = work.out.shape
    head_groups = work.kv_heads * divide_up(work.group, _HEADS_PER_TOKEN_GROUP)
    return _Shader("paged.attend_token", max(bucket(size), 64), head_groups, batch * tokens)


def _by_tiles(work: Work) -> _Shader:
    batch, tokens, _, size = work.out.shape
    if "starts" in work.tensors:
        tiles = tokens * work.group // _TILE_ROWS + work.sequences + 1
    else:
        tiles = batch * divide_up(tokens * work.group, _TILE_ROWS)
    step = 32 if size <= 128 else 64
    return _Shader("attention.attend_tile", divide_up(size, step) * step, work.kv_heads, tiles)


def _plan(work: Work, shader: _Shader, splits: int) -> Launch:
    out, size = work.out, work.out.shape[3]
    grid = Grid.of_groups(_THREADS, shader.head_groups, splits, shader.tiles)
    template = (out.dtype, work.tensors["k_cache"].dtype, shader.size)
    attend = Shader(shader.path, template, grid, splits=splits, **work.settings())
    partial = Spec.dense((out.numel // size, splits, size + 2), torch.float32, out.device)
    merge = Shader(
        "attention.merge_splits", (out.dtype,), Grid.of_threads(size, partial.shape[0]), size=size, splits=splits
    )

    def run(out: Tensor, *given: Tensor | None) -> None:
        given = given[work.rope is None : -1]
        tensors = map(dict(zip(work.tensors, given, strict=True)).get, _TENSORS)
        attend(out, workspace := partial.empty() if splits > 1 else None, *tensors)
        if workspace is not None:
            merge(out, workspace)

    return run


def _split_counts(work: Work, shader: _Shader) -> list[int]:
    """The default comes first."""
    most = min(bucket(divide_up(work.keys, _KEYS_PER_SPLIT)), _MAX_SPLITS)
    wanted = bucket(divide_up(_BUSY_GROUPS, shader.head_groups * shader.tiles))
    return [min(wanted, most), min(4 * wanted, most), 1] if wanted > 1 else [1]


def candidates(work: Work) -> Candidates:
    batch, tokens, heads, size = work.out.shape
    queries = divide_up(batch * tokens, max(work.sequences, 1))
    shaders = {"token": _by_tokens(work), "tile": _by_tiles(work)}
    if work.rope is not None:
        del shaders["tile"]  # it cannot append
    elif queries > 8:
        del shaders["token"]
    elif queries > 1 and queries * work.group > 8:
        shaders = dict(reversed(shaders.items()))  # enough rows share their keys to make tiles the default
    options = {
        f"{name}-{splits}": functools.partial(_plan, work, shader, splits)
        for name, shader in shaders.items()
        for splits in _split_counts(work, shader)
    }
    sizes = f"{bucket(work.sequences)}x{bucket(queries)}x{bucket(work.keys)} {heads}/{work.kv_heads}x{size}"
    dtypes = dict.fromkeys(str(spec.dtype).removeprefix("torch.") for spec in (work.out, work.tensors["k_cache"]))
    problem = f"{' '.join(dtypes)} {sizes}{' causal' * work.causal}"
    return Candidates(problem, options, default=next(iter(options)), fallback=f"{next(iter(shaders))}-1")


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
    if lse or sinks or softcap or v.shape != k.shape:
        raise NotImplementedError("these options of attention are not in this back end yet")
    given = {"q": q, "k_cache": k, "v_cache": v, "mask": mask}
    tensors = {name: spec and spec.transposed(1, 2) for name, spec in given.items()}
    return candidates(Work(out.transposed(1, 2), tensors, scale, window, causal))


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
) -> Launch:
    raise NotImplementedError("varlen_attention is not in this back end yet")


def merge_attention(out: Spec, lse: Spec, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec) -> Launch:
    raise NotImplementedError("merge_attention is not in this back end yet")
