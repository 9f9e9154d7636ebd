"""Paged attention on batches that mix prefill, decode and draft tokens, with a warm cache.

Names give SEQUENCESxNEW@LENGTH for each kind of sequence, then query heads : KV heads x head size.
"""

import functools
import itertools
import random as drawing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import torch_ferrum
from benchmarks.cases.attention import LLAMA, PAGE, WIDE, Heads
from benchmarks.cases.case import Case, Inputs, calling, close_to, random
from benchmarks.peers import flash_attention
from benchmarks.report import UNTUNED
from torch_ferrum.ops.registry import OPS

GROUP = "paged-attention"


class Span(NamedTuple):
    new: int
    length: int
    """Counts the new tokens."""


def _checked_heads(heads: Heads) -> list[int]:
    """One of each GQA group, at a different place in each: every score at once would not fit in memory."""
    group = heads[0] // heads[1]
    return [kv_head * group + (-1 - kv_head) % group for kv_head in range(heads[1])]


def _reference(heads: Heads, window: int | None, q: Tensor, k_cache: Tensor, v_cache: Tensor, *batch: Tensor) -> Tensor:
    attend = functools.partial(OPS["paged_attention"].reference, scale=None, window=window)
    parts = zip(q[:, _checked_heads(heads)].split(1, 1), k_cache.split(1, 2), v_cache.split(1, 2), strict=True)
    return torch.cat([attend(*part, *batch) for part in parts], 1)


def batch(
    group: str,
    device: torch.device,
    spans: Sequence[Span],
    heads: Heads = LLAMA,
    *,
    window: int | None = None,
    target: float | None = None,
    label: str = "",
    dtype: torch.dtype = torch.bfloat16,
) -> Case:
    q_heads, kv_heads, size = heads
    pages, tokens = [-(-span.length // PAGE) for span in spans], sum(span.new for span in spans)

    def make() -> Inputs:
        caches = (random(device, dtype, sum(pages), PAGE, kv_heads, size) for _ in "kv")
        table = torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(pages)).split(pages)), batch_first=True)
        starts = torch.tensor([0, *itertools.accumulate(span.new for span in spans)])
        indices = (each.to(device, torch.int32) for each in (table, starts, torch.tensor([s.length for s in spans])))
        return random(device, dtype, tokens, q_heads, size), *caches, *indices

    reach = window or max(span.length for span in spans)
    keys = sum(min(length, reach + new - 1) for new, length in spans)
    scores = sum(min(length - back, reach) for new, length in spans for back in range(new))
    label = label or "+".join(f"{len(list(run))}x{new}@{length}" for (new, length), run in itertools.groupby(spans))
    return Case(
        f"{group}/{label}-{q_heads}:{kv_heads}x{size}" + (f"-window{window}" if window else ""),
        make,
        calling(torch_ferrum.paged_attention, window=window),
        flash_attention.offer(device, functools.partial(flash_attention.paged, window=window)),
        close_to(functools.partial(_reference, heads, window), lambda out: out[:, _checked_heads(heads)]),
        2 * (keys * kv_heads + tokens * q_heads) * size * dtype.itemsize,
        4 * scores * q_heads * size,
        target,
        against=[flash_attention.NAME],
        warm=True,
    )


def _random_mix(seed: int, decodes: int, prompts: int) -> list[Span]:
    """A step of chunked prefill, with log-normal lengths. A prompt may be cached in part."""
    draw = drawing.Random(seed)
    lengths = [int(draw.lognormvariate(6.5, 1)) + 2 for _ in range(decodes + prompts)]
    return [Span(1 if at < decodes else draw.randint(2, length), length) for at, length in enumerate(lengths)]


def cases(device: torch.device) -> Iterator[Case]:
    if device.type != "cuda":
        return
    decodes = [Span(1, 700)] * 150
    for spans, target in (
        ([Span(2048, 2048)], 1.1),
        ([Span(2048, 16384)], 1.05),
        ([Span(512, 512)] * 4, 1.2),
        (decodes + [Span(600, 600)] * 3, 1.25),
        (decodes, 1.25),
        ([Span(6, 8192)] * 8, 1.1),
        ([Span(6, 8192)], 1.1),
        ([Span(64, 16384)], 1.1),
    ):
        yield batch(GROUP, device, spans, target=target)

    untuned = functools.partial(batch, UNTUNED + GROUP, device)
    yield untuned([Span(1111, 1111)], (28, 4, 128))
    yield untuned([Span(777, 5000)] * 2, (16, 16, 128))
    yield untuned([Span(3, 3333)] * 13, (64, 8, 128))
    yield untuned([Span(1500, 6000)], (14, 2, 64))
    yield untuned([Span(1500, 6000)], WIDE)
    yield untuned([Span(1900, 9000)], window=1024)
    yield untuned([Span(1000, 100_000)])
    yield untuned([Span(5, 100_000)])
    for seed, (heads, window) in enumerate(
        ((LLAMA, None), ((40, 8, 128), None), ((32, 8, 64), None), (WIDE, None), (WIDE, 512))
    ):
        yield untuned(_random_mix(seed, 20 + 37 * seed, 2 + seed % 3), heads, window=window, label=f"mix{seed}")
