"""Whole models in bf16, in tokens per second. All contenders share one set of weights.

Decode speed is `batch * (new - 1) / (time for all new tokens - time for the first)`, so prefill is subtracted and
sampling is included. Prefill speed is the prompt's length over the time for the first token.
"""

import functools
import gc
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks import ceilings, timing
from benchmarks.isolation import Job, attempt
from benchmarks.options import Options
from benchmarks.peers import llama_cpp, transformers
from benchmarks.peers.lean import Lean
from benchmarks.report import OURS, Ratio, Row, quotient
from benchmarks.shapes import SHAPES, Shape
from torch_ferrum.runner import LLM

DTYPE = torch.bfloat16
EAGER, COMPILED, LEAN, CEILING, BEST_PEER = "transformers", "transformers-compiled", "lean", "ceiling", "best peer"
DEFAULT_MODELS = {"cuda": ["qwen3-0.6b", "llama-1b", "llama-8b"], "cpu": ["smollm2-360m"], "mps": ["llama-1b"]}
BATCHES = {"cuda": (1, 16, 64), "cpu": (1, 16), "mps": (1, 16)}
PREFILL = {"cuda": 2048, "cpu": 512, "mps": 512}

_GPU_TARGETS: dict[str, dict[str, float]] = {
    "qwen3-0.6b/decode-1": {LEAN: 2},
    "llama-1b/decode-1": {CEILING: 0.8, COMPILED: 3, LEAN: 1.25},
    "llama-8b/decode-1": {CEILING: 0.9},
    "llama-8b/decode-16": {llama_cpp.NAME: 2},
    "llama-8b/decode-64": {llama_cpp.NAME: 2},
    "llama-8b/prefill-2048": {CEILING: 0.7},
    "qwen3-30b-a3b/decode-1": {CEILING: 0.6},
    **{f"qwen3.5-{size}/{kind}": {COMPILED: 2} for size in ("0.8b", "9b") for kind in ("decode-1", "prefill-2048")},
    "qwen3.5-27b/decode-1": {CEILING: 0.8},
    "qwen3.5-35b-a3b/decode-1": {CEILING: 0.55},
}
_CPU_TARGETS: dict[str, dict[str, float]] = {
    "decode-1": {CEILING: 0.92, llama_cpp.NAME: 1, EAGER: 2.5},
    "decode-16": {BEST_PEER: 2, CEILING: 0.7},
    "prefill-512": {BEST_PEER: 2, CEILING: 0.7, EAGER: 1},
}

Generate = Callable[[list[list[int]], int], list[list[int]]]


@dataclass(frozen=True)
class Work:
    model: str
    batch: int
    prompt: int
    new: int

    @property
    def kind(self) -> str:
        return f"decode-{self.batch}" if self.new > 1 else f"prefill-{self.prompt}"

    @property
    def name(self) -> str:
        return f"{self.model}/{self.kind}"


def jobs(
    options: Options, models: Sequence[str], lengths: tuple[int, int], bench: llama_cpp.LlamaBench | None
) -> Iterator[Job]:
    kind = options.device.type
    for model in models or DEFAULT_MODELS[kind]:
        decodes = [Work(model, batch, *lengths) for batch in BATCHES[kind]]
        for work in decodes[:1] if options.prepare else [*decodes, replace(decodes[0], prompt=PREFILL[kind], new=1)]:
            yield Job(work.name, functools.partial(_measure, work, options, bench))


def engine_config(device: torch.device) -> dict[str, Any]:
    """Each round repeats the prompts, which must be computed every time."""
    return {"max_batch": max(BATCHES[device.type]), "reuse_prefixes": False}


_loaded: dict[str, LLM] = {}


def _load(model: str, device: torch.device) -> LLM:
    """Keeps one model at a time."""
    if model not in _loaded:
        _loaded.clear()
        torch.compiler.reset()
        gc.collect()
        load, source = (LLM.from_config, SHAPES[model].config()) if model in SHAPES else (LLM, model)
        _loaded[model] = load(source, device, DTYPE, **engine_config(device))
    return _loaded[model]


def greedy(llm: LLM) -> Generate:
    return lambda prompts, count: [result.token_ids for result in llm.generate(prompts, count, ignore_eos=True)]


def _measure(work: Work, options: Options, bench: llama_cpp.LlamaBench | None, row: Row) -> None:
    device, llm = options.device, _load(work.model, options.device)
    judge, shape = transformers.twin(llm), Shape.of(llm.config)
    prompts = torch.randint(shape.vocabulary, (work.batch, work.prompt)).tolist()

    peers: dict[str, Callable[[], Generate]] = {EAGER: lambda: functools.partial(transformers.generate, judge)}
    if work.batch == 1 and work.new > 1 and device.type == "cuda":
        peers[COMPILED] = lambda: functools.partial(transformers.generate, judge, compiled=True)
        if shape.experts[0] == 1 and not shape.recurrent_heads:
            peers[LEAN] = lambda: Lean(llm, judge.model.rotary_emb, work.prompt + work.new).generate
    elif work.new == 1 and device.type == "cuda" and shape.recurrent_heads:
        peers[COMPILED] = functools.partial(transformers.with_compiled_layers, judge)
    generators = {}
    for who, build in {OURS: lambda: greedy(llm), **options.chosen(peers, work.name)}.items():
        with attempt(row, who):
            generate = build()
            transformers.check_greedy(judge, prompts, generate(prompts, work.new), work.new)
            if who in (OURS, COMPILED):  # these capture on their first calls
                for count in (1, work.new):
                    generate(prompts, count)
            generators[who] = generate
    if shape.recurrent_heads and not importlib.util.find_spec("fla"):
        row.notes.append("transformers lacks flash-linear-attention")
    if options.prepare:
        row.notes.append(f"compiled {', '.join(generators)}")
        return

    time_generators(generators, prompts, work, functools.partial(_ceiling, work, shape, device), options, row)
    if bench:
        bench.measure(row, device, work.batch, work.prompt, work.new)
    on_gpu = _GPU_TARGETS.get(f"{_known_as(shape)}/{work.kind}", {})
    row.ratios = ratios(row.figures, on_gpu if device.type == "cuda" else _CPU_TARGETS[work.kind])


def _known_as(shape: Shape) -> str | None:
    """A real checkpoint has the targets of its shape."""
    return next((name for name, known in SHAPES.items() if known == shape), None)


def time_generators(
    generators: Mapping[str, Generate],
    prompts: list[list[int]],
    work: Work,
    ceiling: Callable[[], float],
    options: Options,
    row: Row,
) -> None:
    def fresh_ceiling() -> float:
        ceilings.forget()
        return ceiling()

    clocks: dict[tuple[str, int], Callable[[], float]] = {(CEILING, 1): fresh_ceiling}
    clocks |= {
        (who, count): functools.partial(
            timing.wall_seconds, functools.partial(generate, prompts, count), options.device
        )
        for who, generate in generators.items()
        for count in sorted({1, work.new})
    }
    row.unit, readings = "tokens/s", timing.in_turn(clocks, options.rounds)
    for who in generators:
        first, whole = readings[who, 1], readings[who, work.new]
        if work.new == 1:
            row.figures[who] = work.prompt / first
        elif whole > first:
            row.figures[who] = work.batch * (work.new - 1) / (whole - first)
        else:
            row.notes.append(f"{who}: the decode time is lost in noise")
    row.figures[CEILING] = readings[CEILING, 1]


def _ceiling(work: Work, shape: Shape, device: torch.device) -> float:
    """A step must read one token's weights once and do its multiplications. Caches and states are not counted."""
    tokens = work.batch if work.new > 1 else work.prompt
    keys = work.prompt + work.new / 2 if work.new > 1 else work.prompt / 2
    attention = 2 * shape.attention_layers * shape.heads * shape.head_size * keys
    operations = 2 * (tokens * (shape.layer_weights + attention) + work.batch * shape.head_weights)
    reading = (shape.layer_weights + shape.head_weights) * DTYPE.itemsize / ceilings.read_rate(device)
    return tokens / max(reading, operations / ceilings.matrix_rate(device, DTYPE))


def ratios(figures: Mapping[str, float], targets: Mapping[str, float]) -> list[Ratio]:
    others = {who: figure for who, figure in figures.items() if who != OURS}
    if BEST_PEER in targets:
        others[BEST_PEER] = max((figure for who, figure in others.items() if who != CEILING), default=0)
    found = {
        who: Ratio(f"x {who}", quotient(figures.get(OURS), others.get(who)), targets.get(who))
        for who in [*others, *targets]
    }
    if BEST_PEER in targets:  # either this target or the ceiling's will do, so only the nearer one is kept
        further = min((BEST_PEER, CEILING), key=lambda who: (found[who].value or 0) / targets[who])
        found[further] = replace(found[further], target=None)
    return list(found.values())
