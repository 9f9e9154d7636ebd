"""`accelerate` beside the untouched transformers model, in bf16 with random weights.

Times are the host's, until the device has finished. Padded texts have from a quarter of the length to all of it.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_ferrum
from benchmarks.compiled import check_close, race
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.report import OURS, Row
from benchmarks.shapes import SHAPES

EAGER, NEW_TOKENS, DTYPE = "eager", 32, torch.bfloat16
_MINI_LM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, "num_labels": 1}


class Work(NamedTuple):
    model: str
    batch: int
    length: int = 0
    generates: bool = False
    target: float = 1 / 1.03
    skips_padding: bool = False


def _works(on_gpu: bool) -> dict[str, Work]:
    language, many = ("llama-1b", 128) if on_gpu else ("smollm2-360m", 4)
    return {
        "generate-1": Work(language, 1, 128, generates=True, target=2),
        "generate-16": Work(language, 16, 128, generates=True, target=2 if on_gpu else 1),
        "prefill": Work(language, 1, 4096 if on_gpu else 512, target=1.5 if on_gpu else 1),
        "embed-1": Work("bert", 1, 32),
        "embed-many": Work("bert", many, 512, target=1.5 if on_gpu else 1),
        "embed-many-skipping": Work("bert", many, 512, target=1.5 if on_gpu else 1, skips_padding=True),
        "rerank": Work("reranker", many // 4, 256),
        "t5": Work("t5", 1, 128, generates=True),
        "whisper": Work("whisper", 1, generates=True),
        "vit": Work("vit", many // 4),
    }


def jobs(options: Options) -> Iterator[Job]:
    for name, work in _works(options.device.type == "cuda").items():
        yield Job(f"accelerate/{name}", functools.partial(_measure, work, options))


def build(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # Whisper warns in every call
    config = transformers.AutoConfig.for_model
    kind, settings = {
        "bert": (transformers.AutoModel, config("bert")),
        "reranker": (transformers.AutoModel, config("bert", **_MINI_LM)),
        "t5": (transformers.AutoModelForSeq2SeqLM, config("t5", decoder_start_token_id=0)),
        "whisper": (transformers.AutoModelForSpeechSeq2Seq, config("whisper")),
        "vit": (transformers.AutoModel, config("vit")),
    }.get(name) or (transformers.AutoModelForCausalLM, SHAPES[name].config())
    return kind.from_config(settings, dtype=DTYPE).eval()


def inputs_of(work: Work) -> dict[str, Tensor]:
    if work.model == "vit":
        return {"pixel_values": torch.randn(work.batch, 3, 224, 224, dtype=DTYPE)}
    if work.model == "whisper":
        return {"input_features": torch.randn(work.batch, 80, 3000, dtype=DTYPE)}
    lengths = torch.linspace(work.length, work.length // 4, work.batch).long()
    mask = (torch.arange(work.length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, mask.shape), "attention_mask": mask.flip(1) if work.generates else mask}


def _last_states(model: Any, work: Work, inputs: dict[str, Tensor]) -> Tensor:
    given = {name: each.to(model.dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    if model.config.is_encoder_decoder:
        given["decoder_input_ids"] = torch.ones((1, 4), dtype=torch.long, device=model.device)
    return model(**given, logits_to_keep=1)[0] if work.model in SHAPES else model(**given)[0]


def call_of(model: Any, work: Work, inputs: dict[str, Tensor]) -> Callable[[], object]:
    if not work.generates:
        return functools.partial(_last_states, model, work, inputs)
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return functools.partial(model.generate, **inputs, **lengths, do_sample=False)


def _measure(work: Work, options: Options, row: Row) -> None:
    with options.device:
        plain, inputs = build(work.model), inputs_of(work)
    torch_ferrum.accelerate(fast := copy.deepcopy(plain), skip_padding=work.skips_padding)
    kept = inputs["attention_mask"].bool() if work.skips_padding else ...
    check_close(OURS, *(_last_states(each, work, inputs)[kept] for each in (fast, plain, copy.deepcopy(plain).float())))
    calls = {OURS: call_of(fast, work, inputs), EAGER: call_of(plain, work, inputs)}
    for call in calls.values():
        call()
    race(calls, 1, work.target, options, row)
