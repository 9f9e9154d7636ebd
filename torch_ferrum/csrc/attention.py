"""Attention over dense keys and values."""

from torch_ferrum.csrc import native
from torch_ferrum.launch import Launch, Spec


def score_scale(out: Spec, scale: float | None) -> float:
    return float(out.shape[-1] ** -0.5 if scale is None else scale)


def _tokens_before_heads(spec: Spec) -> Spec:
    shape, strides = ((batch, tokens, heads, size) for batch, heads, tokens, size in (spec.shape, spec.strides))
    return spec._replace(shape=shape, strides=strides)


def flash_attention(
    out: Spec, q: Spec, k: Spec, v: Spec, causal: bool, scale: float | None, window: int | None
) -> Launch:
    tensors = map(_tokens_before_heads, (out, q, k, v))
    return native.launch("flash_attention", *tensors, score_scale(out, scale), causal, window or 0)
