"""Speculative decoding and prefix caching, against plain decoding of the same model in bf16.

The `forced` rows take random weights in a model's shape, with the embedding and the head set so that it counts upwards.
Their prompts hold that count with more or fewer mistakes, and so decide which drafts are right. The engine is not told.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.models import DTYPE, greedy
from benchmarks.options import Options
from benchmarks.peers import transformers
from benchmarks.report import OURS, Ratio, Row
from benchmarks.shapes import SHAPES
from torch_ferrum.runner import LLM
from torch_ferrum.runner.config import EngineConfig

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PLAIN, NEW_TOKENS, PREFIX_TOKENS = "plain", 128, 2000

_LETTER = (
    "Dear neighbours, the libary on Mill Street will be closed from the third to the ninth of March while the roof is "
    "repaired. Books that are due in that week can be returned untill the end of the month without a fine. The reading "
    "group will meet in the town hall insted, at the usual time. If you have reserved a book, we will keep it for you "
    "and send a mesage when you can collect it. We are sorry for the trouble, and hope to see you again soon."
)
_CODE = """def summarize(rows):
    total = 0
    largest = None
    for row in rows:
        if row["amount"] is None:
            continue
        total += row["amount"]
        if largest is None or row["amount"] > largest:
            largest = row["amount"]
    return {"total": total, "largest": largest, "count": len(rows)}"""
PROMPTS = {
    "rewrite/letter": f"Rewrite this text with the spelling mistakes corrected, and change nothing else:\n\n{_LETTER}",
    "rewrite/code": f"Rewrite this function with `rows` renamed to `records`:\n\n```python\n{_CODE}\n```",
    "free/story": "Write a story about a lighthouse keeper.",
    "free/explain": "Explain in detail how vaccines work.",
    "free/advice": "What should I think about before I adopt a dog?",
}
PATTERNS = {"rewrite/copy": 999, "rewrite/edit": 12, "free/misled": 3, "free/useless": 2, "free/unmatched": 1}
"""One in so many of the tokens that a forced prompt foretells is wrong."""
_TARGETS, _GPU_TARGETS = {"rewrite": 2, "free": 0.95}, {"rewrite": 2.5, "free": 0.97}
_LIMITS: dict[str, Any] = {"max_batch": 1, "kv_cache_tokens": 1024, "reuse_prefixes": False}
_LOUDNESS = 1000
"""Of an embedding's elements. What the layers add to them changes no token."""


def jobs(options: Options, model: str, draft: str | None, shape: str | None = None) -> Iterator[Job]:
    @functools.cache
    def load(**settings: Any) -> LLM:
        return LLM(model, options.device, DTYPE, **{"reuse_prefixes": False, **settings})

    def speculation(name: str, row: Row) -> None:
        _time_decoding(name, load(), load(speculate=True, draft_model=draft), options, row)

    for name in PROMPTS:
        yield Job(name, functools.partial(speculation, name))
    yield Job("prefix", lambda row: _time_first_token(load(), load(reuse_prefixes=True), options, row))
    shape = shape or ("llama-8b" if options.device.type == "cuda" else "smollm2-360m")
    counting = functools.cache(functools.partial(counting_models, shape, options.device))
    for name in () if draft else PATTERNS:
        yield Job(f"forced/{name}", functools.partial(_time_forced, name, counting, options))


@torch.no_grad()
def counting_models(shape: str, device: torch.device) -> dict[str, LLM]:
    """With and without drafts, over the same weights."""
    ours = LLM.from_config(SHAPES[shape]._replace(tied=False).config(), device, DTYPE, speculate=True, **_LIMITS)
    model: Any = ours._model
    table, head = model.embed_tokens.weight, model.lm_head.weight
    for rows in table.split(2**14):
        rows.copy_(F.normalize(rows) * _LOUDNESS * table.shape[1] ** 0.5)
    head[1:], head[0] = table[:-1], table[-1]
    head /= _LOUDNESS * table.shape[1]
    model.norm.weight.fill_(1)
    plain = copy.copy(ours)
    plain._start(ours.config, model, EngineConfig(**_LIMITS), frozenset(), ours._tokenizer)
    return {OURS: ours, PLAIN: plain}


def forced_prompt(name: str) -> list[int]:
    """The count that the model will give, and then its start. A wrong token is one that it never reaches."""
    return [token + (NEW_TOKENS + 1) * (token % PATTERNS[name] == 0) for token in range(1, NEW_TOKENS + 1)] + [0]


def _time_forced(name: str, load: Callable[[], dict[str, LLM]], options: Options, row: Row) -> None:
    prompt = forced_prompt(name)
    for who, llm in load().items():
        if greedy(llm)([prompt], NEW_TOKENS) != [list(range(1, NEW_TOKENS + 1))]:
            raise AssertionError(f"{who} does not count upwards")
    runs = {who: functools.partial(greedy(llm), [prompt]) for who, llm in load().items()}
    _compare(name, runs, dict.fromkeys(runs, NEW_TOKENS), options, row)


def _time_decoding(name: str, plain: LLM, ours: LLM, options: Options, row: Row) -> None:
    """Each answer runs to its own end."""
    chat, judge = [{"role": "user", "content": PROMPTS[name]}], transformers.twin(plain)
    runs, lengths = {}, {}
    for who, llm in {OURS: ours, PLAIN: plain}.items():
        (answer,) = llm.generate([chat], NEW_TOKENS)
        lengths[who] = len(answer.token_ids)
        transformers.check_greedy(judge, [answer.prompt_token_ids], [answer.token_ids], lengths[who])
        runs[who] = functools.partial(llm.generate, [chat])
    _compare(name, runs, lengths, options, row)


def _compare(
    name: str, runs: Mapping[str, Callable[[int], object]], lengths: dict[str, int], options: Options, row: Row
) -> None:
    """As in `models`, the time for the first token is subtracted. A run takes the most tokens to generate."""
    clocks = {
        (who, count): functools.partial(timing.wall_seconds, functools.partial(run, count), options.device)
        for who, run in runs.items()
        for count in (1, NEW_TOKENS)
    }
    seconds = timing.in_turn(clocks, options.rounds, patience=options.rounds * 60)
    row.unit = "tokens/s"
    row.figures = {who: (count - 1) / (seconds[who, NEW_TOKENS] - seconds[who, 1]) for who, count in lengths.items()}
    target = (_GPU_TARGETS if options.device.type == "cuda" else _TARGETS)[name.partition("/")[0]]
    row.ratios = [Ratio(f"x {PLAIN}", row.figures[OURS] / row.figures[PLAIN], target)]


def _time_first_token(plain: LLM, ours: LLM, options: Options, row: Row) -> None:
    """Each call has the same prefix and a new ending of 20 tokens."""
    prefix = (plain.tokenizer.encode(_LETTER) * PREFIX_TOKENS)[:PREFIX_TOKENS]

    def first_token(llm: LLM) -> tuple[list[list[int]], list[list[int]]]:
        prompts = [prefix + torch.randint(plain.config.vocab_size, (20,)).tolist()]
        return prompts, greedy(llm)(prompts, 1)

    clocks = {}
    for who, llm in {OURS: ours, PLAIN: plain}.items():
        first_token(llm)
        transformers.check_greedy(transformers.twin(plain, torch.float32), *first_token(llm), 1)
        clocks[who] = functools.partial(timing.wall_seconds, functools.partial(first_token, llm), options.device)
    row.unit, row.figures = "s", timing.in_turn(clocks, options.rounds)
    row.ratios = [Ratio(f"x {PLAIN}", row.figures[PLAIN] / row.figures[OURS], 10)]
