"""Causal attention over a paged KV cache."""

from typing import Any

from torch_ferrum.csrc.attention import scoring
from torch_ferrum.csrc.kv_cache import kernel_for
from torch_ferrum.csrc.rope import rope_arguments
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec, token_major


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
    tensors = (*token_major(out, lse, q), k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, sinks)
    kernel = kernel_for(k_cache, "paged_attention")
    return native.launch(kernel, *tensors, *scoring(q, scale, softcap, window, lookahead))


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
) -> Launch:
    tensors = (*token_major(out), qkv, cos_sin, k_cache, v_cache, block_table, seq_lens, q_norm, k_norm, sinks)
    kernel = kernel_for(k_cache, "decode_attention")
    rope = rope_arguments(eps, interleaved, *head_options)
    return native.launch(kernel, *tensors, *rope, *scoring(qkv, scale, softcap, window))
