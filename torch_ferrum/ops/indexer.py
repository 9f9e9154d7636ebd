"""The indexer of block-sparse attention, which picks for each query the groups of neighbouring tokens that it sees.

It has one pooled key for each whole group of `ratio` tokens, in a cache `[blocks, block_size / ratio, D]`.
"""

import itertools

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import define
from torch_ferrum.ops.rope import rotate

MAX_HEADS, MAX_HEAD_SIZE, MAX_RATIO, MAX_GROUPS = 64, 256, 64, 2**20


def indexer_append(
    qk: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    keys: Tensor,
    pooled: Tensor,
    slots: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    """Caches the last head of `qk [tokens, H + 1, D]` in `keys [blocks, block_size, D]`, and returns the others.

    They are normed and rotated as in `qk_norm_rope`. So is the mean of each group that a token completes, to the
    group's first position, and goes to `pooled`. Slots are as in `kv_cache_append`, and those of one group must come
    one after another.
    """
    return _indexer_append(qk, positions, cos_sin, q_norm, k_norm, keys, pooled, slots, eps)


def indexer_select(
    q: Tensor, pooled: Tensor, block_table: Tensor, cu_seqlens_q: Tensor, seq_lens: Tensor, ratio: int, top_k: int
) -> tuple[Tensor, Tensor]:
    """For each of `q [tokens, H, D]`, the `top_k` whole groups up to it, and then its own if that is not whole.

    A group's score is the sum over the heads of `relu(q @ key)`, and the earlier group wins a tie. The batch is as in
    `paged_attention`. So is the result, with each token as a sequence and each group as a block: an int32 table
    `[tokens, top_k + 1]` of places in `pooled.flatten(0, 1)`, oldest first and then zeros, and the lengths. A bad
    length or block raises, or gives -1 in the result.
    """
    return _indexer_select(q, pooled, block_table, cu_seqlens_q, seq_lens, ratio, top_k)


def _append_reference(
    qk: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    keys: Tensor,
    pooled: Tensor,
    slots: Tensor,
    eps: float,
) -> Tensor:
    block_size, ratio, real = keys.shape[1], keys.shape[1] // pooled.shape[1], slots != -1
    keys[slots[real] // block_size, slots[real] % block_size] = qk[real, -1]
    completes = real & (slots % ratio == ratio - 1)
    groups = slots[completes] // block_size, slots[completes] % block_size // ratio
    means = rms_norm_reference(keys.unflatten(1, (-1, ratio))[groups].mean(1, keepdim=True), k_norm, eps)
    pooled[groups] = rotate(means, cos_sin[positions[completes] - (ratio - 1)], False)[:, 0]
    return rotate(rms_norm_reference(qk[:, :-1], q_norm, eps), cos_sin[positions], False)


def _select_reference(
    q: Tensor, pooled: Tensor, block_table: Tensor, cu_seqlens_q: Tensor, seq_lens: Tensor, ratio: int, top_k: int
) -> tuple[Tensor, Tensor]:
    table, lengths = q.new_zeros((len(q), top_k + 1), dtype=torch.int32), q.new_zeros(len(q), dtype=torch.int32)
    spans, per_block = itertools.pairwise(cu_seqlens_q.tolist()), pooled.shape[1]
    for blocks, (start, end), length in zip(block_table, spans, seq_lens.tolist(), strict=True):
        places = (blocks[:, None] * per_block + torch.arange(per_block, device=q.device)).flatten()
        for token in range(start, end):
            whole, rest = divmod(max(length - (end - 1 - token), 0), ratio)
            products = q[token].double() @ pooled.flatten(0, 1)[places[:whole]].double().T
            scores = products.where(products > 0, 0).sum(0)
            best = scores.argsort(descending=True, stable=True)[:top_k].sort().values
            table[token, : len(best) + (rest > 0)] = torch.cat([places[best], places[whole : whole + (rest > 0)]])
            lengths[token] = len(best) * ratio + rest
    return table, lengths


def _check_heads(name: str, heads: Tensor, others: int = 0) -> None:
    checks.tensor(name, heads, ("tokens", f"H + {others}" if others else "H", "D"), *checks.FLOATS)
    fits = 0 < heads.shape[1] - others <= MAX_HEADS and 0 < heads.shape[2] <= MAX_HEAD_SIZE
    checks.require(fits, name, f"have 1 to {MAX_HEADS} query heads of size 1 to {MAX_HEAD_SIZE}", heads.shape)


def _check_append(
    qk: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    keys: Tensor,
    pooled: Tensor,
    slots: Tensor,
    eps: float,
) -> Tensor:
    _check_heads("qk", qk, others=1)
    tokens, heads, size = qk.shape
    checks.tensor("positions", positions, (tokens,), *checks.INDICES)
    checks.tensor("cos_sin", cos_sin, ("positions", "R"), torch.float32)
    turned = cos_sin.shape[1]
    checks.require(turned % 2 == 0 and turned <= size, "cos_sin", f"have an even width up to {size}", cos_sin.shape)
    checks.norm_weight("q_norm", q_norm, qk)
    checks.tensor("k_norm", k_norm, (size,), q_norm.dtype)
    checks.tensor("keys", keys, ("blocks", "block_size", size), qk.dtype)
    checks.tensor("pooled", pooled, (keys.shape[0], "block_size / ratio", size), qk.dtype)
    block_size, groups = keys.shape[1], pooled.shape[1]
    divides = 0 < groups <= block_size <= MAX_RATIO * groups and block_size % groups == 0
    checks.require(divides, "pooled", f"cut a block of {block_size} into groups of 1 to {MAX_RATIO}", pooled.shape)
    checks.tensor("slots", slots, (tokens,), *checks.INDICES)
    checks.epsilon(eps)
    return qk.new_empty((tokens, heads - 1, size))


def _check_select(
    q: Tensor, pooled: Tensor, block_table: Tensor, cu_seqlens_q: Tensor, seq_lens: Tensor, ratio: int, top_k: int
) -> tuple[Tensor, Tensor]:
    _check_heads("q", q)
    checks.tensor("pooled", pooled, ("blocks", "block_size / ratio", q.shape[2]), q.dtype)
    blocks, per_block, _ = pooled.shape
    checks.require(per_block > 0 and blocks * per_block < 2**31, "pooled", "have under 2 ** 31 groups", pooled.shape)
    checks.tensor("block_table", block_table, ("sequences", "max blocks"), *checks.INDICES)
    sequences, width = block_table.shape
    checks.require(width * per_block <= MAX_GROUPS, "block_table", f"span up to {MAX_GROUPS} groups", block_table.shape)
    checks.tensor("cu_seqlens_q", cu_seqlens_q, (sequences + 1,), *checks.INDICES)
    checks.tensor("seq_lens", seq_lens, (sequences,), *checks.INDICES)
    checks.require(0 < ratio <= MAX_RATIO, "ratio", f"be from 1 to {MAX_RATIO}", ratio)
    checks.require(0 < top_k <= MAX_GROUPS, "top_k", f"be from 1 to {MAX_GROUPS}", top_k)
    return q.new_empty((q.shape[0], top_k + 1), dtype=torch.int32), q.new_empty(q.shape[:1], dtype=torch.int32)


_LAYOUTS = dict.fromkeys(("qk", "keys", "pooled", "block_table"), layout.vectors)
_indexer_append = define(
    "indexer_append(Tensor qk, Tensor positions, Tensor cos_sin, Tensor q_norm, Tensor k_norm, Tensor(a!) keys, "
    "Tensor(b!) pooled, Tensor slots, float eps=1e-6) -> Tensor",
    _check_append,
    _append_reference,
    _LAYOUTS,
)
_indexer_select = define(
    "indexer_select(Tensor q, Tensor pooled, Tensor block_table, Tensor cu_seqlens_q, Tensor seq_lens, SymInt ratio, "
    "SymInt top_k) -> (Tensor, Tensor)",
    _check_select,
    _select_reference,
    _LAYOUTS,
)
