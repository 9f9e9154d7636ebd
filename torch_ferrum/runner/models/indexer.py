"""Qwen4's sparse attention (QSA): an indexer picks the groups of neighbouring tokens that each query sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.nn.norm import inner_eps
from torch_ferrum.runner.models.layers import OffsetNorm


class Indexing(NamedTuple):
    heads: int
    head_size: int
    budget: int
    """How many tokens of whole groups a query sees."""
    ratio: int
    """The tokens in a group."""


class IndexedCache(NamedTuple):
    """A `KVCache` in which each token's heads lie together, and the `keys` and `pooled` of `indexer_append`."""

    keys: Tensor
    values: Tensor
    index_keys: Tensor
    pooled: Tensor


class Indexer(torch.nn.Module):
    def __init__(self, width: int, sizes: Indexing, eps: float) -> None:
        super().__init__()
        self.sizes = sizes
        self.index_qk_proj = nn.Linear(width, (sizes.heads + 1) * sizes.head_size, False)
        self.q_layernorm, self.k_layernorm = (OffsetNorm(sizes.head_size, eps) for _ in "qk")

    def empty_cache(
        self, attention: nn.PagedAttention, pages: int, page_size: int, kv_dtype: torch.dtype, dtype: torch.dtype
    ) -> IndexedCache:
        _, size, _, ratio = self.sizes
        if page_size % ratio:
            raise ValueError(f"the config's indexer_compress_ratio must divide {page_size}, got {ratio}")
        by_token = attention.empty_cache(pages * page_size, 1, kv_dtype)
        keys, values = (each[:, 0].unflatten(0, (pages, page_size)) for each in by_token)
        own = (keys.new_empty((pages, rows, size), dtype=dtype) for rows in (page_size, page_size // ratio))
        return IndexedCache(keys, values, *own)

    def forward(
        self, x: Tensor, batch: nn.PagedBatch, cache: IndexedCache, queries: nn.Queries
    ) -> tuple[nn.PagedBatch, nn.KVCache]:
        """Caches the index keys of x, and returns the batch and the cache with which attention sees only the picks.

        In them each token is a sequence, and each group is a block. The slots stay the same.
        """
        heads, size, budget, ratio = self.sizes
        qk = self.index_qk_proj(x).view(-1, heads + 1, size)
        norms = (self.q_layernorm.weight, self.k_layernorm.weight)
        eps = inner_eps("q_layernorm and k_layernorm", self.q_layernorm, self.k_layernorm)
        q = ops.indexer_append(qk, queries.positions, batch.cos_sin, *norms, *cache[2:], queries.slots, eps)
        sees_all = batch.block_table.shape[1] * cache.keys.shape[1] < budget + ratio
        if sees_all and not is_batch_invariant():
            return batch, nn.KVCache(cache.keys, cache.values)
        sequences = (batch.block_table, queries.cu_seqlens, batch.seq_lens)
        table, lengths = ops.indexer_select(q, cache.pooled, *sequences, ratio, budget // ratio)
        if batch.queries:
            queries = queries._replace(cu_seqlens=torch.arange(len(x) + 1, dtype=torch.int32, device=x.device))
        groups = (each.view(-1, ratio, *each.shape[2:]) for each in (cache.keys, cache.values))
        return nn.PagedBatch(batch.cos_sin, table, lengths, queries), nn.KVCache(*groups)
