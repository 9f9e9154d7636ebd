"""Causal attention over a paged KV cache."""

from torch_ferrum.csrc.kv_cache import kernel_for
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec, score_scale


def _one_batch(spec: Spec) -> Spec:
    return spec.broadcast_to((1, *spec.shape))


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
) -> Launch:
    if lse or sinks or softcap or lookahead or v_cache.shape != k_cache.shape:
        raise NotImplementedError("these options of attention are not in this back end yet")
    tensors = (_one_batch(out), _one_batch(q), k_cache, v_cache, block_table, cu_seqlens_q, seq_lens)
    launch = native.launch(kernel_for(k_cache, "paged_attention"), *tensors, score_scale(out, scale), window or 0)
    return lambda out, lse, *given: launch(out, *given[:-1])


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
) -> Launch:
    if sinks or softcap:
        raise NotImplementedError("these options of attention are not in this back end yet")
    tensors = (_one_batch(out), qkv, cos_sin, k_cache, v_cache, block_table, seq_lens, q_norm, k_norm)
    kernel = kernel_for(k_cache, "decode_attention")
    launch = native.launch(kernel, *tensors, float(eps), interleaved, score_scale(out, scale), window or 0)
    return lambda *given: launch(*given[:-1])
