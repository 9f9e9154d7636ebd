"""Picks each token's experts. A warp holds a row, and takes out its largest entry again and again."""

from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import (
    INF,
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    begin,
    load_float,
    program,
)
from torch_ferrum.triton.common.sums import block_sum
from torch_ferrum.triton.runtime.launcher import Kernel

_TAKEN = tl.constexpr(-(2**31))


@triton.jit
def _keys(values: Block) -> Block:
    """Integers in the same order, which a warp compares in one instruction. Both zeros become 0."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _ranks(key: Block, count: Count) -> Block:
    """From 0 on for the `count` largest keys, and -1 for the others."""
    SIZE: Const = key.shape[0]
    index, rank = tl.arange(0, SIZE), tl.full((SIZE,), -1, tl.int32)
    for place in range(count):
        is_next = index == tl.min(tl.where(key == tl.max(key), index, SIZE))
        rank, key = tl.where(is_next, place, rank), tl.where(is_next, _TAKEN, key)
    return rank


@triton.jit
def _store(
    weights: Pointer, ids: Pointer, weight: Block, expert: Block, rank: Block, is_sound: Block, top_k: Count
) -> None:
    at = program() * top_k + rank
    tl.store(weights + at, tl.where(is_sound, weight, 0.0), rank >= 0)
    tl.store(ids + at, tl.where(is_sound, expert, -1), rank >= 0)


@triton.jit
def _top_k_softmax(
    weights: Pointer,
    ids: Pointer,
    logits: Pointer,
    expert_scales: Pointer,
    experts: Count,
    top_k: Count,
    stride: Extent,
    RENORMALIZE: Const,
    EXPERTS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    expert = tl.arange(0, EXPERTS)
    value = tl.load(logits + program() * stride + expert, expert < experts, -INF).to(tl.float32)
    scale = load_float(expert_scales + expert, expert < experts) if expert_scales is not None else 1.0
    rank = _ranks(_keys(value), top_k)
    share = tl.exp(value - tl.max(value))
    row_sum = block_sum(share, INVARIANT)
    is_sound = row_sum == row_sum
    if RENORMALIZE:
        row_sum = block_sum(tl.where(rank >= 0, share, 0.0), INVARIANT)
    _store(weights, ids, share / row_sum * scale, expert, rank, is_sound, top_k)


@triton.jit
def _in_top_groups(merit: Block, top_groups: Count, GROUPS: Const) -> Block:
    """Groups that only fill the block have merits of -inf, and lose any tie."""
    SIZE: Const = merit.shape[0] // GROUPS
    by_group, place = merit.reshape(GROUPS, SIZE), tl.arange(0, SIZE)[None, :]
    best = tl.max(by_group, 1)
    best_place = tl.min(tl.where(by_group == best[:, None], place, SIZE), 1)
    second = tl.max(tl.where(place == best_place[:, None], -INF, by_group), 1)
    is_kept = _ranks(_keys(best + second), top_groups) >= 0
    return is_kept[:, None].broadcast_to(GROUPS, SIZE).reshape(GROUPS * SIZE)


@triton.jit
def _top_k_sigmoid(
    weights: Pointer,
    ids: Pointer,
    logits: Pointer,
    bias: Pointer,
    experts: Count,
    top_k: Count,
    stride: Extent,
    group_size: Count,
    top_groups: Count,
    scale: Real,
    RENORMALIZE: Const,
    EXPERTS: Const,
    GROUPS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    SIZE: Const = EXPERTS // GROUPS
    index = tl.arange(0, EXPERTS)
    expert = index // SIZE * group_size + index % SIZE
    exists = (index % SIZE < group_size) & (expert < experts)
    score = activate(load_float(logits + program() * stride + expert, exists), "sigmoid")
    merit = tl.where(exists, score + load_float(bias + expert, exists) if bias is not None else score, -INF)
    is_sound = tl.max((merit != merit).to(tl.int32)) == 0
    if GROUPS > 1:
        exists &= _in_top_groups(tl.where(is_sound, merit, 0.0), top_groups, GROUPS) | ~is_sound
    rank = _ranks(tl.where(exists, _keys(merit), _TAKEN), top_k)
    if RENORMALIZE:
        score /= block_sum(tl.where(rank >= 0, score, 0.0), INVARIANT) + 1e-20
    _store(weights, ids, score * scale, expert, rank, is_sound, top_k)


def _for_each_token(function: Any, tensors: tuple[Any, ...], top_k: int, entries: int, **values: Any) -> Launch:
    logits = tensors[2]
    sizes = {"experts": logits.shape[1], "top_k": top_k, "stride": logits.strides[0], "EXPERTS": max(entries, 32)}
    return Kernel(function, logits.shape[0], *tensors, num_warps=max(entries // 1024, 1), **sizes, **values)


def top_k_softmax(
    weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool, expert_scales: Spec | None
) -> Launch:
    tensors = (weights, ids, logits, expert_scales)
    return _for_each_token(_top_k_softmax, tensors, top_k, bucket(logits.shape[1]), RENORMALIZE=renormalize)


def top_k_sigmoid(
    weights: Spec,
    ids: Spec,
    logits: Spec,
    top_k: int,
    renormalize: bool,
    bias: Spec | None,
    groups: int,
    top_groups: int,
    scale: float,
) -> Launch:
    groups = groups if top_groups < groups else 1
    size = logits.shape[1] // groups
    values = {"group_size": size, "top_groups": top_groups, "scale": float(scale), "GROUPS": bucket(groups)}
    tensors, entries = (weights, ids, logits, bias), bucket(groups) * bucket(size)
    return _for_each_token(_top_k_sigmoid, tensors, top_k, entries, RENORMALIZE=renormalize, **values)
