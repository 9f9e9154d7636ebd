"""Multi-head latent attention (MLA), which caches one short vector for each token."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.attention import KVCache, PagedBatch, Queries, attend
from torch_ferrum.nn.linear import Linear
from torch_ferrum.nn.norm import Norm, RMSNorm, inner_eps

MAX_EXPANDED_BYTES = 2**29
"""Of the keys and values that exist at once. Beyond that, the heads take turns."""


class LatentCache(NamedTuple):
    """One layer's latents, each followed by the part of the key that turns: `[blocks, block_size, kv_rank + R]`."""

    latents: Tensor


class LatentAttention(torch.nn.Module):
    """DeepSeek's attention, called like `PagedAttention`. A key has `key_size` elements, and R more that turn.

    `kv_b_proj`, which must stay in floats, is absorbed into the queries and the result, so that all heads attend to the
    latents themselves. Only a batch's `expanded` prompts get keys and values, which take less arithmetic for many
    queries. With a `q_rank`, `qkv_a_proj` stacks `q_a_proj` on `kv_a_proj_with_mqa`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        q_rank: int | None,
        kv_rank: int,
        key_size: int,
        rope_size: int,
        value_size: int,
        *,
        bias: bool = False,
        interleaved: bool = True,
        scale: float | None = None,
        eps: float = 1e-6,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.heads, self.q_rank, self.kv_rank, self.key_size, self.rope_size = (
            heads,
            q_rank,
            kv_rank,
            key_size,
            rope_size,
        )
        self.interleaved, self.scale = interleaved, (key_size + rope_size) ** -0.5 if scale is None else scale
        queries, cached = heads * (key_size + rope_size), kv_rank + rope_size
        if q_rank:
            self.qkv_a_proj = Linear(width, q_rank + cached, bias, device, dtype)
            self.q_a_layernorm = RMSNorm(q_rank, eps, device=device, dtype=dtype)
            self.q_b_proj = Linear(q_rank, queries, False, device, dtype)
        else:
            self.q_proj = Linear(width, queries, False, device, dtype)
            self.kv_a_proj_with_mqa = Linear(width, cached, bias, device, dtype)
        self.kv_a_layernorm = RMSNorm(kv_rank, eps, device=device, dtype=dtype)
        self.kv_b_proj = torch.nn.Linear(kv_rank, heads * (key_size + value_size), False, device, dtype)
        self.o_proj = Linear(heads * value_size, width, bias, device, dtype)
        self.constant_weight = False
        """As in `Linear`, for `kv_b_proj`."""

    def stored_parts(self, child: str) -> dict[str, int] | None:
        """The checkpoint's modules that a child stacks, and the rows of each."""
        if child == "qkv_a_proj" and self.q_rank:
            return {"q_a_proj": self.q_rank, "kv_a_proj_with_mqa": self.kv_rank + self.rope_size}
        return None

    def empty_cache(self, blocks: int, block_size: int = 16, dtype: torch.dtype | None = None) -> LatentCache:
        if dtype == torch.int8:
            raise ValueError("kv_cache_dtype='int8' is not supported for latent attention")
        shape = (blocks, block_size, self.kv_rank + self.rope_size)
        return LatentCache(self.kv_b_proj.weight.new_empty(shape, dtype=dtype))

    def forward(
        self, x: Tensor, batch: PagedBatch, cache: LatentCache, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Appends the latents of `x [tokens, width]` to the cache, and attends."""
        if self.q_rank:
            low, latents = self.qkv_a_proj(x, norm).tensor_split([self.q_rank], 1)
            q = self.q_b_proj(low, self.q_a_layernorm)
        else:
            q, latents = self.q_proj(x, norm), self.kv_a_proj_with_mqa(x, norm)
        q, batch = q.unflatten(1, (self.heads, -1)), batch._replace(queries=batch.located(cache.latents.shape[1]))
        if batch.expanded is None:
            return self.o_proj(self._absorbed(q, latents, batch, cache).flatten(1), residual=residual)
        attended, (sequences, tokens, *_) = self._expanded(q, latents, batch, cache), batch.expanded
        if tokens:
            absorbed = self._absorbed(q[:tokens], latents[:tokens], _first(batch, sequences, tokens), cache)
            attended = torch.cat([absorbed, attended])
        return self.o_proj(attended.flatten(1), residual=residual)

    def _append(self, q: Tensor, q_rope: Tensor, latents: Tensor, batch: PagedBatch, cache: LatentCache) -> Tensor:
        assert batch.queries
        return ops.latent_append(
            *(q, q_rope, latents, batch.queries.positions, batch.cos_sin),
            *(self.kv_a_layernorm.weight, cache.latents, batch.queries.slots),
            eps=inner_eps("kv_a_layernorm", self.kv_a_layernorm),
            interleaved=self.interleaved,
        )

    def _absorbed(self, q: Tensor, latents: Tensor, batch: PagedBatch, cache: LatentCache) -> Tensor:
        q, q_rope = q.tensor_split([self.key_size], 2)
        to_keys, to_values = self.kv_b_proj.weight.unflatten(0, (self.heads, -1)).tensor_split([self.key_size], 1)
        q = self._append(ops.head_gemm(q, to_keys.mT, self.constant_weight), q_rope, latents, batch, cache)
        keys = cache.latents[:, :, None]
        attended = attend(q, KVCache(keys, keys[..., : self.kv_rank]), batch, self.scale)
        return ops.head_gemm(attended, to_values, self.constant_weight)

    def _expanded(self, q: Tensor, latents: Tensor, batch: PagedBatch, cache: LatentCache) -> Tensor:
        """Here a head starts with the part that turns."""
        assert batch.queries and batch.expanded
        _, first, cu_seqlens_q, cu_seqlens_k, slots = batch.expanded
        q, q_rope = q.tensor_split([self.key_size], 2)
        self._append(latents[:, None, : self.kv_rank], q_rope[:, :1], latents, batch, cache)  # its queries go unused
        turn = (batch.queries.positions, batch.cos_sin)
        q_rope = ops.qk_norm_rope(q_rope, *turn, 1, interleaved=self.interleaved, parts="q")[0]
        q, cached = torch.cat([q_rope[first:], q[first:]], 2), ops.embedding_lookup(cache.latents.flatten(0, 1), slots)
        # An identity lets the product hand each head the part that turns, and spares a pass over all keys.
        weight = F.pad(self.kv_b_proj.weight.unflatten(0, (self.heads, -1)), (0, self.rope_size, self.rope_size, 0))
        weight[:, :, self.kv_rank :].diagonal(0, 1, 2).fill_(1)

        def attend_heads(q: Tensor, weight: Tensor) -> Tensor:
            both = ops.gemm(cached, weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
            keys, values = both.tensor_split([q.shape[2]], 2)
            return ops.varlen_attention(q, keys, values, cu_seqlens_q, cu_seqlens_k, causal=True, scale=self.scale)

        turns = min(math.ceil(len(slots) * weight[..., 0].nbytes / MAX_EXPANDED_BYTES), self.heads)
        parts = [*map(attend_heads, q.tensor_split(turns, 1), weight.tensor_split(turns))]
        return torch.cat(parts, 1) if turns > 1 else parts[0]


def _first(batch: PagedBatch, sequences: int, tokens: int) -> PagedBatch:
    assert batch.queries
    cu_seqlens, positions, slots = batch.queries
    queries = Queries(cu_seqlens[: sequences + 1], positions[:tokens], slots[:tokens])
    return PagedBatch(batch.cos_sin, batch.block_table[:sequences], batch.seq_lens[:sequences], queries)
