"""What log-probabilities, scoring, penalties and a JSON schema cost, against the same work without them."""

import functools
import itertools
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import transformers
from tokenizers import Tokenizer

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.latency import CPU_MODELS, GPU_MODELS
from benchmarks.models import DTYPE
from benchmarks.options import Options
from benchmarks.report import OURS, Ratio, Row
from benchmarks.shapes import SHAPES
from benchmarks.shortcuts import PLAIN
from torch_ferrum.runner import LLM

PROMPT_TOKENS, NEW_TOKENS, SCORED_TOKENS = 128, 128, 8192


def _people(**text_limits: int) -> dict[str, Any]:
    """A schema that is too long to end within the new tokens."""
    text = {"type": "string", **text_limits}
    fields = {
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "name": text,
        "tags": {"type": "array", "items": text, "maxItems": 3},
    }
    person = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return {"type": "array", "items": person, "minItems": 12}


DECODING: dict[str, tuple[dict[str, Any], dict[int, float | None]]] = {
    "logprobs-0": ({"logprobs": 0}, {1: 0.97, 64: 0.97}),
    "logprobs-5": ({"logprobs": 5}, {1: 0.97, 64: 0.97}),
    "penalties": ({"presence_penalty": 0.5, "frequency_penalty": 0.5}, {64: None}),
    "json-schema": ({"json_schema": _people()}, {1: None, 64: 0.9}),
    # Random weights seldom end a string. A limit makes them pass through the structure, and is the costliest to mask.
    "json-schema-short-strings": ({"json_schema": _people(maxLength=20)}, {64: 0.9}),
}
"""The options of each row, and its target at each batch size."""


def jobs(options: Options, models: Sequence[str], tokenizer: str) -> Iterator[Job]:
    @functools.lru_cache(1)
    def load(model: str) -> LLM:
        config = SHAPES[model].config()
        config.eos_token_id, text = 0, _tokenizer_of_size(tokenizer, config.vocab_size)
        return LLM.from_config(config, options.device, DTYPE, tokenizer=text, reuse_prefixes=False)

    def decode(model: str, batch: int, settings: Mapping[str, Any], target: float | None, row: Row) -> None:
        _time_decoding(load(model), batch, settings, options, row)
        _judge(row, target if options.device.type == "cuda" else None)

    def score(model: str, row: Row) -> None:
        _time_scoring(load(model), SHAPES[model].head_weights / SHAPES[model].layer_weights, options, row)
        _judge(row, 0.9)

    for model in models or (CPU_MODELS if options.device.type == "cpu" else GPU_MODELS):
        for name, (settings, targets) in DECODING.items():
            for batch, target in targets.items():
                yield Job(f"{model}/{name}/batch-{batch}", functools.partial(decode, model, batch, settings, target))
        yield Job(f"{model}/score", functools.partial(score, model))


def _tokenizer_of_size(name: str, size: int) -> Any:
    """A real vocabulary, cut short or filled up with pairs of its tokens. The time of a mask grows with it."""
    fields = json.loads(transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    model, draw = fields["model"], random.Random(0)
    tokens = dict.fromkeys(sorted(model["vocab"], key=model["vocab"].get)[:size])
    common = [*itertools.islice(tokens, len(fields["added_tokens"]), 4000)]
    while len(tokens) < size:
        tokens[draw.choice(common) + draw.choice(common)] = None
    model["vocab"] = {token: index for index, token in enumerate(tokens)}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= tokens.keys()]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(fields)))


def _prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(llm.config.vocab_size), k=length) for _ in range(count)]


def _seconds(runs: Mapping[Any, Callable[[], object]], options: Options) -> dict[Any, float]:
    for run in [*runs.values()] * 2:  # to compile and capture
        run()
    clocks = {who: functools.partial(timing.wall_seconds, run, options.device) for who, run in runs.items()}
    return timing.in_turn(clocks, options.rounds)


def _time_decoding(llm: LLM, batch: int, settings: Mapping[str, Any], options: Options, row: Row) -> None:
    """Sampled, so that each request takes its own way through a schema. The time for the first token is subtracted."""
    prompts, common = _prompts(llm, batch, PROMPT_TOKENS), {"temperature": 1, "seed": range(batch), "ignore_eos": True}

    def run(count: int, own: Mapping[str, Any]) -> None:
        assert all(len(each.token_ids) == count for each in llm.generate(prompts, count, **common, **own))

    contenders = {OURS: settings, PLAIN: {}}
    runs = {(who, n): functools.partial(run, n, own) for who, own in contenders.items() for n in (1, NEW_TOKENS)}
    seconds = _seconds(runs, options)
    row.figures = {who: batch * (NEW_TOKENS - 1) / (seconds[who, NEW_TOKENS] - seconds[who, 1]) for who in contenders}


def _time_scoring(llm: LLM, head_share: float, options: Options, row: Row) -> None:
    """Prefill needs the head for one token only, so its time is scaled by the head's share of the weights."""
    texts = _prompts(llm, 4, SCORED_TOKENS // 4)
    score = functools.partial(llm.score, [text[:1] for text in texts], [text[1:] for text in texts])
    seconds = _seconds({OURS: score, PLAIN: functools.partial(llm.generate, texts, 1)}, options)
    row.figures = {OURS: SCORED_TOKENS / seconds[OURS], PLAIN: SCORED_TOKENS / seconds[PLAIN] / (1 + head_share)}
    row.notes = [f"prefill without the head {SCORED_TOKENS / seconds[PLAIN]:,.0f}"]


def _judge(row: Row, target: float | None) -> None:
    row.unit, row.ratios = "tokens/s", [Ratio(f"x {PLAIN}", row.figures[OURS] / row.figures[PLAIN], target)]
