"""Attention over dense or packed keys and values, and the merge of two results."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define

MAX_HEAD_SIZE = 512
MAX_KEY_SIZE = 576
"""MLA's latent of 512 and its 64 rotated elements."""


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` on `[B, H, T, D]`, in memory linear in T. `scale` defaults to `D ** -0.5`.

    k and v may have fewer heads (GQA), and v narrower ones. `causal` aligns the last query with the last key. `window`
    needs `causal` and counts visible keys, the query's own included. A query with no key gives zeros.

    `softcap` turns each scaled score into `softcap * tanh(score / softcap)`. Then `mask [B or 1, H or 1, T or 1, keys]`
    hides further keys where it is False, or is added if it has q's dtype. `sinks [H]` is a logit for each head that
    joins the softmax and has no value.

    With `return_lse`, also returns the log-sum-exp `[B, H, T]` of each row's logits, its sink among them, in float32.
    The result lies in memory as `[B, T, H, D]`, so merging its heads copies nothing.
    """
    op = _flash_attention_lse if return_lse else _flash_attention
    return op(q, k, v, causal, scale, window, mask, sinks, softcap)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    lookahead: int = 0,
) -> Any:
    """`flash_attention` on sequences of any lengths, packed as `[tokens, H, D]`.

    Sequence s owns the queries from `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, and its keys likewise. Tokens past
    `cu_seqlens_q[-1]` are padding: they see no key and give zeros. Bad boundaries raise or give NaN rows.

    `lookahead` needs `causal`, and is how many keys past its own position a query also sees.
    """
    op = _varlen_attention_lse if return_lse else _varlen_attention
    return op(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale, window, sinks, softcap, lookahead)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over two sets of keys, from those over each. Give `sinks` to only one of the two.

    Outputs are `[B, H, T, D]` or `[tokens, H, D]`. A row whose log-sum-exp is -inf adds nothing, whatever it holds.
    """
    return _merge_attention(out_a, lse_a, out_b, lse_b)


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    lookahead: int = 0,
) -> tuple[Tensor, Tensor]:
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    hidden = (distance < -lookahead) & causal
    if window is not None:
        hidden = hidden | (distance >= window)
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask == -math.inf)
    logits = (q * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.repeat_interleave(group, 1).mT
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    if mask is not None and mask.dtype != torch.bool:
        logits = logits + mask.masked_fill(hidden, 0)
    logits = logits.masked_fill(hidden, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)], -1)
    weights, lse = _softmax_and_lse(logits)
    return weights[..., :keys] @ v.repeat_interleave(group, 1), lse


def _softmax_and_lse(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A row with nothing but -inf gets zeros and -inf, and no NaN in its gradient."""
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    lse = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1)
    return logits.softmax(-1).masked_fill(empty, 0), lse.masked_fill(empty[..., 0], -math.inf)


def packed_reference(
    q: Tensor, cu_seqlens_q: Tensor, sequences: Iterable[tuple[Tensor, Tensor]], value_size: int, *options: Any
) -> tuple[Tensor, Tensor]:
    """`attention_reference` on each sequence's k and v `[keys, kv_heads, D]`. The padding is one with no keys."""
    no_keys = q[:0], q[:0, :, :value_size]
    queries = q.tensor_split(cu_seqlens_q.tolist()[1:])
    results = []
    for sequence_q, (sequence_k, sequence_v) in zip(queries, [*sequences, no_keys], strict=True):
        dense_q, k, v = (x.transpose(0, 1)[None] for x in (sequence_q, sequence_k, sequence_v))
        results.append(attention_reference(dense_q, k, v, *options))
    out, lse = (torch.cat([x[0].transpose(0, 1) for x in parts]).contiguous() for parts in zip(*results, strict=True))
    return out, lse


def _varlen_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    lookahead: int,
) -> tuple[Tensor, Tensor]:
    sequences = ((k[start:end], v[start:end]) for start, end in itertools.pairwise(cu_seqlens_k.tolist()))
    options = causal, scale, window, None, sinks, softcap, lookahead
    return packed_reference(q, cu_seqlens_q, sequences, v.shape[2], *options)


def _merge_reference(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    outs, lses = torch.stack([out_a, out_b], -1), torch.stack([lse_a, lse_b], -1)
    weights, lse = _softmax_and_lse(lses)
    out = (outs.masked_fill(lses[..., None, :] == -math.inf, 0) * weights[..., None, :]).sum(-1)
    return out.to(out_a.dtype), lse


def check_key_size(name: str, tensor: Tensor) -> None:
    checks.require(0 < tensor.shape[-1] <= MAX_KEY_SIZE, name, f"have a head size of 1 to {MAX_KEY_SIZE}", tensor.shape)


def check_value_size(name: str, tensor: Tensor, size: int, key_size: int) -> None:
    need = f"have a head size of 1 to {MAX_HEAD_SIZE}, and no more than the keys'"
    checks.require(0 < size <= MAX_HEAD_SIZE and size <= key_size, name, need, tensor.shape)


def check_heads(name: str, heads: int, kv_heads: int, sinks: Tensor | None, dtype: torch.dtype) -> None:
    need = f"have a head count that divides the {heads} query heads"
    checks.require(kv_heads > 0 and heads % kv_heads == 0, name, need, kv_heads)
    checks.tensor("sinks", sinks, (heads,), *dict.fromkeys((torch.float32, dtype)))


def check_options(
    scale: float | None, window: int | None, softcap: float | None, lookahead: int = 0, causal: bool = True
) -> None:
    checks.require(scale is None or -math.inf < scale < math.inf, "scale", "be finite", scale)
    checks.require(window is None or window > 0, "window", "be positive", window)
    checks.require(softcap is None or 1e-30 < softcap < 1e30, "softcap", "lie between 1e-30 and 1e30", softcap)
    checks.require(lookahead >= 0, "lookahead", "not be negative", lookahead)
    checks.require(causal or window is None, "causal", "be True when there is a window", causal)
    checks.require(causal or lookahead == 0, "causal", "be True when there is a lookahead", causal)


def _token_major(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An output or log-sum-exp, with heads inside tokens. `like` is `[B, H, T, D]` or `[tokens, H, D]`."""
    order = (0, 2, 1, 3) if like.dim() == 4 else (0, 1, 2)
    return torch.empty_permuted(shape, order[: len(shape)], dtype=dtype, device=like.device)


def _lse_for(out: Tensor) -> Tensor:
    return _token_major(out, out.shape[:-1], torch.float32)


def _check_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    checks.tensor("q", q, ("B", "H", "T", "D"), *checks.FLOATS)
    check_key_size("q", q)
    checks.tensor("k", k, (q.shape[0], "kv_heads", "keys", q.shape[3]), q.dtype)
    checks.tensor("v", v, (*k.shape[:3], "Dv"), q.dtype)
    check_value_size("v", v, v.shape[3], q.shape[3])
    check_heads("k", q.shape[1], k.shape[1], sinks, q.dtype)
    check_options(scale, window, softcap, causal=causal)
    checks.tensor("mask", mask, ("B or 1", "H or 1", "T or 1", k.shape[2]), torch.bool, q.dtype)
    if mask is not None:
        fits = all(size == wanted or size == 1 for size, wanted in zip(mask.shape[:3], q.shape, strict=False))
        checks.require(fits, "mask", f"broadcast over {list(q.shape[:3])} queries", mask.shape)
    return _token_major(q, (*q.shape[:3], v.shape[3]), q.dtype)


def _check_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    lookahead: int,
) -> Tensor:
    checks.tensor("q", q, ("tokens", "H", "D"), *checks.FLOATS)
    check_key_size("q", q)
    checks.tensor("k", k, ("keys", "kv_heads", q.shape[2]), q.dtype)
    checks.tensor("v", v, (*k.shape[:2], "Dv"), q.dtype)
    check_value_size("v", v, v.shape[2], q.shape[2])
    check_heads("k", q.shape[1], k.shape[1], sinks, q.dtype)
    check_options(scale, window, softcap, lookahead, causal)
    checks.tensor("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), *checks.INDICES)
    checks.require(cu_seqlens_q.shape[0] > 0, "cu_seqlens_q", "hold at least its first 0", cu_seqlens_q.shape)
    checks.tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, *checks.INDICES)
    return q.new_empty((*q.shape[:2], v.shape[2]))


def _check_merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    checks.dtype_in("out_a", out_a, checks.FLOATS)
    checks.require(out_a.dim() in (3, 4), "out_a", "have shape [B, H, T, D] or [tokens, H, D]", out_a.shape)
    checks.require(out_a.shape[-1] > 0, "out_a", "have a positive head size", out_a.shape)
    checks.tensor("out_b", out_b, out_a.shape, out_a.dtype)
    checks.tensor("lse_a", lse_a, out_a.shape[:-1], torch.float32)
    checks.tensor("lse_b", lse_b, out_a.shape[:-1], torch.float32)
    return _token_major(out_a, out_a.shape, out_a.dtype), _lse_for(out_a)


def define_with_lse(
    name: str,
    arguments: str,
    check: Callable[..., Tensor],
    reference: Callable[..., tuple[Tensor, Tensor]],
    layouts: Mapping[str, layout.Layout],
    differentiable: bool = False,
) -> tuple[Callable[..., Tensor], Callable[..., tuple[Tensor, Tensor]]]:
    """Defines an op and its overload `lse`, which also returns the log-sum-exp. They share a planner."""

    @functools.wraps(check)
    def check_both(*args: Any) -> tuple[Tensor, Tensor]:
        return (out := check(*args)), _lse_for(out)

    def out_alone(*args: Any, **kwargs: Any) -> Tensor:
        return reference(*args, **kwargs)[0]

    overload = functools.partial(define, layouts=layouts, differentiable=differentiable)
    return (
        overload(f"{name}({arguments}) -> Tensor", check, out_alone, absent_outputs=1),
        overload(f"{name}.lse({arguments}) -> (Tensor, Tensor)", check_both, reference),
    )


_LAYOUTS = dict.fromkeys(("q", "k", "v", "mask", "out_a", "out_b"), layout.vectors)
_flash_attention, _flash_attention_lse = define_with_lse(
    "flash_attention",
    "Tensor q, Tensor k, Tensor v, bool causal=False, float? scale=None, SymInt? window=None, Tensor? mask=None, "
    "Tensor? sinks=None, float? softcap=None",
    _check_dense,
    attention_reference,
    _LAYOUTS,
    differentiable=True,
)
_varlen_attention, _varlen_attention_lse = define_with_lse(
    "varlen_attention",
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal=False, float? scale=None, "
    "SymInt? window=None, Tensor? sinks=None, float? softcap=None, SymInt lookahead=0",
    _check_varlen,
    _varlen_reference,
    _LAYOUTS,
)
_merge_attention = define(
    "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)",
    _check_merge,
    _merge_reference,
    _LAYOUTS | dict.fromkeys(("lse_a", "lse_b"), layout.strided),
    differentiable=True,
)
