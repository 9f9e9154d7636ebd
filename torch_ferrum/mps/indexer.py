"""The indexer of block-sparse attention."""

from torch import Tensor

from torch_ferrum.launch import Launch, Spec, in_slabs
from torch_ferrum.mps.rope import rope_settings
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, in_quads, is_wide, team_size

_GROUPS_PER_THREAD = 8


def indexer_append(
    q: Spec,
    qk: Spec,
    positions: Spec,
    cos_sin: Spec,
    q_norm: Spec,
    k_norm: Spec,
    keys: Spec,
    pooled: Spec,
    slots: Spec,
    eps: float,
) -> Launch:
    tokens, heads, size = q.shape
    settings = {
        "rope": rope_settings(qk, cos_sin, q_norm, k_norm, eps, False),
        "qk_strides": qk.strides[:2],
        "key_strides": keys.strides[:2],
        "pooled_strides": pooled.strides[:2],
        "blocks": keys.shape[0],
        "heads": heads,
        "block_size": keys.shape[1],
        "ratio": keys.shape[1] // pooled.shape[1],
        "wide_positions": is_wide(positions),
        "wide_slots": is_wide(slots),
    }
    append = Shader("indexer.append_index_keys", (q.dtype,), Grid.of_simdgroups(heads + 1, tokens), **settings)
    pool = Shader("indexer.append_pooled_keys", (q.dtype,), Grid.of_simdgroups(1, tokens, 1), **settings)
    workspace = Spec.dense((tokens, size), q.dtype, q.device)

    def run(q: Tensor, qk: Tensor, positions: Tensor, cos_sin: Tensor, *others: Tensor) -> None:
        q_norm, k_norm, keys, pooled, slots = others
        append(means := workspace.empty(), q, qk, positions, cos_sin, q_norm, keys, slots)
        pool(means, positions, cos_sin, k_norm, pooled, slots)

    return run


def indexer_select(
    picked: Spec,
    lengths: Spec,
    q: Spec,
    pooled: Spec,
    block_table: Spec,
    cu_seqlens_q: Spec,
    seq_lens: Spec,
    ratio: int,
    top_k: int,
) -> Launch:
    (tokens, heads, size), (blocks, per_block, _) = q.shape, pooled.shape
    groups = block_table.shape[1] * per_block
    settings = {
        "pooled_strides": pooled.strides[:2],
        "table_stride": block_table.strides[0],
        "blocks": blocks,
        "tokens": tokens,
        "sequences": seq_lens.numel,
        "heads": heads,
        "size": size,
        "groups": groups,
        "per_block": per_block,
        "ratio": ratio,
        "top_k": top_k,
        "wide_table": is_wide(block_table),
        "wide_boundaries": is_wide(cu_seqlens_q),
        "wide_lengths": is_wide(seq_lens),
        "aligned": in_quads(q, pooled),
    }
    threads = max(divide_up(groups, _GROUPS_PER_THREAD), 1)
    team = team_size(threads)

    def plan(scores: Spec, start: int, end: int) -> tuple[Launch, Launch]:
        scoring, picking = (Grid.of_groups(team, teams, end - start) for teams in (divide_up(threads, team), 1))
        return (
            Shader("indexer.score_groups", (q.dtype,), scoring, slab_start=start, **settings),
            Shader("indexer.pick_groups", ("uint",), picking, slab_start=start, **settings),
        )

    return in_slabs(plan, tokens, groups, q.device)
