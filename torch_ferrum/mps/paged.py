"""Causal attention over a paged KV cache."""

from torch_ferrum.launch import Candidates, Spec
from torch_ferrum.mps.attention import Work, candidates
from torch_ferrum.mps.rope import rope_settings


def _with_axis(spec: Spec, axis: int) -> Spec:
    shape, strides = spec.shape, spec.strides
    return spec._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))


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
    if lse or sinks or softcap or lookahead or v_cache.shape != k_cache.shape:
        raise NotImplementedError("these options of attention are not in this back end yet")
    pages = {"k_cache": k_cache, "v_cache": v_cache, "table": block_table, "starts": cu_seqlens_q, "lengths": seq_lens}
    return candidates(Work(_with_axis(out, 0), {"q": _with_axis(q, 0), **pages}, scale, window))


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
) -> Candidates:
    if sinks or softcap:
        raise NotImplementedError("these options of attention are not in this back end yet")
    pages = {"k_cache": k_cache, "v_cache": v_cache, "table": block_table, "lengths": seq_lens}
    tensors = {"q": _with_axis(qkv, 1), "cos_sin": cos_sin, **pages, "q_norm": q_norm, "k_norm": k_norm}
    rope = rope_settings(qkv, cos_sin, q_norm, k_norm, eps, interleaved)
    return candidates(Work(_with_axis(out, 1), tensors, scale, window, rope=rope))
