"""Causal attention over a paged KV cache."""

from typing import Any

from torch_ferrum.launch import Candidates, Spec, token_major
from torch_ferrum.mps.attention import Work, candidates
from torch_ferrum.mps.rope import rope_settings


def _one_token_each(spec: Spec) -> Spec:
    return token_major(spec)[0].transposed(0, 1)


def paged_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    cu_seqlens_q: Spec,
    seq_lens: Spec,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    lookahead: int,
) -> Candidates:
    out, lse, q = token_major(out, lse, q)
    pages = {"k_cache": k_cache, "v_cache": v_cache, "table": block_table, "starts": cu_seqlens_q, "lengths": seq_lens}
    return candidates(Work(out, lse, {"q": q, **pages, "sinks": sinks}, scale, window, softcap, lookahead))


def decode_attention(
    out: Spec,
    qkv: Spec,
    cos_sin: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    seq_lens: Spec,
    q_norm: Spec | None,
    k_norm: Spec | None,
    eps: float,
    interleaved: bool,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    *head_options: Any,
) -> Candidates:
    pages = {"k_cache": k_cache, "v_cache": v_cache, "table": block_table, "lengths": seq_lens}
    tensors = {
        "q": _one_token_each(qkv),
        "cos_sin": cos_sin,
        **pages,
        "q_norm": q_norm,
        "k_norm": k_norm,
        "sinks": sinks,
    }
    rope = rope_settings(qkv, cos_sin, q_norm, k_norm, eps, interleaved, *head_options)
    return candidates(Work(_one_token_each(out), None, tensors, scale, window, softcap, rope=rope))
