"""The runner's public face."""

import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.ops import backends, checks
from torch_ferrum.quant.rounding import SCHEMES
from torch_ferrum.runner import packed, text, weights
from torch_ferrum.runner.architecture import Architecture
from torch_ferrum.runner.checkpoint import Checkpoint
from torch_ferrum.runner.engine import Engine
from torch_ferrum.runner.model import Decoder
from torch_ferrum.runner.options import Limits, Options
from torch_ferrum.runner.pages import PAGE_SIZE, page_bytes, pages_for
from torch_ferrum.runner.rehearsal import compile_steps
from torch_ferrum.runner.request import Request
from torch_ferrum.runner.results import Completion, Stream, check_finite
from torch_ferrum.runner.text import Prompt

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.FLOATS}
_KV_SHARE = 0.8  # of the free memory; the rest is for activations and other programs

Device = torch.device | str | None
DType = torch.dtype | str | None


class LLM:
    """A language model, ready to generate. Calls may come from several threads, and then share batches.

    `model` is a Hub name, a folder or a GGUF file. `device` defaults to the best one present and `dtype` to the
    checkpoint's. `quantize` packs float weights as `int4`, `int8` or `fp8`. `progress` shows a bar while loading.
    `limits` are the fields of `Limits`.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        device: Device = None,
        dtype: DType = None,
        quantize: str | None = None,
        *,
        progress: bool = False,
        **limits: Any,
    ) -> None:
        checks.require(quantize in (None, *SCHEMES), "quantize", f"be None or one of {', '.join(SCHEMES)}", quantize)
        bounds, device, checkpoint = Limits(**limits), _device(device), _checkpoint(model)
        config = checkpoint.config()
        shape, dtype = Architecture.of(config), _dtype(dtype, config)
        eos_tokens = _as_set(config.eos_token_id) | _as_set(checkpoint.eos_token_id())
        stored = checkpoint.tensors()
        if shape.tied and weights.HEAD in stored and weights.EMBEDDING not in stored:
            stored[weights.EMBEDDING] = stored.pop(weights.HEAD)
        shape = dataclasses.replace(shape, tied=shape.tied and weights.HEAD not in stored)
        decoder = Decoder(shape, device, dtype, bounds.kv_cache_dtype)
        weights.check(decoder, stored)
        stored = packed.quantized(stored, quantize) if quantize else stored
        packed.install(decoder, stored)
        decoder.allocate()
        _synchronize(device)  # the readers use another stream, and this memory may have had an earlier use
        with weights.reading(decoder, stored, progress):
            compile_steps(decoder, bounds)
        self._start(config, decoder, bounds, eos_tokens, checkpoint.tokenizer)

    @classmethod
    def from_config(cls, config: Any, device: Device = None, dtype: DType = None, **limits: Any) -> "LLM":
        """A model with random weights and no tokenizer, from a transformers config."""
        bounds = Limits(**limits)
        decoder = Decoder(Architecture.of(config), _device(device), _dtype(dtype, config), bounds.kv_cache_dtype)
        decoder.allocate()
        decoder.randomize(config.initializer_range)
        compile_steps(decoder, bounds)
        llm = cls.__new__(cls)
        llm._start(config, decoder, bounds, _as_set(config.eos_token_id), _no_tokenizer)
        return llm

    def _start(
        self, config: Any, model: Decoder, limits: Limits, eos_tokens: frozenset[int], tokenizer: Callable[[], Any]
    ) -> None:
        _synchronize(model.device)  # the weights are constant from here on
        self.config, self.model, self.device, self.dtype = config, model, model.device, model.dtype
        self._eos_tokens, self._tokenizer = eos_tokens, functools.cache(tokenizer)
        if limits.kv_cache_tokens is None:
            pages = int(backends.module(self.device, "device").free_bytes(self.device) * _KV_SHARE) // page_bytes(model)
        else:
            pages = pages_for(limits.kv_cache_tokens)
        self.context_length = min(model.shape.rope.context, pages * PAGE_SIZE)
        self._engine = Engine(model, limits, pages)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, loaded on first use."""
        return self._tokenizer()

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: Any = 256, **options: Any) -> list[Completion]:
        """Continues each prompt: a string, a list of token ids or a chat. `options` are the fields of `Options`.

        `max_new_tokens` and `seed` may also be lists, with a value for each prompt.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if prompts and isinstance(prompts[0], int | Mapping):
            raise TypeError("generate takes a list of prompts; put a single chat or list of token ids in a list")
        lengths = _per_prompt("max_new_tokens", max_new_tokens, len(prompts))
        seeds = _per_prompt("seed", options.pop("seed", None), len(prompts))
        requests = [
            self._request(f"prompt {index}", prompt, Options(length, seed=seed, **options), streams=False)
            for index, (prompt, length, seed) in enumerate(zip(prompts, lengths, seeds, strict=True))
        ]
        with self._engine.serving(requests):
            for request in requests:
                while not request.finish_reason:
                    self._engine.step()
                check_finite(request)
        return [Completion(request, self._tokenizer) for request in requests]

    def stream(self, prompt: Prompt, max_new_tokens: int = 256, **options: Any) -> Stream:
        """Continues one prompt, yielding text as it comes. `options` are the fields of `Options`."""
        request = self._request("the prompt", prompt, Options(max_new_tokens, **options), streams=True)
        return Stream(request, self._pieces(request))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """The logits `[T, vocabulary]` that follow each of T tokens, on the model's device and in its dtype."""
        return self._engine.logits(self._encode("token_ids", token_ids))

    def warm_up(self) -> None:
        """Runs each kernel at every batch size and prefill size, at a few context lengths. With tuning on, it tunes."""
        self._engine.warm_up()

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        assert request.text
        sent = 0
        with self._engine.serving([request]):
            while not request.finish_reason or sent < len(request.text.pieces):
                if sent < len(pieces := request.text.pieces):
                    yield pieces[sent]
                    sent += 1
                else:
                    self._engine.step()
        check_finite(request)

    def _request(self, name: str, prompt: Prompt, options: Options, streams: bool) -> Request:
        ids = self._encode(name, prompt)
        self._check_vocabulary("stop_token_ids", list(options.stop_token_ids))
        # The last new token is never fed back, so it needs no position.
        max_length = min(len(ids) + options.max_new_tokens, self.context_length + 1)
        request = Request(ids, max_length, options)
        request.stop_tokens = frozenset(options.stop_token_ids).union(() if options.ignore_eos else self._eos_tokens)
        if options.temperature:
            request.seed = int(torch.randint(2**63 - 1, (), device="cpu") if options.seed is None else options.seed)
        if streams or options.stop_strings:
            request.text = text.TextStream(self.tokenizer, options.stop_strings)
        return request

    def _encode(self, name: str, prompt: Prompt) -> list[int]:
        ids = text.encode(name, prompt, self._tokenizer)
        if len(ids) > self.context_length:
            limit = "model's context" if self.context_length == self.model.shape.rope.context else "KV cache"
            raise ValueError(f"{name} has {len(ids)} tokens, but the {limit} holds {self.context_length}")
        self._check_vocabulary(name, ids)
        return ids

    def _check_vocabulary(self, name: str, ids: list[int]) -> None:
        size = self.model.shape.vocabulary
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise ValueError(f"{name} has the token id {token}, outside the vocabulary of 0 to {size - 1}")


def _checkpoint(model: str | os.PathLike) -> Any:
    if not os.fspath(model).lower().endswith(".gguf") or os.path.isdir(model):
        return Checkpoint(model)
    from torch_ferrum.runner.gguf.checkpoint import GgufCheckpoint  # only these files need the gguf package

    return GgufCheckpoint(model)


def _device(name: Device) -> torch.device:
    try:
        device = backends.best_device() if name is None else torch.device(name)
        backends.module(device, "device")
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, AssertionError, ImportError) as error:  # torch asserts when it was built without the device
        raise ValueError(f"device {name} is not available: {error}") from None


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _dtype(dtype: DType, config: Any) -> torch.dtype:
    name = str(dtype or config.dtype or "float32").removeprefix("torch.")
    checks.one_of("dtype", name, _DTYPES)
    return _DTYPES[name]


def _as_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def _per_prompt(name: str, value: Any, prompts: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple | range):
        return [value] * prompts
    checks.require(len(value) == prompts, name, f"have one value for each of the {prompts} prompts", len(value))
    return value


def _no_tokenizer() -> Any:
    raise ValueError("a model made from a config has no tokenizer, so it takes and gives only token ids")
