"""Speculative decoding and prefix caching, against plain decoding of the same trained model in bf16."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import timing
from benchmarks.isolation import Job
from benchmarks.models import DTYPE, greedy
from benchmarks.options import Options
from benchmarks.peers import transformers
from benchmarks.report import OURS, Ratio, Row
from torch_ferrum.runner import LLM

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
_TARGETS, _GPU_TARGETS = {"rewrite": 2, "free": 0.95}, {"rewrite": 2.5, "free": 0.97}


def jobs(options: Options, model: str, draft: str | None) -> Iterator[Job]:
    @functools.cache
    def load(**settings: Any) -> LLM:
        return LLM(model, options.device, DTYPE, **{"reuse_prefixes": False, **settings})

    def speculation(name: str, row: Row) -> None:
        _time_decoding(name, load(), load(speculate=True, draft_model=draft), options, row)

    for name in PROMPTS:
        yield Job(name, functools.partial(speculation, name))
    yield Job("prefix", lambda row: _time_first_token(load(), load(reuse_prefixes=True), options, row))


def _time_decoding(name: str, plain: LLM, ours: LLM, options: Options, row: Row) -> None:
    """As in `models`, the time for the first token is subtracted. Each answer runs to its own end."""
    chat, judge = [{"role": "user", "content": PROMPTS[name]}], transformers.twin(plain)
    clocks, lengths = {}, {}
    for who, llm in {OURS: ours, PLAIN: plain}.items():
        (answer,) = llm.generate([chat], NEW_TOKENS)
        lengths[who] = len(answer.token_ids)
        transformers.check_greedy(judge, [answer.prompt_token_ids], [answer.token_ids], lengths[who])
        for count in (1, NEW_TOKENS):
            run = functools.partial(llm.generate, [chat], count)
            clocks[who, count] = functools.partial(timing.wall_seconds, run, options.device)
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
