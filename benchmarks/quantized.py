"""Quantized models from GGUF files: loading, tokens per second, and the divergence from exact arithmetic.

Speeds are measured as for `models`. The judge is transformers on the dequantized weights.
"""

import functools
import gc
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import ceilings, models, random_gguf, startup
from benchmarks.isolation import Job
from benchmarks.models import CEILING, Work
from benchmarks.options import Options
from benchmarks.peers import llama_cpp, transformers
from benchmarks.report import OURS, Ratio, Row, quotient
from benchmarks.shapes import SHAPES, Shape
from torch_ferrum.runner import LLM
from torch_ferrum.runner.loader import parameters

DEFAULT_MODELS = {
    "cuda": ["llama-1b:Q4_0", "llama-8b:Q4_0", "llama-8b:Q4_K", "llama-8b:Q8_0"],
    "cpu": ["llama-1b:Q4_0"],
    "mps": ["llama-1b:Q4_0"],
}
PEER = llama_cpp.NAME
_TARGETS: dict[str, dict[str, dict[str, float]]] = {
    "cuda": {"decode-1": {PEER: 2}, "decode-16": {PEER: 2.5}, "decode-64": {PEER: 2}, "prefill-2048": {PEER: 3}},
    "cpu": {"decode-1": {CEILING: 0.92, PEER: 1}, "decode-16": {PEER: 2}, "prefill-512": {PEER: 2}},
}


def jobs(
    options: Options,
    names: Sequence[str],
    lengths: tuple[int, int],
    bench: Path | None,
    text: Path | None,
    scratch: Path,
) -> Iterator[Job]:
    kind = options.device.type
    for name in names or DEFAULT_MODELS[kind]:
        label, file = Path(name).name.removesuffix(".gguf"), functools.partial(_file, name, scratch)
        yield Job(f"{label}/load", lambda row, file=file: _measure_loading(file(), options.device, row))  # type: ignore[misc]
        works = [Work(label, batch, *lengths) for batch in models.BATCHES[kind]]
        for work in [*works, Work(label, 1, models.PREFILL[kind], 1)]:
            yield Job(work.name, lambda row, file=file, work=work: _measure(file(), work, options, bench, row))  # type: ignore[misc]
        if bench and text:
            tools = llama_cpp.Perplexity(bench.parent, text, scratch)
            yield Job(f"{label}/divergence", functools.partial(_measure_divergence, Path(name), tools, options.device))


def _file(name: str, scratch: Path) -> Path:
    """A name like `llama-8b:Q4_0` stands for random weights."""
    shape, _, type_name = name.rpartition(":")
    if shape not in SHAPES:
        return Path(name)
    if not (path := scratch / f"{shape}-{type_name}.gguf").exists():
        random_gguf.write(SHAPES[shape], type_name, path)
    return path


_loaded: dict[Path, LLM] = {}
_judge = functools.cache(functools.partial(transformers.twin, dtype=torch.bfloat16))


def _unload() -> None:
    _loaded.clear()
    _judge.cache_clear()
    gc.collect()


def _load(file: Path, device: torch.device) -> LLM:
    """Keeps one model at a time."""
    if file not in _loaded:
        _unload()
        _loaded[file] = LLM(file, device, **models.engine_config(device))
    return _loaded[file]


def _measure_loading(file: Path, device: torch.device, row: Row) -> None:
    """The second load counts, so that the file is in the page cache and the kernels are compiled."""
    _load(file, device)
    _unload()
    start = time.perf_counter()
    startup.read_through(file)
    read = time.perf_counter()
    _load(file, device)
    row.unit, row.figures = "s", {OURS: time.perf_counter() - read, "reading": read - start}
    row.ratios.append(Ratio("x allowance", (2 * row.figures["reading"] + 2) / row.figures[OURS], 1))


def _measure(file: Path, work: Work, options: Options, bench: Path | None, row: Row) -> None:
    device, llm = options.device, _load(file, options.device)
    shape = Shape.of(llm.config)
    prompts, ours = torch.randint(shape.vocabulary, (work.batch, work.prompt)).tolist(), models.greedy(llm)
    transformers.check_greedy(_judge(llm), prompts, ours(prompts, work.new), work.new)
    stacks = sum(weight.nbytes for name, weight in parameters.stored_weights(llm._model) if ".experts." in name)
    idle_experts = stacks * (1 - shape.experts[1] / shape.experts[0])
    read = llm._model.weight_bytes - idle_experts - (0 if shape.tied else llm._model.embed_tokens.weight.nbytes)
    models.time_generators({OURS: ours}, prompts, work, lambda: ceilings.read_rate(device) / read, options, row)
    if work.kind != "decode-1":  # the only row that reading binds
        del row.figures[CEILING]
    if bench:
        llama_cpp.LlamaBench(bench, file).measure(row, device, work.batch, work.prompt, work.new)
    targets = _TARGETS.get(device.type, {}).get(work.kind, {})
    if device.type == "cuda" and "Q8_0" in work.model:
        targets = {CEILING: 0.85} if work.kind == "decode-1" else {}
    elif device.type == "cuda" and shape.experts[0] > 1 and work.kind != "decode-1":
        targets = {}
    row.ratios = models.ratios(row.figures, targets)


def _measure_divergence(file: Path, tools: llama_cpp.Perplexity, device: torch.device, row: Row) -> None:
    """Like llama.cpp, this counts the second half of each chunk."""
    llm, (theirs, chunks) = _load(file, device), tools.divergence(file)
    judge, divergences = transformers.twin(llm, torch.float32), []
    for ids in chunks:
        exact = judge(torch.tensor([ids], device=device)).logits[0, len(ids) // 2 : -1].log_softmax(-1)
        ours = llm.logits(ids)[len(ids) // 2 : -1].float().log_softmax(-1)
        divergences.append((exact.exp() * (exact - ours)).sum(-1))
    row.unit, row.figures = "micronats", {OURS: 1e6 * float(torch.cat(divergences).mean()), PEER: 1e6 * theirs}
    row.ratios.append(Ratio(f"x {PEER}", quotient(row.figures[PEER], row.figures[OURS]), 1))
