"""How the CPU kernels speed up with threads, beside the read ceiling and, with all threads, the peer.

Ours is replayed from a capture, as in the runner. `busy-core` generates while another program takes a core.
"""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch

from benchmarks import ceilings, kernels, models, timing
from benchmarks.cases import attention, gemm, rowwise
from benchmarks.cases.case import Case
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.peers import transformers
from benchmarks.report import OURS, Ratio, Row, quotient
from benchmarks.shapes import SHAPES
from torch_ferrum.runner import LLM

PROMPT_TOKENS, NEW_TOKENS = 64, 32


def jobs(options: Options) -> list[Job]:
    cpu, most = options.device, torch.get_num_threads()
    weights = [(4096, 4096), (960, 960)]
    cases = [
        *(gemm.product("gemm", cpu, torch.bfloat16, rows, *size, None) for rows in (1, 16, 512) for size in weights),
        attention.prefill(attention.PREFILL, cpu, 512, attention.LLAMA),
        *(attention.decode(attention.DECODE, cpu, 1, context, attention.LLAMA) for context in (256, 8192)),
        next(rowwise.streaming(cpu, 1024, 4096)),
    ]
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    found = [Job(case.name, functools.partial(_measure, case, options, counts)) for case in cases]
    return [
        Job("ceiling/memory", functools.partial(_read, cpu, counts)),
        *found,
        Job("busy-core", functools.partial(_beside_busy_core, options)),
    ]


def _beside_busy_core(options: Options, row: Row) -> None:
    """The mean counts, as the waits come now and then."""
    llm = LLM.from_config(SHAPES["smollm2-135m"].config(), options.device, torch.bfloat16, reuse_prefixes=False)
    prompts, most, generate = [list(range(PROMPT_TOKENS))], torch.get_num_threads(), models.greedy(llm)

    def tokens_per_second() -> float:
        clock = functools.partial(timing.wall_seconds, lambda: generate(prompts, NEW_TOKENS), options.device)
        return NEW_TOKENS / timing.in_turn({OURS: clock}, 10 * options.rounds, summary=statistics.mean)[OURS]

    transformers.check_greedy(transformers.twin(llm), prompts, generate(prompts, NEW_TOKENS), NEW_TOKENS)
    idle = _with_threads([1, most], tokens_per_second)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            busy = tokens_per_second()
        finally:
            other.kill()
    row.unit, row.figures = (
        "tokens/s",
        {**{f"idle@{count}": rate for count, rate in idle.items()}, f"busy@{most}": busy},
    )
    row.ratios = [Ratio("x idle", busy / idle[most], 0.9 * (most - 1) / most)]


def _with_threads(counts: list[int], figure: Callable[[], float]) -> dict[int, float]:
    figures = {}
    for count in counts:
        torch.set_num_threads(count)
        figures[count] = figure()
    return figures


def _read(device: torch.device, counts: list[int], row: Row) -> None:
    rates = _with_threads(counts, lambda: ceilings.read_rate(device) / 1e9)
    row.unit, row.figures = "GB/s", {f"read@{count}": rate for count, rate in rates.items()}
    row.ratios.append(Ratio("x one thread", rates[counts[-1]] / rates[1]))


def _measure(case: Case, options: Options, counts: list[int], row: Row) -> None:
    trial = kernels.Trial(case, options.device, row)
    trial.enter(OURS, case.ours, captured=True)
    for who, peer in options.chosen(case.peers, case.name).items():
        trial.enter(who, peer, captured=False)

    def microseconds(who: str) -> float:
        return timing.in_turn({who: trial.clocks[who]}, options.rounds)[who] * 1e6

    ours = _with_threads(counts, lambda: microseconds(OURS))
    peers, most = {who: microseconds(who) for who in trial.clocks if who != OURS}, counts[-1]
    row.unit, row.figures = "us", {f"{OURS}@{count}": time for count, time in ours.items()}
    row.figures |= {f"{who}@{most}": time for who, time in peers.items()}
    row.notes.append(trial.share_of_ceiling(ours[most] / 1e6))
    row.ratios = [
        Ratio(f"x {who}", quotient(time, ours[most])) for who, time in {"one thread": ours[1], **peers}.items()
    ]
