"""How the CPU kernels speed up with threads, beside the peer and the ceiling that binds them."""

import functools
import itertools

import torch

from benchmarks import ceilings, kernels
from benchmarks.cases import attention, gemm, rowwise
from benchmarks.cases.case import Case
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.report import OURS, Ratio, Row, quotient


def jobs(options: Options) -> list[Job]:
    cpu, most = options.device, torch.get_num_threads()
    cases = [
        *(gemm.product("gemm", cpu, torch.bfloat16, rows, 4096, 4096, None) for rows in (1, 16, 512)),
        attention.prefill(attention.PREFILL, cpu, 1024, attention.LLAMA),
        attention.decode(attention.DECODE, cpu, 1, 8192, attention.LLAMA),
        next(rowwise.streaming(cpu, 2048, 4096)),
    ]
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    alone: dict[str, dict[str, float]] = {}
    return [
        Job(f"{case.name}@{threads}", functools.partial(_measure, case, options, threads, alone))
        for case, threads in itertools.product(cases, counts)
    ]


def _measure(case: Case, options: Options, threads: int, alone: dict[str, dict[str, float]], row: Row) -> None:
    torch.set_num_threads(threads)
    kernels.measure(case, options, row)
    row.speedup = None
    times = {**row.figures, "read ceiling": 1 / ceilings.read_rate(options.device)}
    if threads == 1:
        alone[case.name] = times
    elif OURS in times:
        base = alone.get(case.name, {})
        row.ratios += [Ratio(f"{who} over one thread", quotient(base.get(who), value)) for who, value in times.items()]
