"""The time to the first token and between tokens, while requests of mixed lengths arrive at a steady mean rate.

The rate is a share of what the model finishes when all requests come at once. A request's clock starts when it is due.
"""

import functools
import itertools
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence

import numpy

from benchmarks.isolation import Job
from benchmarks.models import DTYPE
from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.shapes import SHAPES
from torch_ferrum.runner import LLM, SamplingParams
from torch_ferrum.runner.engine.request import Request

GPU_MODELS, CPU_MODELS = ("qwen3-0.6b", "llama-8b"), ("tiny",)
LOADS = (0.3, 0.7)
REQUESTS = 200


def jobs(options: Options, models: Sequence[str]) -> Iterator[Job]:
    @functools.lru_cache(1)
    def load(model: str) -> tuple[LLM, float]:
        llm = LLM.from_config(SHAPES[model].config(), options.device, DTYPE, reuse_prefixes=False)
        llm.warm_up()
        return llm, requests_per_second(llm)

    def measure(model: str, share: float, row: Row) -> None:
        llm, most = load(model)
        row.unit, row.figures = "ms", latencies(llm, share * most)
        row.notes = [f"{share * most:.3g} requests/s"]

    for model in models or (CPU_MODELS if options.device.type == "cpu" else GPU_MODELS):
        for share in LOADS:
            yield Job(f"latency/{model}/{share:.0%}", functools.partial(measure, model, share))


def _requests(llm: LLM) -> list[Request]:
    """Log-normal lengths, of about 500 prompt tokens and 160 new ones."""
    draw, requests = random.Random(1), []
    for _ in range(REQUESTS):
        length = min(int(draw.lognormvariate(5.8, 0.9)) + 4, 4000, llm.context_length // 2)
        new = min(int(draw.lognormvariate(4.9, 0.7)) + 2, 600, llm.context_length // 2)
        requests.append(Request(draw.choices(range(llm.config.vocab_size), k=length), length + new, SamplingParams()))
    return requests


def requests_per_second(llm: LLM) -> float:
    requests, start = _requests(llm), time.perf_counter()
    llm.generate(
        [each.tokens for each in requests], [each.max_length - each.length for each in requests], ignore_eos=True
    )
    return len(requests) / (time.perf_counter() - start)


def latencies(llm: LLM, rate: float) -> dict[str, float]:
    """In milliseconds. Tokens that come together have no time between them."""
    engine, requests, draw = llm._engine, _requests(llm), random.Random(2)
    first: list[float] = []
    between: list[float] = []
    arrivals = itertools.accumulate((draw.expovariate(rate) for _ in requests[1:]), initial=time.perf_counter())
    latest = dict(zip(requests, arrivals, strict=True))
    coming, running = deque(requests), 0
    while coming or running:
        if not running:
            time.sleep(max(latest[coming[0]] - time.perf_counter(), 0))
        while coming and latest[coming[0]] <= time.perf_counter():
            engine.add([coming.popleft()])
            running += 1
        output, now = engine.step(), time.perf_counter()
        running -= len(output.finished)
        for request, tokens in output.tokens.items():
            is_first = len(request.tokens) - len(tokens) == request.prompt_length
            (first if is_first else between).append(now - latest[request])
            between += [0.0] * (len(tokens) - 1)
            latest[request] = now
    times = {"first token": first, "between tokens": between}
    return {f"{name} p{p}": 1e3 * float(numpy.percentile(each, p)) for name, each in times.items() for p in (50, 99)}
