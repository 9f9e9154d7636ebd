"""Picks each token's experts. A warp holds a row, and takes out its largest entry again and again."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import INF, Const, Count, Extent, Pointer, begin, program
from torch_ferrum.triton.runtime.launcher import Kernel

_TAKEN = tl.constexpr(-(2**31))


@triton.jit
def _top_k_softmax(
    weights: Pointer,
    ids: Pointer,
    logits: Pointer,
    experts: Count,
    top_k: Count,
    stride: Extent,
    RENORMALIZE: Const,
    EXPERTS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    expert = tl.arange(0, EXPERTS)
    value = tl.load(logits + program() * stride + expert, expert < experts, -INF).to(tl.float32)
    # As integers in the same order, which a warp compares in one instruction. Both zeros become 0.
    bits = value.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    rank = tl.full((EXPERTS,), -1, tl.int32)
    for place in range(top_k):
        is_next = expert == tl.min(tl.where(key == tl.max(key), expert, EXPERTS))
        rank, key = tl.where(is_next, place, rank), tl.where(is_next, _TAKEN, key)

    share = tl.exp(value - tl.max(value))
    row_sum = tl.sum(share)
    is_sound = row_sum == row_sum
    if RENORMALIZE:
        row_sum = tl.sum(tl.where(rank >= 0, share, 0.0))
    at = program() * top_k + rank
    tl.store(weights + at, tl.where(is_sound, share / row_sum, 0.0), rank >= 0)
    tl.store(ids + at, tl.where(is_sound, expert, -1), rank >= 0)


def top_k_softmax(weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool) -> Launch:
    tokens, experts = logits.shape
    sizes = {"experts": experts, "top_k": top_k, "stride": logits.strides[0], "EXPERTS": max(bucket(experts), 32)}
    warps = max(bucket(experts) // 1024, 1)
    return Kernel(_top_k_softmax, tokens, weights, ids, logits, RENORMALIZE=renormalize, num_warps=warps, **sizes)
