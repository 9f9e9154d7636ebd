"""Causal attention over a paged KV cache."""

import itertools

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.attention import attention_reference, check_options
from torch_ferrum.ops.kv_cache import CACHE_LAYOUTS, check_caches, kv_cache_append_reference
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import check_head_size, check_qkv, qk_norm_rope_reference
from torch_ferrum.quant.heads import SCALE_BYTES, unpack_heads


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Causal attention of `q [tokens, H, D]` over caches `[blocks, block_size, kv_heads, D]`.

    Sequence s owns the queries from `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, which are the last of its
    `seq_lens[s]` cached tokens, and the blocks `block_table[s]`. Tokens past `cu_seqlens_q[-1]` are padding and give
    zeros. A bad length, or a bad block among those visible, raises or gives NaN rows. For int8 caches, see
    `kv_cache_append`.
    """
    return _paged_attention(q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, scale, window)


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
) -> Tensor:
    """`qk_norm_rope`, `kv_cache_append` and `paged_attention` at once, for one new token per sequence.

    `seq_lens` counts the new token, so its position is `seq_lens - 1`. A row of length 0 is padding: it writes nothing
    and gives zeros.
    """
    return _decode_attention(
        qkv, cos_sin, k_cache, v_cache, block_table, seq_lens, q_norm, k_norm, eps, interleaved, scale, window
    )


def _paged_reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    out, block_size = q.new_zeros(q.shape), k_cache.shape[1]
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    for blocks, (start, end), length in zip(block_table, spans, seq_lens.tolist(), strict=True):
        oldest = 0 if window is None else max(length - (end - start) - window + 1, 0)
        positions = torch.arange(min(oldest, length), length, device=q.device)
        where = blocks[positions // block_size], positions % block_size
        cached = (unpack_heads(x).to(q.dtype) if x.dtype == torch.int8 else x for x in (k_cache[where], v_cache[where]))
        queries, keys, values = (x.transpose(0, 1)[None] for x in (q[start:end], *cached))
        out[start:end] = attention_reference(queries, keys, values, True, scale, window)[0].transpose(0, 1)
    return out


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
) -> Tensor:
    _, block_size, kv_heads, _ = k_cache.shape
    positions = (seq_lens.long() - 1).clamp(min=0)
    q, k, v = qk_norm_rope_reference(qkv, positions, cos_sin, kv_heads, q_norm, k_norm, eps, interleaved)
    slots = block_table.gather(1, positions[:, None] // block_size)[:, 0] * block_size + positions % block_size
    kv_cache_append_reference(k, v, k_cache, v_cache, slots.where(seq_lens > 0, -1))
    return _paged_reference(q, k_cache, v_cache, block_table, torch.arange(len(q) + 1), seq_lens, scale, window)


def _check_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    checks.tensor("q", q, ("tokens", "H", "D"), *checks.FLOATS)
    check_head_size("q", q)
    check_caches(k_cache, v_cache, "kv_heads", q.shape[2], q.dtype)
    check_options("k_cache", q.shape[1], k_cache.shape[2], scale, window)
    checks.tensor("block_table", block_table, ("sequences", "max blocks"), *checks.INDICES)
    checks.tensor("cu_seqlens_q", cu_seqlens_q, (block_table.shape[0] + 1,), *checks.INDICES)
    checks.tensor("seq_lens", seq_lens, block_table.shape[:1], *checks.INDICES)
    return q.new_empty(q.shape)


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
) -> Tensor:
    checks.tensor("k_cache", k_cache, ("blocks", "block_size", "kv_heads", "D"), *checks.FLOATS, torch.int8)
    is_int8 = k_cache.dtype == torch.int8
    kv_heads, size = k_cache.shape[2], k_cache.shape[3] - SCALE_BYTES * is_int8
    dtypes = checks.FLOATS if is_int8 else (k_cache.dtype,)
    checks.tensor("qkv", qkv, ("sequences", "heads + 2 * kv_heads", size), *dtypes)
    check_caches(k_cache, v_cache, kv_heads, size, qkv.dtype)
    heads = check_qkv(qkv, cos_sin, kv_heads, q_norm, k_norm, eps)
    check_options("k_cache", heads, kv_heads, scale, window)
    checks.tensor("block_table", block_table, (qkv.shape[0], "max blocks"), *checks.INDICES)
    checks.tensor("seq_lens", seq_lens, qkv.shape[:1], *checks.INDICES)
    return qkv.new_empty((qkv.shape[0], heads, size))


_LAYOUTS = {"q": layout.vectors, "qkv": layout.vectors, "block_table": layout.vectors, **CACHE_LAYOUTS}
_paged_attention = define(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, "
    "Tensor seq_lens, float? scale=None, SymInt? window=None) -> Tensor",
    _check_paged,
    _paged_reference,
    _LAYOUTS,
)
_decode_attention = define(
    "decode_attention(Tensor qkv, Tensor cos_sin, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor block_table, "
    "Tensor seq_lens, Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-6, bool interleaved=False, "
    "float? scale=None, SymInt? window=None) -> Tensor",
    _check_decode,
    _decode_reference,
    _LAYOUTS,
)
