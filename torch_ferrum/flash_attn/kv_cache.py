"""FlashAttention's function for a KV cache. Nothing here reads a tensor's values on the host, or copies the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.flash_attn.conventions import Options, check_layout, even_boundaries, refuse_unsupported, softmax_lse
from torch_ferrum.ops import checks
from torch_ferrum.ops.attention import check_heads, check_options


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Appends k and v to the caches at `cache_seqlens`, in place, and attends. q is `[batch, seqlen, nheads, headdim]`.

    The caches are `[rows, seqlen_cache, nheads_k, headdim]`, or with `block_table` blocks of any size. The rotary
    tables turn k and q to their places in the cache; unless attention is causal or local, all of q takes the first new
    place. `num_splits` is not read.
    """
    refuse_unsupported(alibi_slopes)
    check_layout(q, ("batch", "seqlen"), k_cache=k_cache, v_cache=v_cache)
    options = Options.of(softmax_scale, causal, window_size, softcap, s_aux)
    batch, queries = q.shape[:2]
    _check_companions(k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    table = _block_table(q, k_cache, cache_batch_idx, block_table)
    capacity = table.shape[1] * k_cache.shape[1]
    if not isinstance(cache_seqlens, Tensor):
        length = capacity if cache_seqlens is None else cache_seqlens
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    checks.tensor("cache_seqlens", cache_seqlens, (batch,), *checks.INDICES)
    checks.tensor("cache_leftpad", cache_leftpad, (batch,), *checks.INDICES)
    # Attention checks these too, but only after the append.
    checks.tensor("s_aux", s_aux, (q.shape[2],), torch.float32, q.dtype)
    check_heads("k_cache", q.shape[2], k_cache.shape[2], None, q.dtype)
    check_options(options.scale, options.window, options.softcap)

    lengths = cache_seqlens
    if k is not None and v is not None:
        checks.tensor("k", k, (batch, "seqlen_new", k_cache.shape[2], q.shape[3]), q.dtype)
        checks.tensor("v", v, (*k.shape[:3], v_cache.shape[3]), q.dtype)
        lengths = cache_seqlens + k.shape[1]
        if rotary_cos is not None and rotary_sin is not None:
            q, k = _rotate(q, k, cache_seqlens, rotary_cos, rotary_sin, rotary_interleaved, options.causal)
        if queries == k.shape[1] == 1 and k.shape == v.shape and cache_leftpad is None and not return_softmax_lse:
            no_rotation = torch.empty(capacity, 0, dtype=torch.float32, device=q.device)
            tensors = torch.cat([q, k, v], 2)[:, 0], no_rotation, k_cache, v_cache, table, lengths
            scale, window, sinks, cap, _ = options
            return ops.decode_attention(*tensors, scale=scale, window=window, sinks=sinks, softcap=cap)[:, None]
        slots = _slots(table, _positions(cache_seqlens, k.shape[1]), k_cache.shape[1])
        ops.kv_cache_append(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())

    if cache_leftpad is not None:
        k_cache, v_cache, table, lengths = _without_left_padding(k_cache, v_cache, table, lengths, cache_leftpad)
    pages = k_cache, v_cache, table, even_boundaries(batch, queries, q.device), lengths
    result = ops.paged_attention(q.flatten(0, 1), *pages, **options._asdict(), return_lse=return_softmax_lse)
    if not return_softmax_lse:
        return result.unflatten(0, (batch, queries))
    out, lse = (x.unflatten(0, (batch, queries)) for x in result)
    return out, softmax_lse(lse)


def _check_companions(*given: object) -> None:
    k, v, cos, sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table = (x is not None for x in given)
    for holds, rule in (
        (k == v, "k and v must be passed together"),
        (cos == sin, "rotary_cos and rotary_sin must be passed together"),
        (k or not cos, "rotary_cos and rotary_sin need new k and v"),
        (cache_seqlens or not k, "new k and v need cache_seqlens"),
        (not (block_table and cache_batch_idx), "cache_batch_idx does not go with block_table"),
        (not (block_table and cache_leftpad), "cache_leftpad does not go with block_table"),
    ):
        if not holds:
            raise ValueError(f"flash_attn_with_kvcache: {rule}")


def _block_table(q: Tensor, k_cache: Tensor, cache_batch_idx: Tensor | None, block_table: Tensor | None) -> Tensor:
    """A cache that is not paged has one block for each sequence."""
    batch = q.shape[0]
    checks.tensor("block_table", block_table, (batch, "max_num_blocks_per_seq"), *checks.INDICES)
    checks.tensor("cache_batch_idx", cache_batch_idx, (batch,), *checks.INDICES)
    if block_table is not None:
        return block_table
    if cache_batch_idx is not None:
        return cache_batch_idx[:, None]
    checks.require(k_cache.shape[0] >= batch, "k_cache", f"have a row for each of {batch} sequences", k_cache.shape)
    return torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]


def _positions(first: Tensor, count: int) -> Tensor:
    return first[:, None] + torch.arange(count, device=first.device)


def _slots(table: Tensor, positions: Tensor, block_size: int) -> Tensor:
    """A position outside the table gets no slot. If its length is bad too, attention then says so."""
    inside = positions.clamp(0, table.shape[1] * block_size - 1)
    slots = table.gather(1, inside // block_size).long() * block_size + inside % block_size
    return slots.where(inside == positions, -1)


def _rotate(
    q: Tensor, k: Tensor, first: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, queries_advance: bool
) -> tuple[Tensor, Tensor]:
    checks.tensor("rotary_cos", cos, ("seqlen_ro", "rotary_dim / 2"), *checks.FLOATS)
    checks.tensor("rotary_sin", sin, cos.shape, cos.dtype)
    checks.require(2 * cos.shape[1] <= q.shape[3], "rotary_cos", f"be at most half of {q.shape[3]} wide", cos.shape)

    def turned(q: Tensor, k: Tensor, positions: Tensor) -> list[Tensor]:
        # Only the rows in use become a table of our kind. The op wants values too, so k stands in.
        rows = positions.flatten().clamp(min=0)
        cos_sin = torch.cat([ops.embedding_lookup(cos, rows), ops.embedding_lookup(sin, rows)], 1).float()
        qkv, own_row = torch.cat([q, k, k], 2).flatten(0, 1), torch.arange(rows.shape[0], device=q.device)
        new_q, new_k, _ = ops.qk_norm_rope(qkv, own_row, cos_sin, k.shape[2], interleaved=interleaved)
        return [new_q.view(q.shape), new_k.view(k.shape)]

    queries, key_positions = q.shape[1], _positions(first, k.shape[1])
    if queries == k.shape[1] and (queries_advance or queries == 1):
        q, k = turned(q, k, key_positions)
        return q, k
    query_positions = _positions(first, queries) if queries_advance else first[:, None].expand(-1, queries)
    return turned(q, q[:, :, :1], query_positions)[0], turned(k[:, :, :1], k, key_positions)[1]


def _without_left_padding(
    k_cache: Tensor, v_cache: Tensor, rows: Tensor, lengths: Tensor, leftpad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same caches as blocks of one token, with a table that starts after the padding."""
    count, room = k_cache.shape[:2]
    row_step = k_cache.stride(0) // max(k_cache.stride(1), 1)

    def single_tokens(name: str, cache: Tensor) -> Tensor:
        need = "have rows a whole number of tokens apart, the same in both caches, for cache_leftpad"
        checks.require(count == 1 or cache.stride(0) == row_step * cache.stride(1) > 0, name, need, cache.stride())
        shape = (count - 1) * row_step + room, 1, *cache.shape[2:]
        return cache.as_strided(shape, (cache.stride(1), *cache.stride()[1:]))

    checks.tensor("v_cache", v_cache, (*k_cache.shape[:3], "headdim"), k_cache.dtype)
    table = _positions(rows[:, 0].long() * row_step + leftpad, room)
    lengths = (lengths - leftpad).where((leftpad >= 0) & (lengths <= room), -1)  # or it would read another row
    return single_tokens("k_cache", k_cache), single_tokens("v_cache", v_cache), table, lengths
