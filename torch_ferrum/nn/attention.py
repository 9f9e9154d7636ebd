"""Causal self-attention over a paged KV cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.linear import Linear
from torch_ferrum.nn.norm import Norm, RMSNorm, inner_eps
from torch_ferrum.quant.heads import SCALE_BYTES


class KVCache(NamedTuple):
    """One layer's keys and values, each `[blocks, block_size, kv_heads, D]`."""

    keys: Tensor
    values: Tensor


class Queries(NamedTuple):
    """Where the new tokens of a batch belong. See `paged_attention` and `qkv_append`."""

    cu_seqlens: Tensor
    positions: Tensor
    slots: Tensor


class SharedPrefixes(NamedTuple):
    """For cascade attention: neighbouring sequences that start with the same blocks read them once, as one sequence.

    Such a group has its first member's row of the block table, and its other rows have no queries.
    """

    cu_seqlens: Tensor
    """Of the groups' queries."""
    lengths: Tensor
    """Of the groups' prefixes: whole blocks, all before the queries."""
    own_block_table: Tensor
    """Each sequence's blocks after its prefix."""
    own_lengths: Tensor


class ExpandedPrompts(NamedTuple):
    """The last sequences of a batch without padding, for which `LatentAttention` makes keys and values."""

    first_sequence: int
    first_token: int
    cu_seqlens_q: Tensor
    """As in `varlen_attention`, from `first_token` on."""
    cu_seqlens_k: Tensor
    slots: Tensor
    """Of all their cached tokens and the new ones, sequence after sequence."""


StateUpdate = Callable[[Tensor | None], Tensor]
"""A call of a recurrent op, given its `accepted`."""
Advance = Callable[[StateUpdate], Tensor]


def take_every_token(update: StateUpdate) -> Tensor:
    return update(None)


class PagedBatch(NamedTuple):
    """The sequences of one forward pass. Without `queries`, each has one new token."""

    cos_sin: Tensor
    block_table: Tensor
    seq_lens: Tensor
    queries: Queries | None = None
    state_slots: Tensor | None = None
    """Where each sequence keeps its state in recurrent layers."""
    shared_prefixes: SharedPrefixes | None = None
    """Needs `queries`. Layers with a window leave it aside."""
    advance: Advance = take_every_token
    """Runs each update of a recurrent state. To take back draft tokens, it may run one again after the pass."""
    expanded: ExpandedPrompts | None = None
    """Needs `queries`, and no `shared_prefixes`."""

    @property
    def sequences(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The `slots`, `seq_lens` and `cu_seqlens` of the recurrent ops."""
        if self.state_slots is None:
            raise ValueError("GatedDeltaNet needs a batch with state_slots")
        return self.state_slots, self.seq_lens, self.queries.cu_seqlens if self.queries else None

    def located(self, block_size: int) -> Queries:
        """`queries`, or the same for the one new token of each sequence."""
        if self.queries is not None:
            return self.queries
        rows = torch.arange(len(self.seq_lens) + 1, dtype=torch.int32, device=self.seq_lens.device)
        lengths = self.seq_lens.clamp(1, self.block_table.shape[1] * block_size)
        positions = lengths - 1
        blocks = self.block_table[rows[:-1], positions // block_size]
        slots = torch.add(positions % block_size, blocks, alpha=block_size)
        return Queries(rows, positions, slots.masked_fill_(lengths != self.seq_lens, -1))


def attend(
    q: Tensor,
    cache: KVCache,
    batch: PagedBatch,
    scale: float | None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`paged_attention` for a batch with `queries`, in a cascade if it has shared prefixes."""
    assert batch.queries is not None
    table, cu_seqlens, shared = batch.block_table, batch.queries.cu_seqlens, batch.shared_prefixes
    if shared is None or window is not None:
        return ops.paged_attention(q, *cache, table, cu_seqlens, batch.seq_lens, scale, window, sinks)
    part = functools.partial(ops.paged_attention, q, *cache, scale=scale, return_lse=True)
    prefix = part(table, shared.cu_seqlens, shared.lengths, lookahead=len(q))  # every query sees all of it
    own = part(shared.own_block_table, cu_seqlens, shared.own_lengths, sinks=sinks)
    return ops.merge_attention(*prefix, *own)[0]


def _rows(x: Tensor, rows: Tensor) -> Tensor:
    return ops.embedding_lookup(x.flatten(1), rows).unflatten(1, x.shape[1:])


class PagedAttention(torch.nn.Module):
    """Grouped-query attention with RoPE, from the QKV projection to the output projection. Decode is three launches.

    With `gated`, the projection ends in a gate for each query, whose sigmoid scales the attended values in a fourth.
    `parts`, `v_norm`, `q_growth` and `q_growth_step` are those of `qk_norm_rope`. `sinks` adds a learned logit for
    each head, as in `paged_attention`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,
        scale: float | None = None,
        window: int | None = None,
        gated: bool = False,
        parts: str = "qkv",
        v_norm: bool = False,
        q_growth: float = 0.0,
        q_growth_step: int = 1,
        sinks: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.scale, self.window, self.gated = scale, window, gated
        self.parts, self.v_norm, self.q_growth, self.q_growth_step = parts, v_norm, q_growth, q_growth_step
        self._qkv_heads = heads + (len(parts) - 1) * kv_heads
        self.qkv_proj = Linear(width, (self._qkv_heads + gated * heads) * head_size, qkv_bias, device, dtype)
        self.o_proj = Linear(heads * head_size, width, output_bias, device, dtype)
        self.q_norm, self.k_norm = (
            RMSNorm(head_size, qk_norm_eps, device=device, dtype=dtype)
            if qk_norm_eps is not None and part in parts
            else None
            for part in "qk"
        )
        self.sinks = torch.nn.Parameter(torch.zeros(heads, device=device, dtype=dtype)) if sinks else None

    def empty_cache(self, blocks: int, block_size: int = 16, dtype: torch.dtype | None = None) -> KVCache:
        """An unwritten cache, in which the block of one head is contiguous. Packed weights need a `dtype`.

        That is the activations' dtype, or int8.
        """
        size = room = self.head_size
        if dtype == torch.int8:
            size += SCALE_BYTES
            room = size + -size % 8  # so that a GPU loads eight codes at once
        heads = (self.o_proj.weight.new_empty((blocks, self.kv_heads, block_size, room), dtype=dtype) for _ in "kv")
        return KVCache(*(each[..., :size].transpose(1, 2) for each in heads))

    def forward(
        self,
        x: Tensor,
        batch: PagedBatch,
        cache: KVCache,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        last: Tensor | None = None,
    ) -> Tensor:
        """Appends the keys and values of `x [tokens, width]` to the cache, and attends.

        `last` holds the row of each sequence's last token, if only those need a result. The batch must have `queries`.
        """
        qkv = self._project(x, norm).view(-1, self._qkv_heads + self.gated * self.heads, self.head_size)
        qkv, gates = qkv.split(self._qkv_heads, 1) if self.gated else (qkv, None)
        cos_sin, table, lengths, queries = batch.cos_sin, batch.block_table, batch.seq_lens, batch.queries
        options = self._head_options()
        scoring: dict[str, Any] = {"scale": self.scale, "window": self.window, "sinks": self.sinks}
        if queries is None:
            attended = ops.decode_attention(qkv, cos_sin, cache.keys, cache.values, table, lengths, **scoring | options)
        else:
            q = ops.qkv_append(qkv, queries.positions, cos_sin, cache.keys, cache.values, queries.slots, **options)
            if last is None:
                attended = attend(q, cache, batch, **scoring)
            else:
                q, each = _rows(q, last), torch.arange(len(last) + 1, dtype=lengths.dtype, device=last.device)
                gates, residual = (None if part is None else _rows(part, last) for part in (gates, residual))
                attended = ops.paged_attention(q, cache.keys, cache.values, table, each, lengths, **scoring)
        if gates is not None:
            attended = ops.gated_activation(gates.flatten(1), "sigmoid", attended.flatten(1))
        return self.o_proj(attended.flatten(1), residual=residual)

    def _project(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.qkv_proj(x, norm)

    def _head_options(self) -> dict[str, Any]:
        """For `qk_norm_rope`, and the ops that fuse it in."""
        options = {name: getattr(self, name) for name in ("parts", "v_norm", "q_growth", "q_growth_step")}
        norms: dict[str, Any] = {f"{part}_norm": getattr(self, f"{part}_norm") for part in self.parts[:2]}
        if any(norm is not None for norm in norms.values()):
            options["eps"] = inner_eps("q_norm and k_norm", *norms.values())
            options |= {name: norm.weight for name, norm in norms.items()}
        return options
