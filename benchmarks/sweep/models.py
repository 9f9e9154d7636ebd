"""The rows for whole models: torch.compile beside Inductor; `accelerate`, `LLM` and `ferrum` beside transformers."""

import contextlib
import copy
import functools
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ferrum
from benchmarks import compiled
from benchmarks.options import Options
from benchmarks.peers import transformers
from benchmarks.sweep import requests
from benchmarks.sweep.entry import Calls, Entry
from benchmarks.sweep.generation import FAMILIES, generating, loaded, saved, small_model
from benchmarks.sweep.variants import Variant, variants
from torch_ferrum import cli

SAMPLING = {"temperature": 0.01, "top_k": 50, "top_p": 0.9}
"""So cold that the check for greedy tokens holds. The work is the same at any temperature."""
_SETTINGS: dict[str, dict[str, Any]] = {
    "speculation": {"speculate": True},
    "int8-cache": {"kv_cache_dtype": "int8"},
    "invariant": {"batch_invariant": True},
    **{scheme: {"quantize": scheme} for scheme in ("int4", "int5", "int6")},
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "logprobs": {"logprobs": 5},
    "prompt-logprobs": {"prompt_logprobs": 5},
    "penalties": {"presence_penalty": 1e-3, "frequency_penalty": 1e-3},
    "logit-bias": {"logit_bias": dict.fromkeys(range(100), 1e-3)},
}
"""Too weak to change greedy tokens, and so timed beside transformers without them."""


def entries(options: Options, seed: int, full: bool, scratch: Path) -> Iterator[Entry]:
    def rows(work: str, build: Callable[[Variant], Calls], strength: int, group: str = "") -> Iterator[Entry]:
        chosen = variants(options.device, seed, strength + full)
        if not work.startswith("compile/"):  # token ids have no layout
            chosen = list(dict.fromkeys(variant._replace(layout="dense") for variant in chosen))
        for variant in chosen:
            shared = f"{group} {variant.dtype}" if group else f"{work}/{variant}"
            yield Entry(work, variant, functools.partial(build, variant), options.rounds, shared, is_slow_to_build=True)

    llm = functools.partial(_llm, scratch)
    for name, own in _OPTIONS.items():
        yield from rows(f"llm/{name}", functools.partial(llm, options=own), int(not own), "llm")
    yield from rows("llm/sampling", functools.partial(llm, options=SAMPLING, sampling=SAMPLING), 0, "llm")
    for name, own in _SETTINGS.items():
        yield from rows(f"llm/{name}", functools.partial(llm, **own), 0, f"llm {name}")
    for family in FAMILIES:
        yield from rows(f"llm/{family}", functools.partial(llm, family=family), 0, f"llm {family}")
    for work, builder in requests.BUILDERS.items():
        yield from rows(work, functools.partial(builder, scratch), 0, "llm")
    yield from rows("cli/generate", functools.partial(_command_line, scratch), 0, "cli")
    yield from rows("accelerate/generate", _accelerated, 1, "accelerate")
    yield from rows("compile/encoder-layer", _encoder_layer, 1)
    yield from rows("compile/convolutions", _convolutions, 0)


def _llm(
    scratch: Path,
    variant: Variant,
    family: str | None = None,
    options: dict[str, Any] | None = None,
    sampling: dict[str, Any] | None = None,
    **settings: Any,
) -> Calls:
    """Our calls get the `options`, and the peer's the `sampling`."""
    llm = loaded(model := small_model(variant, family), scratch, **settings)
    judge = transformers.twin(llm) if "quantize" in settings else model

    def ours(prompts: list[list[int]], new: int) -> list[list[int]]:
        return [result.token_ids for result in llm.generate(prompts, new, **options or {})]

    return generating(variant, judge, ours, functools.partial(transformers.generate, judge, **sampling or {}))


def _accelerated(variant: Variant) -> Calls:
    plain = small_model(variant)
    torch_ferrum.accelerate(fast := copy.deepcopy(plain))
    return generating(variant, plain, *(functools.partial(transformers.generate, each) for each in (fast, plain)))


def _command_line(scratch: Path, variant: Variant) -> Calls:
    """From a checkpoint and a file of prompts to text. The imports, which `startup` times, are left out."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = saved(judge := small_model(variant), scratch)
    file = Path(folder, "prompts.txt")

    def write(prompts: list[list[int]]) -> None:
        file.write_text("\n".join(" ".join(map(str, prompt)) for prompt in prompts))

    def ours(prompts: list[list[int]], new: int) -> list[list[int]]:
        write(prompts)
        options = {"prompts": file, "model": folder, "device": variant.device, "max-new-tokens": new}
        output, messages = io.TextIOWrapper(io.BytesIO()), io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(messages):
            if cli.main(["generate", *(f"--{name}={value}" for name, value in options.items())]):
                raise RuntimeError(messages.getvalue())
        output.seek(0)
        return [list(map(int, json.loads(line)["text"].split())) for line in output]

    def peer(prompts: list[list[int]], new: int) -> list[list[int]]:
        write(prompts)
        model = AutoModelForCausalLM.from_pretrained(folder).to(variant.device)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokens = transformers.generate(model, tokenizer(file.read_text().splitlines()).input_ids, new)
        return [list(map(int, text.split())) for text in tokenizer.batch_decode(tokens)]

    return generating(variant, judge, ours, peer)


def _compiled(variant: Variant, model: torch.nn.Module, x: Tensor) -> Calls:
    model, x = model.eval().to(variant.device, variant.dtype), variant.lay_out(x.to(variant.device, variant.dtype))
    exact, eager = copy.deepcopy(model).float()(x.float()), model(x)
    calls = compiled.compile_both(lambda: model(x), "default")
    for who, call in calls.items():
        compiled.check_close(who, call(), eager, exact)
    return dict(calls)


def _encoder_layer(variant: Variant) -> Calls:
    torch.backends.mha.set_fastpath_enabled(False)  # it is one op, which neither compiler can look into
    width, heads = variant.pick((32, 2), (384, 6), (1024, 16))
    layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", batch_first=True)
    return _compiled(variant, layer, torch.randn(variant.amount(1, 1, 2), variant.pick(4, 128, 256), width))


def _convolutions(variant: Variant) -> Calls:
    width, side = variant.pick((4, 8), (32, 56), (64, 112))
    layers = (torch.nn.Conv2d(3, width, 3), torch.nn.ReLU(), torch.nn.Conv2d(width, width, 3, 2), torch.nn.ReLU())
    return _compiled(variant, torch.nn.Sequential(*layers), torch.randn(variant.amount(1, 1, 4), 3, side, side))
