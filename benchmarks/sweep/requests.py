"""The rows for what a request can ask of `LLM` and of the server, and for changing its weights, beside transformers."""

import asyncio
import contextlib
import copy
import functools
import json
import tempfile
import urllib.request
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.case import WrongOutput
from benchmarks.models import EAGER
from benchmarks.peers import transformers
from benchmarks.report import OURS
from benchmarks.sweep.entry import Calls
from benchmarks.sweep.generation import drawn_prompts, generating, loaded, small_model
from benchmarks.sweep.variants import Variant
from torch_ferrum.runner import LLM

Tokens = list[list[int]]
LOGPROB_SLACK = 0.1


def _numbers(text: str) -> list[int]:
    return list(map(int, text.split()))


def _in_asyncio(llm: LLM, prompts: Tokens, new: int) -> Tokens:
    return [result.token_ids for result in asyncio.run(llm.agenerate(prompts, new))]


def _streamed(llm: LLM, prompts: Tokens, new: int) -> Tokens:
    async def read(prompt: list[int]) -> list[int]:
        return _numbers("".join([piece async for piece in llm.astream(prompt, new)]))

    async def read_all() -> Tokens:
        return await asyncio.gather(*map(read, prompts))

    return asyncio.run(read_all())


def _through(interface: Callable[[LLM, Tokens, int], Tokens], scratch: Path, variant: Variant) -> Calls:
    llm = loaded(judge := small_model(variant), scratch)
    return generating(
        variant, judge, functools.partial(interface, llm), functools.partial(transformers.generate, judge)
    )


def _served(streams: bool, scratch: Path, variant: Variant) -> Calls:
    from torch_ferrum.server import create_app, process  # needs the serve extra

    serving, judge = contextlib.ExitStack(), small_model(variant)
    url = serving.enter_context(process.in_background(create_app(loaded(judge, scratch), "model")))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(prompts: Tokens, new: int) -> Tokens:
        body = json.dumps({"prompt": prompts, "max_tokens": new, "temperature": 0, "stream": streams}).encode()
        texts = [""] * len(prompts)
        with opener.open(
            urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
        ) as reply:
            lines = [line.removeprefix(b"data: ") for line in reply]
        for choice in (each for line in lines if line.startswith(b"{") for each in json.loads(line)["choices"]):
            texts[choice["index"]] += choice["text"]
        return list(map(_numbers, texts))

    weakref.finalize(post, serving.close)
    return generating(variant, judge, post, functools.partial(transformers.generate, judge))


def _score(scratch: Path, variant: Variant) -> Calls:
    llm, (texts, _) = loaded(judge := small_model(variant), scratch), drawn_prompts(variant)

    def peer() -> Tensor:
        ids = torch.tensor(texts, device=variant.device)
        return (
            judge(ids[:, :-1], use_cache=False).logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].cpu()
        )

    ours = functools.partial(llm.score, [text[:1] for text in texts], [text[1:] for text in texts])
    if not (error := (torch.tensor(ours()) - peer()).abs().max()) <= LOGPROB_SLACK:
        raise WrongOutput(f"log-probabilities differ by {error:.2g}")
    return {OURS: ours, EAGER: peer}


def _check_weights(llm: LLM, judge: Any, variant: Variant) -> None:
    prompts, new = drawn_prompts(variant._replace(size="tiny"))
    transformers.check_greedy(judge, prompts, [result.token_ids for result in llm.generate(prompts, new)], new)


def _with_layers(variant: Variant) -> Any:
    return small_model(variant, num_hidden_layers=variant.amount(1, 2, 2))


def _update(scratch: Path, variant: Variant) -> Calls:
    llm, trained = loaded(old := _with_layers(variant), scratch), _with_layers(variant)
    llm.update_weights(weights := trained.state_dict())
    _check_weights(llm, trained, variant)
    return {OURS: lambda: llm.update_weights(weights), EAGER: lambda: old.load_state_dict(weights)}


def _save(scratch: Path, variant: Variant) -> Calls:
    llm = loaded(judge := _with_layers(variant), scratch)

    def saving(*savers: Callable[[str], object]) -> None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for save in savers:
                save(folder)

    saving(llm.save, lambda folder: _check_weights(LLM(folder, variant.device), judge, variant))
    return {OURS: lambda: saving(llm.save), EAGER: lambda: saving(judge.save_pretrained, llm.tokenizer.save_pretrained)}


def _adapter(scratch: Path, variant: Variant) -> Calls:
    """Loading and merging."""
    import peft

    model, (base, adapter) = _with_layers(variant), (tempfile.mkdtemp(dir=scratch) for _ in range(2))
    model.save_pretrained(base)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=16)
    peft.get_peft_model(copy.deepcopy(model), lora).save_pretrained(adapter)

    def peer() -> Any:
        whole = type(model).from_pretrained(base).to(variant.device)
        return peft.PeftModel.from_pretrained(whole, adapter).merge_and_unload()

    ours = functools.partial(LLM, base, variant.device, adapter=adapter, max_batch=8)
    _check_weights(ours(), peer(), variant)
    return {OURS: ours, EAGER: peer}


BUILDERS: dict[str, Callable[[Path, Variant], Calls]] = {
    "llm/asyncio": functools.partial(_through, _in_asyncio),
    "llm/streams": functools.partial(_through, _streamed),
    "llm/score": _score,
    "llm/update_weights": _update,
    "llm/save": _save,
    "llm/adapter": _adapter,
    "server/completions": functools.partial(_served, False),
    "server/streamed": functools.partial(_served, True),
}
