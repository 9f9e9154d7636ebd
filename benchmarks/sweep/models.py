"""The rows for whole models: torch.compile beside Inductor; `accelerate`, `LLM` and `ferrum` beside transformers."""

import contextlib
import copy
import functools
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ferrum
from benchmarks import compiled
from benchmarks.models import EAGER, Generate
from benchmarks.options import Options
from benchmarks.peers import transformers
from benchmarks.report import OURS
from benchmarks.shapes import SHAPES, Shape
from benchmarks.sweep.entry import Calls, Entry
from benchmarks.sweep.variants import Variant, variants
from torch_ferrum import cli

LAYERS, VOCABULARY, CONTEXT = 4, 8192, 1024
SAMPLING = {"temperature": 0.01, "top_k": 50, "top_p": 0.9}
"""So cold that the check for greedy tokens holds. The work is the same at any temperature."""
_FEATURES: dict[str, dict[str, Any]] = {
    "sampling": {},
    "speculation": {"speculate": True},
    "int8-cache": {"kv_cache_dtype": "int8"},
    "int4": {"quantize": "int4"},
}
_FAMILIES = {
    "mixture": SHAPES["qwen3-30b-a3b"]._replace(hidden=512, intermediate=256, heads=8, experts=(16, 4)),
    "hybrid": SHAPES["qwen3.5-0.8b"]._replace(hidden=512, intermediate=1024),
}


def entries(options: Options, seed: int, full: bool, scratch: Path) -> Iterator[Entry]:
    def rows(work: str, build: Callable[[Variant], Calls], strength: int, group: str = "") -> Iterator[Entry]:
        chosen = variants(options.device, seed, strength + full)
        if not work.startswith("compile/"):  # token ids have no layout
            chosen = list(dict.fromkeys(variant._replace(layout="dense") for variant in chosen))
        for variant in chosen:
            shared = f"{group} {variant.dtype}" if group else f"{work}/{variant}"
            yield Entry(work, variant, functools.partial(build, variant), options.rounds, shared, is_slow_to_build=True)

    yield from rows("llm/greedy", functools.partial(_llm, scratch, {}, {}), 1, "llm")
    for feature, settings in _FEATURES.items():
        build = functools.partial(_llm, scratch, settings, {} if settings else SAMPLING)
        yield from rows(f"llm/{feature}", build, 0, "llm int4" if feature == "int4" else "llm")
    for family, shape in _FAMILIES.items():
        yield from rows(f"llm/{family}", functools.partial(_llm, scratch, {}, {}, shape=shape), 0, f"llm {family}")
    yield from rows("cli/generate", functools.partial(_command_line, scratch), 0, "cli")
    yield from rows("accelerate/generate", _accelerated, 1, "accelerate")
    yield from rows("compile/encoder-layer", _encoder_layer, 1)
    yield from rows("compile/convolutions", _convolutions, 0)


def _model(variant: Variant, shape: Shape | None = None) -> Any:
    """A few layers of a public model."""
    from transformers import AutoModelForCausalLM

    shape = shape or SHAPES["qwen3-0.6b" if variant.device.type == "cuda" else "smollm2-135m"]
    config = shape._replace(layers=LAYERS, vocabulary=VOCABULARY, tied=False).config()
    config.max_position_embeddings, config.eos_token_id = CONTEXT, None
    with variant.device:
        return AutoModelForCausalLM.from_config(config, dtype=variant.dtype).eval()


def _saved(model: Any, scratch: Path) -> str:
    """With a tokenizer whose words are the token ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, logging

    logging.disable_progress_bar()
    folder, words = tempfile.mkdtemp(dir=scratch), Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def _generating(variant: Variant, judge: Any, ours: Generate, peer: Generate) -> Calls:
    batch, new = variant.pick((1, 4), (2, 16), (8, 16))
    prompts = torch.randint(VOCABULARY, (batch, variant.amount(4, 64, 64))).tolist()
    calls: dict[str, Any] = {who: functools.partial(run, prompts, new) for who, run in ((OURS, ours), (EAGER, peer))}
    for call in calls.values():
        transformers.check_greedy(judge, prompts, call(), new)
    return calls


def _llm(
    scratch: Path, settings: dict[str, Any], sampling: dict[str, Any], variant: Variant, shape: Shape | None = None
) -> Calls:
    folder = _saved(_model(variant, shape), scratch)
    llm = torch_ferrum.LLM(folder, variant.device, max_batch=8, reuse_prefixes=False, **settings)
    judge = transformers.twin(llm)

    def ours(prompts: list[list[int]], new: int) -> list[list[int]]:
        return [result.token_ids for result in llm.generate(prompts, new, **sampling)]

    return _generating(variant, judge, ours, functools.partial(transformers.generate, judge, **sampling))


def _accelerated(variant: Variant) -> Calls:
    plain = _model(variant)
    torch_ferrum.accelerate(fast := copy.deepcopy(plain))
    return _generating(variant, plain, *(functools.partial(transformers.generate, each) for each in (fast, plain)))


def _command_line(scratch: Path, variant: Variant) -> Calls:
    """From a checkpoint and a file of prompts to text. The imports, which `startup` times, are left out."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = _saved(judge := _model(variant), scratch)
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

    return _generating(variant, judge, ours, peer)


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
