"""Causal attention over a paged KV cache."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum.launch import RopeOptions
from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.attention import check_heads, check_key_size, check_options, define_with_lse, packed_reference
from torch_ferrum.ops.kv_cache import CACHE_LAYOUTS, check_caches, head_size
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import HEAD_OPTIONS, check_qkv, check_qkv_caches, qkv_append_reference
from torch_ferrum.quant.heads import unpack_heads


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    lookahead: int = 0,
) -> Any:
    """Causal attention of `q [tokens, H, D]` over caches `[blocks, block_size, kv_heads, D]`.

    Sequence s owns the queries from `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, which are the last of its
    `seq_lens[s]` cached tokens, and the blocks `block_table[s]`. Tokens past `cu_seqlens_q[-1]` are padding and give
    zeros. A bad length, or a bad block among those visible, raises or gives NaN rows. For int8 caches, see
    `kv_cache_append`.

    The options are those of `varlen_attention`. `v_cache` may be narrower than `k_cache`, and a view of it, as in MLA.
    """
    op = _paged_attention_lse if return_lse else _paged_attention
    return op(q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, scale, window, sinks, softcap, lookahead)


def decode_attention(
    qkv: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    parts: str = "qkv",
    v_norm: bool = False,
    q_growth: float = 0.0,
    q_growth_step: int = 1,
) -> Tensor:
    """`qk_norm_rope`, `kv_cache_append` and `paged_attention` at once, for one new token per sequence.

    `seq_lens` counts the new token, so its position is `seq_lens - 1`. A row of length 0 is padding: it writes nothing
    and gives zeros. With `parts="q"`, the caches hold the new token already.
    """
    tensors = qkv, cos_sin, k_cache, v_cache, block_table, seq_lens, q_norm, k_norm
    head_options = parts, v_norm, q_growth, q_growth_step
    return _decode_attention(*tensors, eps, interleaved, scale, window, sinks, softcap, *head_options)


def _paged_reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    lookahead: int = 0,
) -> tuple[Tensor, Tensor]:
    sequences, block_size = [], k_cache.shape[1]
    for blocks, queries, length in zip(block_table, cu_seqlens_q.diff().tolist(), seq_lens.tolist(), strict=True):
        oldest = 0 if window is None else max(length - queries - window + 1, 0)
        positions = torch.arange(min(oldest, length), length, device=q.device)
        where = blocks[positions // block_size], positions % block_size
        k, v = (unpack_heads(x).to(q.dtype) if x.dtype == torch.int8 else x for x in (k_cache[where], v_cache[where]))
        sequences.append((k, v))
    options = True, scale, window, None, sinks, softcap, lookahead
    return packed_reference(q, cu_seqlens_q, sequences, head_size(v_cache), *options)


def _decode_reference(
    qkv: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    interleaved: bool,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    *head_options: Any,
) -> Tensor:
    block_size = k_cache.shape[1]
    positions = (seq_lens.long() - 1).clamp(min=0)
    slots = block_table.gather(1, positions[:, None] // block_size)[:, 0] * block_size + positions % block_size
    options = q_norm, k_norm, eps, interleaved, *head_options
    q = qkv_append_reference(qkv, positions, cos_sin, k_cache, v_cache, slots.where(seq_lens > 0, -1), *options)
    starts = torch.arange(len(q) + 1)
    return _paged_reference(q, k_cache, v_cache, block_table, starts, seq_lens, scale, window, sinks, softcap)[0]


def _check_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    lookahead: int,
) -> Tensor:
    checks.tensor("q", q, ("tokens", "H", "D"), *checks.FLOATS)
    check_key_size("q", q)
    check_caches(k_cache, v_cache, "kv_heads", q.shape[2], q.dtype)
    check_heads("k_cache", q.shape[1], k_cache.shape[2], sinks, q.dtype)
    check_options(scale, window, softcap, lookahead)
    checks.tensor("block_table", block_table, ("sequences", "max blocks"), *checks.INDICES)
    checks.tensor("cu_seqlens_q", cu_seqlens_q, (block_table.shape[0] + 1,), *checks.INDICES)
    checks.tensor("seq_lens", seq_lens, block_table.shape[:1], *checks.INDICES)
    return q.new_empty((*q.shape[:2], head_size(v_cache)))


def _check_decode(
    qkv: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    interleaved: bool,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    *head_options: Any,
) -> Tensor:
    kv_heads = check_qkv_caches(qkv, k_cache, v_cache)
    heads = check_qkv(qkv, cos_sin, kv_heads, q_norm, k_norm, RopeOptions(eps, interleaved, *head_options))
    check_heads("k_cache", heads, kv_heads, sinks, qkv.dtype)
    check_options(scale, window, softcap)
    checks.tensor("block_table", block_table, (qkv.shape[0], "max blocks"), *checks.INDICES)
    checks.tensor("seq_lens", seq_lens, qkv.shape[:1], *checks.INDICES)
    return qkv.new_empty((qkv.shape[0], heads, qkv.shape[2]))


_LAYOUTS = {"q": layout.vectors, "qkv": layout.vectors, "block_table": layout.vectors, **CACHE_LAYOUTS}
_paged_attention, _paged_attention_lse = define_with_lse(
    "paged_attention",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, Tensor seq_lens, "
    "float? scale=None, SymInt? window=None, Tensor? sinks=None, float? softcap=None, SymInt lookahead=0",
    _check_paged,
    _paged_reference,
    _LAYOUTS,
)
_decode_attention = define(
    "decode_attention(Tensor qkv, Tensor cos_sin, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor block_table, "
    "Tensor seq_lens, Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-6, bool interleaved=False, "
    f"float? scale=None, SymInt? window=None, Tensor? sinks=None, float? softcap=None, {HEAD_OPTIONS}) -> Tensor",
    _check_decode,
    _decode_reference,
    _LAYOUTS,
)
