"""FlashAttention's functions for keys and values that are only read."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.flash_attn.conventions import (
    Options,
    check_layout,
    even_boundaries,
    refuse_unsupported,
    softmax_lse,
)
from torch_ferrum.ops import checks


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention on `[batch, seqlen, nheads, headdim]`. `s_aux [nheads]` holds attention sinks, as in vLLM's build.

    With `return_attn_probs`, returns the output, the log-sum-exp `[batch, nheads, seqlen]` and an empty tensor.
    """
    refuse_unsupported(alibi_slopes, dropout_p)
    check_layout(q, ("batch", "seqlen"), k=k, v=v)
    options = Options.of(softmax_scale, causal, window_size, softcap, s_aux)
    if options.lookahead == 0 or not options.causal:
        scale, window, sinks, cap, _ = options
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        result = ops.flash_attention(*heads_first, options.causal, scale, window, None, sinks, cap, return_attn_probs)
        return _with_probs(*(x.transpose(1, 2) for x in result)) if return_attn_probs else result.transpose(1, 2)

    # Only the packed op looks ahead.
    checks.tensor("k", k, (q.shape[0], "seqlen", "nheads_k", "headdim"), q.dtype)
    checks.tensor("v", v, (*k.shape[:3], "headdim"), q.dtype)
    starts_q, starts_k = (even_boundaries(q.shape[0], x.shape[1], q.device) for x in (q, k))
    result = _packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), starts_q, starts_k, options, return_attn_probs)
    if return_attn_probs:
        return _with_probs(*(x.unflatten(0, q.shape[:2]) for x in result))
    return result.unflatten(0, q.shape[:2])


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention on packed `[total, nheads, headdim]`. The log-sum-exp is `[nheads, total]`.

    With `block_table`, k and v are paged: `[blocks, block_size, nheads_k, headdim]`. The kernels find the lengths
    themselves, so `max_seqlen_q` and `max_seqlen_k` are not read.
    """
    refuse_unsupported(alibi_slopes, dropout_p)
    options = Options.of(softmax_scale, causal, window_size, softcap, s_aux)
    if block_table is None:
        result = _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, options, return_attn_probs)
    else:
        pages = k, v, block_table, cu_seqlens_q, cu_seqlens_k.diff()
        result = ops.paged_attention(q, *pages, **options._asdict(), return_lse=return_attn_probs)
    return _with_probs(*result) if return_attn_probs else result


def _packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: Options, return_lse: bool
) -> Any:
    named = (options if options.causal else options._replace(lookahead=0))._asdict()
    return ops.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, options.causal, **named, return_lse=return_lse)


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout, FlashAttention too returns no probabilities."""
    return out, softmax_lse(lse), out.new_empty(0)
