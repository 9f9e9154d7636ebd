"""Batch invariance: whether one prompt gets one answer under random load, and where the mode's time goes.

`answers` has a trained model in bf16 continue one prompt greedily, many times, among other requests of random lengths
and in calls of random sizes. Answers count as equal if their tokens and log-probabilities are. `profile` times the
products and the attention of one layer in both modes. `engines --batch-invariant` times whole engines.
"""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torch_ferrum as ferrum
from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.models import DTYPE
from benchmarks.options import Options
from benchmarks.report import Ratio, Row
from benchmarks.shapes import SHAPES, Shape
from torch_ferrum.runner import LLM
from torch_ferrum.runner.results import Completion
from torch_ferrum.testing import Draw
from torch_ferrum.testing.cases import paged

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_TOKENS = [{"role": "user", "content": "Tell me about Richard Feynman."}], 32
MODES = {"ordinary": False, "invariant": True}
_CALL_SIZES = (1, 2, 3, 5, 10, 20, 40, 60)
_LIMITS: dict[str, Any] = {"max_batch": 64, "chunk_tokens": 128, "kv_cache_tokens": 2048}
_BATCHES = {
    "decode-1": [(1, 192)],
    "decode-1-at-4096": [(1, 4096)],
    "decode-16": [(1, 512)] * 16,
    "decode-64": [(1, 512)] * 64,
    "prefill-2048": [(2048, 2048)],
}
"""The new tokens and the length of each sequence."""


def jobs(options: Options, model: str, samples: int, shape: str | None) -> Iterator[Job]:
    for mode in MODES:
        yield Job(f"answers/{mode}", functools.partial(_count_answers, model, mode, samples, options))
    sizes = SHAPES[shape or ("llama-8b" if options.device.type == "cuda" else "smollm2-360m")]
    for name, batch in _BATCHES.items():
        for part, build in (("products", _products), ("attention", _attention)):
            layers = functools.partial(build, sizes, batch, options.device)
            yield Job(f"profile/{name}/{part}", functools.partial(_profile, layers, options))


def _count_answers(model: str, mode: str, samples: int, options: Options, row: Row) -> None:
    """The KV cache is small enough for preemption."""
    llm = LLM(model, options.device, DTYPE, batch_invariant=MODES[mode], **_LIMITS)
    draw, prompt, results = random.Random(0), llm.encode(PROMPT), list[Completion]()
    while len(results) < samples:
        count = min(draw.choice(_CALL_SIZES), samples - len(results))
        lengths = [int(draw.lognormvariate(3, 1.2)) % 600 + 1 for _ in range(draw.randint(0, count // 4 + 1))]
        others = [prompt[: draw.randint(0, len(prompt))] + draw.choices(range(10, 2000), k=each) for each in lengths]
        call = [(prompt, NEW_TOKENS)] * count + [(other, draw.randint(1, NEW_TOKENS)) for other in others]
        draw.shuffle(call)
        prompts, counts = [own for own, _ in call], [new for _, new in call]
        outcomes = llm.generate(prompts, counts, logprobs=0, ignore_eos=True)
        results += [outcome for own, outcome in zip(prompts, outcomes, strict=True) if own is prompt]
    answers = {(*result.token_ids, *(result.logprobs or ())) for result in results}
    row.unit = f"distinct among {samples}"
    row.figures = {"answers": len(answers), "texts": len({tuple(result.token_ids) for result in results})}
    is_scored_alike = llm.score([prompt], [results[0].token_ids]) == [results[0].logprobs]
    row.notes.append(f"score gives {'the same' if is_scored_alike else 'other'} log-probabilities")
    row.ratios = [Ratio("answers", len(answers), 1, at_most=True)] if MODES[mode] else []


def _copies(device: torch.device, size: int) -> int:
    """Of a layer of this many bytes, so that none is still in the cache when its turn comes again."""
    return min(timing.cold_bytes(device) // size + 2, 32)


def _products(shape: Shape, batch: list[tuple[int, int]], device: torch.device) -> tuple[timing.Run, int]:
    def drawn(*sizes: int) -> torch.Tensor:
        return torch.empty(sizes, dtype=DTYPE, device=device).uniform_(-0.02, 0.02)

    count = _copies(device, sum(n * k for n, k in shape.projections) * DTYPE.itemsize)
    layers = [[drawn(*sizes) for sizes in shape.projections] for _ in range(count)]
    start, gain = drawn(sum(tokens for tokens, _ in batch), shape.hidden), drawn(shape.hidden) + 1
    gemm = functools.partial(ferrum.gemm, constant_weight=True)

    def run() -> None:
        x = start
        for qkv, output, gate_up, down in layers:
            x = gemm(gemm(x, qkv, norm_weight=gain)[:, : output.shape[1]], output, residual=x)
            x = gemm(gemm(x, gate_up, activation="silu", gated=True, norm_weight=gain), down, residual=x)

    return run, count


def _attention(shape: Shape, batch: list[tuple[int, int]], device: torch.device) -> tuple[timing.Run, int]:
    sizes, decodes = (shape.heads, shape.kv_heads, shape.head_size), batch[0][0] == 1
    if decodes:
        arguments = paged.decoded(Draw(DTYPE), [length for _, length in batch], *sizes, order=paged.HEAD_MAJOR)
    else:
        arguments = paged.paged(Draw(DTYPE), batch, *sizes, order=paged.HEAD_MAJOR)
    count = min(_copies(device, 2 * arguments["k_cache"].nbytes), 8) if decodes else 2
    layers = [{name: value.to(device, copy=True) for name, value in arguments.items()} for _ in range(count)]
    op = ferrum.decode_attention if decodes else ferrum.paged_attention
    return lambda: [op(**layer) for layer in layers], count


def _profile(build: Callable[[], tuple[timing.Run, int]], options: Options, row: Row) -> None:
    (run, layers), clocks = build(), {}
    for mode, enabled in MODES.items():
        with ferrum.batch_invariant(enabled):
            replay = ferrum.capture(run, device=options.device).replay
        clocks[mode] = functools.partial(timing.warm_seconds, replay, options.device)
    seconds = timing.in_turn(clocks, options.rounds, summary=min)
    row.unit, row.figures = "us a layer", {mode: 1e6 * each / layers for mode, each in seconds.items()}
    row.ratios = [Ratio("time x ordinary", seconds["invariant"] / seconds["ordinary"])]
