"""Picks tokens from logits."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, is_wide, row_stride, team_size

_ARGMAX_BLOCK, _ITEMS_PER_THREAD = 4096, 16
_CHUNK_TOKENS, _CHUNK_WORDS = 32, 3


def argmax(out: Spec, logits: Spec, reject_nan: bool) -> Launch:
    rows, width = logits.matrix().shape
    holds_ranks = logits.dtype == torch.int64
    block = width if holds_ranks else min(width, _ARGMAX_BLOCK)
    blocks = divide_up(width, block)
    grid = Grid.of_groups(team_size(divide_up(block, _ITEMS_PER_THREAD)), blocks, rows)
    sizes = {"stride": row_stride(logits), "width": width, "blocks": blocks, "block_size": block}
    first = Shader(
        "sampling.find_best", ("ulong" if holds_ranks else logits.dtype,), grid, reject_nan=reject_nan, **sizes
    )
    if blocks == 1:
        return first
    ranks = Spec.dense((rows, blocks), torch.int64, out.device)
    second = argmax(out, ranks, reject_nan)

    def run(out: Tensor, logits: Tensor) -> None:
        first(workspace := ranks.empty(), logits)
        second(out, workspace)

    return run


def sample(out: Spec, logits: Spec, seeds: Spec, *settings: Any) -> Launch:
    *optional, reject_nan = settings
    given = dict(zip(("temperature", "top_k", "top_p", "min_p", "penalty", "seen", "mask"), optional, strict=True))
    rows, vocabulary = logits.matrix().shape
    chunks = divide_up(vocabulary, _CHUNK_TOKENS)
    values = {
        "logits_stride": row_stride(logits),
        "seen_stride": row_stride(given["seen"]),
        "mask_stride": row_stride(given["mask"]),
        "vocabulary": vocabulary,
        "chunks": chunks,
        "reject_nan": reject_nan,
        "wide_top_k": is_wide(given["top_k"]),
        **{f"has_{name}": spec is not None for name, spec in given.items()},
    }
    summary = Spec.dense((rows, chunks, _CHUNK_WORDS), torch.int64, out.device)
    summarize = Shader("sampling.summarize_chunks", (logits.dtype,), Grid.of_threads(chunks, rows), **values)
    draw = Shader("sampling.draw_tokens", (logits.dtype,), Grid.of_groups(team_size(chunks), y=rows), **values)

    def run(out: Tensor, *tensors: Tensor | None) -> None:
        summarize(workspace := summary.empty(), *tensors[:3], *tensors[6:])  # all but the filters
        draw(out, workspace, *tensors)

    return run
