"""Qwen3.5's prefix caching and multi-token prediction, against plain decoding of the same random weights in bf16.

The embedding, the head and the predictor's first matrix are set so that the model counts upwards, and so that the
predictor is right about 7 tokens in 10. All layers do their full work, and the engine is not told.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.models import DTYPE, greedy
from benchmarks.options import Options
from benchmarks.report import OURS, Ratio, Row
from benchmarks.shapes import SHAPES
from benchmarks.shortcuts import PLAIN
from torch_ferrum.runner import LLM
from torch_ferrum.runner.config import EngineConfig

MODELS = [name for name, shape in SHAPES.items() if shape.recurrent_heads]
FIRST_TURN, REPLY, FOLLOW_UP, NEW_TOKENS = 4000, 32, 20, 300
_LIMITS: dict[str, Any] = {"max_batch": 1, "kv_cache_tokens": 8192, "state_snapshots": 4}
_LOUDNESS = 1000
"""Of an embedding's elements. What the layers add to them changes no token."""


def jobs(options: Options, models: Sequence[str], layers: int | None) -> Iterator[Job]:
    load = functools.lru_cache(1)(lambda name: counting_model(name, layers, options.device))
    for name in models or ["qwen3.5-27b" if options.device.type == "cuda" else "qwen3.5-0.8b"]:
        for kind, measure in (("speculation", _time_speculation), ("second-turn", _time_second_turn)):
            yield Job(f"{name}/{kind}", functools.partial(measure, functools.partial(load, name), options))


@torch.no_grad()
def counting_model(name: str, layers: int | None, device: torch.device) -> LLM:
    """An embedding's first half tells the head the next token. The predictor reads the second, which may be wrong."""
    shape = SHAPES[name]._replace(tied=False, layers=layers or SHAPES[name].layers)
    (config := shape.config()).mtp_num_hidden_layers = 1
    llm = LLM.from_config(config, device, DTYPE, speculate=True, **_LIMITS)
    model: Any = llm._model
    predictor: Any = llm._engine._draft
    half, generator = shape.hidden // 2, torch.Generator().manual_seed(0)
    is_wrong = torch.rand(shape.vocabulary // 10 + 1, 10, generator=generator).argsort(1).flatten() >= 7
    ids = torch.arange(shape.vocabulary)
    table, head = model.embed_tokens.weight, model.lm_head.weight
    for rows in table.split(2**14):
        rows[:, :half] = F.normalize(rows[:, :half]) * _LOUDNESS * half**0.5
    for part, wrong in zip(ids.split(2**14), is_wrong[: len(ids)].split(2**14), strict=True):
        table[part, half:] = table[part - 2 * wrong, :half]
        head[part] = F.pad(table[part - 1, :half], (0, half)) / (_LOUDNESS * half)
    predictor.fc.weight.zero_()[:half, half : 2 * half].fill_diagonal_(_LOUDNESS)
    for norm in (model.norm, predictor.norm, predictor.pre_fc_norm_embedding):
        norm.weight.fill_(1)
    return llm


def _without_drafts(llm: LLM, **limits: Any) -> LLM:
    """Shares the weights."""
    other = copy.copy(llm)
    other._start(llm.config, llm._model, EngineConfig(**_LIMITS, **limits), frozenset(), llm._tokenizer)
    return other


def _time_speculation(load: Callable[[], LLM], options: Options, row: Row) -> None:
    """As in `models`, the time for the first token is subtracted."""
    prompt, clocks = list(range(100)), {}
    for who, llm in {OURS: load(), PLAIN: _without_drafts(load())}.items():
        if greedy(llm)([prompt], NEW_TOKENS) != [list(range(100, 100 + NEW_TOKENS))]:
            raise AssertionError(f"{who} does not count upwards")
        for count in (1, NEW_TOKENS):
            run = functools.partial(greedy(llm), [prompt], count)
            run()
            clocks[who, count] = functools.partial(timing.wall_seconds, run, options.device)
    seconds = timing.in_turn(clocks, options.rounds)
    row.unit = "tokens/s"
    row.figures = {who: (NEW_TOKENS - 1) / (seconds[who, NEW_TOKENS] - seconds[who, 1]) for who in (OURS, PLAIN)}
    row.ratios = [Ratio(f"x {PLAIN}", row.figures[OURS] / row.figures[PLAIN], 1.7)]


def _time_second_turn(load: Callable[[], LLM], options: Options, row: Row) -> None:
    """Each round has the same first turn and reply, and a new follow-up."""
    first = torch.randint(200, (FIRST_TURN,)).tolist()

    def second_turn(llm: LLM, earlier: list[int]) -> None:
        greedy(llm)([earlier + torch.randint(200, (FOLLOW_UP,)).tolist()], 1)

    clocks = {}
    for who, reuses in ((OURS, True), (PLAIN, False)):
        llm = _without_drafts(load(), reuse_prefixes=reuses)
        run = functools.partial(second_turn, llm, first + greedy(llm)([first], REPLY)[0])
        run()
        clocks[who] = functools.partial(timing.wall_seconds, run, options.device)
    row.unit, row.figures = "s", timing.in_turn(clocks, options.rounds)
    row.ratios = [Ratio(f"x {PLAIN}", row.figures[PLAIN] / row.figures[OURS], 10)]
