"""Attention over dense keys and values."""

import torch

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec, score_scale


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
    if lse or sinks or softcap or v.shape != k.shape:
        raise NotImplementedError("these options of attention are not in this back end yet")
    tensors = (spec.transposed(1, 2) for spec in (out, q, k, v))
    whole = mask and mask.broadcast_to((*q.shape[:3], k.shape[2])).transposed(1, 2)
    hides = mask is not None and mask.dtype == torch.bool
    masks = (whole, None) if hides else (None, whole)
    launch = native.launch("flash_attention", *tensors, *masks, score_scale(out, scale), causal, window or 0)
    return lambda out, lse, q, k, v, mask, sinks: launch(out, q, k, v, mask, mask)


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
    raise NotImplementedError("varlen_attention is not in this back end yet")


def merge_attention(out: Spec, lse: Spec, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec) -> Launch:
    raise NotImplementedError("merge_attention is not in this back end yet")
