"""Whole engines, ferrum beside vLLM, on the same files of random weights: throughput in tokens per second.

Each engine runs each model in a process of its own, with its default settings and a KV cache of 100,000 tokens. As many
models as fit on the device load at once, in the order given; then the engines take turns. Every call gets new prompts.

The first pass of a workload is greedy and does not count. Its tokens are ranked by the logits of ferrum's prefill of
the same text, which compares ferrum with the peer, and its own decoding with its prefill. A workload that takes seconds
is then timed once, and a shorter one up to --rounds times.

--batch-invariant adds each engine's batch-invariant mode, as the peers ferrum-invariant and vllm-invariant.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from benchmarks import timing
from benchmarks.cases.case import WrongOutput
from benchmarks.engines import ours
from benchmarks.engines.fleet import Fleet
from benchmarks.engines.remote import Remote
from benchmarks.engines.workloads import WORKLOADS, Requests
from benchmarks.isolation import Job, attempt
from benchmarks.options import Options
from benchmarks.peers import vllm
from benchmarks.published import PublishedCheckpoint
from benchmarks.random_safetensors import Checkpoint
from benchmarks.report import OURS, Ratio, Row, number, quotient

GPU_MODELS = ("llama-8b", "qwen3-30b-a3b:GPTQ", "llama-8b:GPTQ", "llama-8b:FP8", "qwen3-0.6b")
_TARGETS: dict[str, tuple[float | None, ...]] = {
    "mixed": (1.3, 1.7, 1.5, 1.4, 2),
    "shared-prefix": (2.5, 2.5, None, None, 3),
    "prefill-2048": (1.15, 1.5, 1.2, 1.2, 2),
    "prefill-16384": (1.1, 1.2, 1.15, 1.15, 1.25),
    "decode-1": (None, None, None, 1.7, None),
    "decode-16": (None, 2, 2, 1.5, None),
    "decode-64": (None, 2, 2, 1.5, None),
    "decode-256": (None, 1.5, 1.25, 1.3, None),
}
"""Over vLLM's speed, for each of `GPU_MODELS`."""
_TARGET_WITH_FP8_ACTIVATIONS = {"llama-8b:GPTQ/mixed": 2}

CHECKED_REQUESTS = 4
PLAUSIBLE_SHARE = 0.02
"""Nine tokens in ten must rank in this best share of the vocabulary. Random weights amplify rounding, so the very best
token often differs, above all beside a peer that rounds activations to FP8. A wrong token ranks anywhere."""


def jobs(options: Options, names: Sequence[str], fleet: Fleet, batch_invariant: bool = False) -> Iterator[Job]:
    peers: dict[str, object] = {**vllm.offer(options.device)}
    if batch_invariant:
        peers |= {vllm.INVARIANT: vllm.Engine(options.device, batch_invariant=True)} if peers else {}
        peers[ours.INVARIANT] = ours.Engine(options.device, fleet.settings | {"batch_invariant": True})
    for name in names or (GPU_MODELS if options.device.type == "cuda" else ["smollm2-135m"]):
        checkpoint = PublishedCheckpoint.named(name)
        if chosen := [workload for workload in WORKLOADS if options.wants(f"{name}/{workload}")]:
            fleet.add(checkpoint, options.chosen(peers, name))
            yield Job(f"{name}/load", functools.partial(fleet.report_loading, checkpoint))
            for workload in [] if options.prepare else chosen:
                yield Job(f"{name}/{workload}", functools.partial(_measure, checkpoint, workload, fleet, options))


def _measure(checkpoint: Checkpoint, name: str, fleet: Fleet, options: Options, row: Row) -> None:
    workload, engines, vocabulary = WORKLOADS[name], fleet.engines(checkpoint), checkpoint.shape.vocabulary

    def clock(who: str, first_tokens: bool) -> Iterator[float]:
        """Each engine gets the same series of prompts, and none twice. After a failure the readings are NaN."""
        with attempt(row, who):
            for turn in itertools.count():
                requests = workload.requests(vocabulary, f"{name} {first_tokens} {turn}")
                yield _generate(engines[who], requests.first_tokens() if first_tokens else requests)[1]
        yield from itertools.repeat(math.nan)

    requests = workload.requests(vocabulary, name)._replace(temperature=0)
    for who, engine in engines.items():
        with attempt(row, who):
            answers, seconds = _generate(engine, requests)
            row.notes.append(f"{who}'s first pass {number(seconds)} s")
            if workload.temperature:  # sampling has kernels and graphs of its own
                _generate(engine, workload.requests(vocabulary, "warm-up"))
            if OURS in engines:
                with attempt(row, f"{who}'s tokens"):
                    row.notes[-1] += f", {_check(engines[OURS], requests, answers, vocabulary)}"

    working, parts = [who for who in engines if who not in row.errors], {False, workload.without_prefill}
    clocks = {(who, part): clock(who, part).__next__ for who in working for part in parts}
    readings = timing.in_turn(clocks, options.rounds, least=1)
    for who in working:
        if (seconds := readings[who, False] - readings.get((who, True), 0)) > 0:
            row.figures[who] = workload.counted_tokens / seconds
        elif who not in row.errors:
            row.notes.append(f"{who}: the decode time is lost in noise")
    speedup = quotient(row.figures.get(OURS), row.figures.get(vllm.NAME))
    row.unit, row.ratios = "tokens/s", [Ratio(f"x {vllm.NAME}", speedup, _target(checkpoint.name, name, fleet))]
    if ours.INVARIANT in engines:
        row.ratios += _invariant_ratios(row.figures, name, fleet)


def _invariant_ratios(figures: dict[str, float], workload: str, fleet: Fleet) -> list[Ratio]:
    targets = {OURS: 1 / 1.1, vllm.NAME: 1} if fleet.device.type == "cuda" else {OURS: 1 / 1.03}
    targets = targets if workload in ("mixed", "decode-1") else {}
    return [
        Ratio(f"{ours.INVARIANT} x {who}", quotient(figures.get(ours.INVARIANT), figure), targets.get(who))
        for who, figure in figures.items()
        if who != ours.INVARIANT
    ]


def _generate(engine: Remote, requests: Requests) -> tuple[list[list[int]], float]:
    """The answers, and the seconds that all of the requests' counts would take at their rate."""
    (answers, seconds), stops = engine.call("generate", requests), set(requests.stop_token_ids)
    for answer, count in zip(answers, requests.counts, strict=True):
        if len(answer) != next((at for at, token in enumerate(answer[:count], 1) if token in stops), count):
            raise WrongOutput("not the number of tokens asked for")
    return answers, seconds * sum(requests.counts) / sum(map(len, answers))


def _check(judge: Remote, requests: Requests, answers: list[list[int]], vocabulary: int) -> str:
    """Judges each token of some requests, given those before it."""
    pairs = list(zip(requests.prompts, answers, strict=True))[:: -math.ceil(len(answers) / CHECKED_REQUESTS)]
    ranks = sorted(rank for pair in pairs for rank in judge.call("ranks", *pair)[0])
    if (rank := ranks[len(ranks) * 9 // 10]) > PLAUSIBLE_SHARE * vocabulary:
        raise WrongOutput(f"a tenth of {len(ranks)} tokens have {rank} or more above them in {OURS}'s prefill")
    return f"{ranks.count(0)} of {len(ranks)} tokens best, worst rank {ranks[-1] + 1}"


def _target(model: str, workload: str, fleet: Fleet) -> float | None:
    if fleet.device.type != "cuda":
        return None
    if model not in GPU_MODELS or workload not in _TARGETS:
        return 1.2 if workload == "mixed" else None
    raised = _TARGET_WITH_FP8_ACTIVATIONS if fleet.settings.get("activations") == "fp8" else {}
    return raised.get(f"{model}/{workload}", _TARGETS[workload][GPU_MODELS.index(model)])
