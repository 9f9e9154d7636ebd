"""Public architectures with random weights under the compile back end, beside plain Inductor.

A row's name gives the model and the `torch.compile` mode. Times are the host's, until the device has finished.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from benchmarks.cases.case import WrongOutput
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.report import OURS, Ratio, Row
from benchmarks.shapes import SHAPES

INDUCTOR = "inductor"
CALLS = {"cuda": 20, "cpu": 1, "mps": 20}
PROMPT, CACHED = 128, 256

_SMALL: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "product": (lambda x, w: F.gelu(x @ w), [(10, 10), (10, 10)]),
    "thin-product": (lambda x, w: F.linear(x, w).sigmoid(), [(2048, 768), (1, 768)]),
    "transposed-product": (lambda x, w: F.gelu(x @ w), [(16, 768), (768, 768)]),
    "normed-product": (lambda x, g, w: F.linear(F.rms_norm(x, g.shape, g, 1e-6), w), [(1, 64), (64,), (64, 64)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 4, 16)] * 3),
    "tiny-conv": (lambda *each: F.conv2d(*each).relu(), [(1, 3, 8, 8), (4, 3, 3, 3), (4,)]),
    "conv-of-one": (lambda *each: F.conv2d(*each).relu(), [(1, 3, 25, 25), (6, 3, 5, 5), (6,)]),
    "conv-of-ten": (lambda *each: F.conv2d(*each).relu(), [(10, 3, 25, 25), (6, 3, 5, 5), (6,)]),
    "conv-to-one-channel": (F.conv2d, [(1, 64, 64, 64), (1, 64, 3, 3)]),
    "wide-conv": (F.conv2d, [(1, 32, 28, 28), (32, 32, 3, 3)]),
}
"""Functions and their arguments' shapes, where the rules count launches or our tiles fit badly."""


def _ids(batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, length))


def _architecture(name: str, batch: int) -> tuple[Any, dict[str, Tensor]]:
    from transformers import AutoConfig

    config, images = AutoConfig.for_model, {"pixel_values": torch.randn(batch, 3, 224, 224)}
    match name:
        case "gpt2":
            return config("gpt2", use_cache=False), {"input_ids": _ids(batch, 128)}
        case "bert":
            mask = torch.arange(128) < torch.randint(64, 128, (batch, 1))
            return config("bert"), {"input_ids": _ids(batch, 128), "attention_mask": mask.long()}
        case "vit":
            return config("vit"), images
        case "resnet-18":
            return config("resnet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]), images
        case "whisper-tiny":
            speech = {"input_features": torch.randn(batch, 80, 3000), "decoder_input_ids": _ids(batch, 32)}
            return config("whisper", use_cache=False), speech
    language = SHAPES[name].config()
    language.use_cache = False
    return language, {"input_ids": _ids(batch, 128)}


def jobs(options: Options, dtype: torch.dtype, batch: int) -> Iterator[Job]:
    on_gpu = options.device.type == "cuda"
    for name in ("gpt2", "bert", "vit", "resnet-18", "whisper-tiny", "smollm2-135m"):
        for mode in ("default", "reduce-overhead")[: 1 + on_gpu]:
            yield Job(f"{name}/{mode}", functools.partial(_forward, name, mode, dtype, batch, options))
    for name in _SMALL:
        yield Job(f"small/{name}", functools.partial(_small, name, dtype, options))
    if on_gpu:
        yield Job("llama-1b-step/reduce-overhead", functools.partial(_decode_step, dtype, options))


def _error(result: Tensor, exact: Tensor) -> float:
    return float((result.float() - exact).square().mean() / exact.square().mean())


def check_close(who: str, result: Tensor, eager: Tensor, exact: Tensor) -> None:
    """A result may be twice as far from the float32 one as eager's is."""
    error, limit = _error(result, exact), max(4 * _error(eager, exact), 1e-6)
    if not error <= limit:
        raise WrongOutput(f"{who}: NMSE {error:.2g}, limit {limit:.2g}")


def race(
    calls: Mapping[str, Callable[[], object]], count: int, target: float | None, options: Options, row: Row
) -> None:
    def milliseconds(call: Callable[[], object]) -> float:
        return timing.wall_seconds(lambda: [call() is None for _ in range(count)], options.device) / count * 1e3

    if not options.prepare:
        readings = timing.in_turn(
            {who: functools.partial(milliseconds, call) for who, call in calls.items()},
            options.rounds,
            patience=math.inf,
        )
        (peer,) = readings.keys() - {OURS}
        row.unit, row.figures = "ms", readings
        row.ratios = [Ratio(f"x {peer}", readings[peer] / readings[OURS], target)]


def compile_both(function: Callable[[], Tensor], mode: str) -> dict[str, Callable[[], Tensor]]:
    from torch_ferrum.compile import backend

    def stepping(compiled: Callable[[], Tensor]) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled()

    torch.compiler.reset()
    # Each has a function of its own, so that neither call has to pass the other's guards.
    both = {
        OURS: torch.compile(lambda: function(), backend=backend, mode=mode, fullgraph=True),
        INDUCTOR: torch.compile(lambda: function(), mode=mode, fullgraph=True),
    }
    return {who: functools.partial(stepping, compiled) for who, compiled in both.items()}


def _forward(name: str, mode: str, dtype: torch.dtype, batch: int, options: Options, row: Row) -> None:
    from transformers import AutoModel

    with options.device:
        config, inputs = _architecture(name, batch)
        model = AutoModel.from_config(config).eval().to(dtype).float()
    exact = model(**inputs).last_hidden_state
    model.to(dtype)
    inputs = {key: each.to(dtype) if each.is_floating_point() else each for key, each in inputs.items()}
    eager, calls = model(**inputs).last_hidden_state, compile_both(lambda: model(**inputs).last_hidden_state, mode)
    for who, call in calls.items():
        for _ in range(3):  # the third call replays a CUDA graph
            check_close(who, call(), eager, exact)
    race(calls, CALLS[options.device.type], 1 / 1.03, options, row)


def _small(name: str, dtype: torch.dtype, options: Options, row: Row) -> None:
    function, shapes = _SMALL[name]
    tensors = [torch.randn(shape, dtype=dtype, device=options.device) / 4 for shape in shapes]
    calls = compile_both(lambda: function(*tensors), "default")
    for who, call in calls.items():
        check_close(who, call(), function(*tensors), function(*(each.float() for each in tensors)))
    race(calls, 50, 0.5, options, row)


def _language_model(name: str, dtype: torch.dtype, device: torch.device) -> tuple[Any, Tensor, Tensor]:
    """The model, a prompt, and its last logits in float32."""
    from transformers import AutoModelForCausalLM

    with device:
        model, prompt = AutoModelForCausalLM.from_config(SHAPES[name].config(), dtype=dtype).eval(), _ids(1, PROMPT)
    return model, prompt, copy.deepcopy(model).float()(prompt, logits_to_keep=1).logits


def _decode_step(dtype: torch.dtype, options: Options, row: Row) -> None:
    from transformers import StaticCache

    model, prompt, exact = _language_model("llama-1b", dtype, options.device)
    cache, token = StaticCache(model.config, max_cache_len=CACHED), prompt[:, -1:].clone()
    model(prompt[:, :-1], past_key_values=cache)

    def step() -> Tensor:
        logits = model(token, past_key_values=cache).logits
        for layer in cache.layers:  # so that every call is the same step
            layer.cumulative_length.sub_(1)
        return logits

    eager, calls = step(), compile_both(step, "reduce-overhead")
    for who, call in calls.items():
        for _ in range(3):
            check_close(who, call(), eager, exact)
    race(calls, CALLS["cuda"], 1.5, options, row)
