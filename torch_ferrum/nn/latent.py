"""Multi-head latent attention (MLA), which caches one short vector for each token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.attention import KVCache, PagedBatch, attend
from torch_ferrum.nn.linear import Linear
from torch_ferrum.nn.norm import Norm, RMSNorm, inner_eps


class LatentCache(NamedTuple):
    """One layer's latents, each followed by the part of the key that turns: `[blocks, block_size, kv_rank + R]`."""

    latents: Tensor


class LatentAttention(torch.nn.Module):
    """DeepSeek's attention, called like `PagedAttention`. A key has `key_size` elements, and R more that turn.

    Keys and values are never made. `kv_b_proj`, which must stay in floats, is absorbed into the queries and the result,
    so that all heads attend to the latents themselves. With a `q_rank`, `qkv_a_proj` stacks `q_a_proj` on
    `kv_a_proj_with_mqa`.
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
        q, q_rope = q.unflatten(1, (self.heads, -1)).tensor_split([self.key_size], 2)
        to_keys, to_values = self.kv_b_proj.weight.unflatten(0, (self.heads, -1)).tensor_split([self.key_size], 1)
        queries = batch.located(cache.latents.shape[1])
        q = ops.latent_append(
            *(ops.head_gemm(q, to_keys.mT), q_rope, latents, queries.positions, batch.cos_sin),
            *(self.kv_a_layernorm.weight, cache.latents, queries.slots),
            eps=inner_eps("kv_a_layernorm", self.kv_a_layernorm),
            interleaved=self.interleaved,
        )
        keys = cache.latents[:, :, None]
        attended = attend(q, KVCache(keys, keys[..., : self.kv_rank]), batch._replace(queries=queries), self.scale)
        return self.o_proj(ops.head_gemm(attended, to_values).flatten(1), residual=residual)
