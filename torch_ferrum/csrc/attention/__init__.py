"""Attention over dense or packed keys and values, and the merge of two results."""

from torch_ferrum.csrc.runtime import native
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch, Spec, key_reach, score_scale, token_major


def scoring(
    q: Spec, scale: float | None, softcap: float | None, window: int | None, lookahead: int = 0, causal: bool = True
) -> tuple[float, float, int, int, bool]:
    """The scalars of `Scoring`."""
    return (
        score_scale(q, scale),
        float(softcap or 0),
        *key_reach(causal, window, lookahead, 2**60),
        is_batch_invariant(),
    )


def flash_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k: Spec,
    v: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    mask: Spec | None,
    sinks: Spec | None,
    softcap: float | None,
) -> Launch:
    whole_mask = mask and mask.broadcast_to((*q.shape[:3], k.shape[2]))
    tensors = token_major(out, lse, q, k, v, whole_mask)
    return native.launch("flash_attention", *tensors, sinks, *scoring(q, scale, softcap, window, causal=causal))


def varlen_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k: Spec,
    v: Spec,
    cu_seqlens_q: Spec,
    cu_seqlens_k: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    lookahead: int,
) -> Launch:
    tensors = (*token_major(out, lse, q, k, v), cu_seqlens_q, cu_seqlens_k, sinks)
    return native.launch("varlen_attention", *tensors, *scoring(q, scale, softcap, window, lookahead, causal))


def merge_attention(out: Spec, lse: Spec, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec) -> Launch:
    return native.launch("merge_attention", *token_major(out, lse, out_a, lse_a, out_b, lse_b))
