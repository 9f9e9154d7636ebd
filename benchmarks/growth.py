"""Whether a call's time and memory grow faster than its work: a prompt of 32,000 tokens, and 5,000 prompts at once.

Each is compared with a tenth of it, on a tiny model, so that the runner's own costs show.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.peers import transformers
from benchmarks.report import Ratio, Row
from benchmarks.shapes import SHAPES
from torch_ferrum.runner import LLM
from torch_ferrum.runner.engine.kv_cache import cache_bytes

SHAPE, FACTOR, NEW = SHAPES["tiny"], 10, 16
SLACK = 1.2


def jobs(options: Options) -> list[Job]:
    sizes = {"long-prompt": [(1, 3200), (1, 3200 * FACTOR)], "many-prompts": [(500, 32), (500 * FACTOR, 32)]}
    return [Job(f"growth/{name}", functools.partial(_measure, each, options)) for name, each in sizes.items()]


def _multiplications(prompts: int, length: int) -> float:
    tokens, per_key = length + NEW, 2 * SHAPE.layers * SHAPE.heads * SHAPE.head_size
    return prompts * (tokens * (SHAPE.layer_weights + per_key * tokens / 2) + NEW * SHAPE.head_weights)


def _peak_bytes(call: Callable[[], object], llm: LLM) -> int:
    """Beyond what was in use before."""
    if (device := llm.device).type == "cuda":
        memory = llm._engine.executor.memory
        torch.cuda.reset_peak_memory_stats(device)
        before, pages = torch.cuda.memory_allocated(device), memory.pages[None]
        call()
        uncounted = 0 if memory.moves else cache_bytes(llm._model, memory.pages[None] - pages)
        return torch.cuda.max_memory_allocated(device) - before + uncounted

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return peak() - before


def _measure(sizes: list[tuple[int, int]], options: Options, row: Row) -> None:
    config, device = SHAPE.config(), options.device
    config.max_position_embeddings = 2**15
    clocks, peaks = {}, []
    for count, length in sizes:
        llm = LLM.from_config(config, device, torch.float32, reuse_prefixes=False)
        prompts = torch.randint(SHAPE.vocabulary, (count, length)).tolist()
        llm.generate([[0]], 2)
        call = functools.partial(llm.generate, prompts, NEW, ignore_eos=True)
        peaks.append(_peak_bytes(call, llm))
        transformers.check_greedy(transformers.twin(llm), prompts, [result.token_ids for result in call()], NEW)
        clocks[f"{count} x {length}"] = functools.partial(timing.wall_seconds, call, device)
    row.unit, row.figures = "s", timing.in_turn(clocks, options.rounds, summary=min)
    (short, long), (less, more) = row.figures.values(), (_multiplications(*size) for size in sizes)
    row.notes = [f"peaks of {peaks[0] / 2**20:.1f} and {peaks[1] / 2**20:.1f} MiB"]
    row.ratios = [
        Ratio("growth of the time", long / short, SLACK * more / less, at_most=True),
        Ratio("of the memory", peaks[1] / max(peaks[0], 1), SLACK * FACTOR, at_most=True),
    ]
