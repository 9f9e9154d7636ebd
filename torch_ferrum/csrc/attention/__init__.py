"""Attention over dense keys and values."""

import torch

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec, score_scale


def flash_attention(
    out: Spec, q: Spec, k: Spec, v: Spec, causal: bool, scale: float | None, window: int | None, mask: Spec | None
) -> Launch:
    tensors = (spec.transposed(1, 2) for spec in (out, q, k, v))
    whole = mask and mask.broadcast_to((*q.shape[:3], k.shape[2])).transposed(1, 2)
    hides = mask is not None and mask.dtype == torch.bool
    masks = (whole, None) if hides else (None, whole)
    launch = native.launch("flash_attention", *tensors, *masks, score_scale(out, scale), causal, window or 0)
    return lambda out, q, k, v, mask: launch(out, q, k, v, mask, mask)
