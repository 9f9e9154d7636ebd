"""The runner's public face."""

import asyncio
import dataclasses
import functools
import os
import platform
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_ferrum.nn import QuantizedLinear
from torch_ferrum.ops import backends, checks
from torch_ferrum.quant.rounding import ACTIVATION_FORMATS, SCHEMES
from torch_ferrum.runner.async_calls import AsyncCall, Driver
from torch_ferrum.runner.calls import Call
from torch_ferrum.runner.config import EngineConfig, SamplingParams, from_options
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, cache_bytes, page_limits
from torch_ferrum.runner.engine.loop import Engine
from torch_ferrum.runner.engine.pace import Costs
from torch_ferrum.runner.engine.transfer import is_asynchronous
from torch_ferrum.runner.intake import Intake
from torch_ferrum.runner.loader import saving, updates
from torch_ferrum.runner.loader.loading import DType, LoadPlan, random_decoder, random_predictor
from torch_ferrum.runner.loader.sources import Sources
from torch_ferrum.runner.loader.tokenizer import as_set
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.predictor import MultiTokenPredictor
from torch_ferrum.runner.results import Completion
from torch_ferrum.runner.streams import AsyncStream, Completions, Stream
from torch_ferrum.runner.text import Prompt

if TYPE_CHECKING:
    from torch_ferrum.runner.parallel.ranks import Ranks

_KV_SHARE = 0.8  # of the free memory; the rest is for activations and other programs
_SNAPSHOT_PARTS = 10  # snapshots of states get one of so many parts of that
_GPU_LONG_CHUNK = 8192
_LONG_CHUNK_BYTES = 2 << 20  # of the KV share, for each token: the rest then has a quarter of that for its activations

Device = torch.device | str | None


class LLM:
    """A language model, ready to generate. Calls may come from several threads, and then share batches.

    `model` is a Hub name, a folder or a GGUF file. `device` defaults to the best one present and `dtype` to the
    checkpoint's. `quantize` packs float weights as `int4`, `int5`, `int6`, `int8` or `fp8`. `draft_model` names a
    smaller model that drafts the next tokens. With `tensor_parallel`, each process that torchrun started holds a part
    of the model, and all must make the same calls. `progress` shows a bar while loading. `limits` are the fields of
    `EngineConfig`. `revision` is a branch, tag or commit on the Hub. `adapter` names a PEFT LoRA to merge in, before
    any quantizing. `activations` says how far packed products may round their input: `float`, `fp8` or `int8`, by
    default as the checkpoint declares.
    """

    _ranks: "Ranks | None" = None

    def __init__(
        self,
        model: str | os.PathLike,
        device: Device = None,
        dtype: DType = None,
        quantize: str | None = None,
        *,
        activations: str | None = None,
        revision: str | None = None,
        adapter: str | os.PathLike | None = None,
        draft_model: str | os.PathLike | None = None,
        tensor_parallel: bool = False,
        progress: bool = False,
        **limits: Any,
    ) -> None:
        checks.require(quantize in (None, *SCHEMES), "quantize", f"be None or one of {', '.join(SCHEMES)}", quantize)
        if activations is not None:
            checks.one_of("activations", activations, ACTIVATION_FORMATS)
        checks.require(isinstance(tensor_parallel, bool), "tensor_parallel", "be True or False", tensor_parallel)
        bounds, device = from_options(EngineConfig, **limits), _device(device, of_rank=tensor_parallel)
        if tensor_parallel and bounds.batch_invariant:
            raise ValueError("batch_invariant does not work with tensor_parallel: an all-reduce sums in varying orders")
        if tensor_parallel:
            from torch_ferrum.runner.parallel.ranks import Ranks  # torch.distributed is missing from some builds

            self._ranks = Ranks(device)
        sources = Sources.find(model, revision, adapter)
        plan, draft = LoadPlan(sources, device, dtype, quantize, bounds, self._ranks, activations), None
        drafts = None if draft_model is None else Sources.find(draft_model)
        predictor = plan.predictor(drafts) if drafts or bounds.speculate else None
        if drafts and not predictor:
            small = LoadPlan(drafts, device, dtype, quantize, bounds, self._ranks, activations)
            _check_draft_vocabulary(plan, small)
            draft = small.load(progress)
        decoder = plan.load(progress)
        draft = predictor.load(progress) if predictor else draft
        self._updater, self.generation_config = plan.updater, sources.generation_config()
        self._start(plan.config, decoder, _limits(decoder, limits), plan.eos_tokens, plan.tokenizer, draft)

    @classmethod
    def from_config(
        cls, config: Any, device: Device = None, dtype: DType = None, *, tokenizer: Any = None, **limits: Any
    ) -> "LLM":
        """A model with random weights, from a transformers config. Without a `tokenizer`, it has only token ids."""
        bounds, llm = from_options(EngineConfig, **limits), cls.__new__(cls)
        model = random_decoder(config, _device(device), dtype, bounds)
        bounds = _limits(model, limits)
        draft = random_predictor(config, model, bounds) if bounds.speculate else None
        llm._updater, llm.generation_config = updates.WeightUpdater(model, {}), {}
        llm._start(config, model, bounds, as_set(config.eos_token_id), lambda: tokenizer or _no_tokenizer(), draft)
        return llm

    def _start(
        self,
        config: Any,
        model: Decoder,
        limits: EngineConfig,
        eos_tokens: frozenset[int],
        tokenizer: Callable[[], Any],
        draft: Decoder | None = None,
    ) -> None:
        self.config, self._model, self.device, self.dtype = config, model, model.device, model.dtype
        self._eos_tokens, self._tokenizer = eos_tokens, functools.cache(tokenizer)
        models = [model, draft] if draft else [model]
        self._saved_models = models if isinstance(draft, MultiTokenPredictor) else [model]
        self._weights_turn = threading.Lock()
        if slot := sum(cache_bytes(each, slots=1) for each in models):
            rows, snapshots = min(limits.max_batch, max(self._affordable(2 * slot), 1)), limits.state_snapshots
            snapshots = self._affordable(_SNAPSHOT_PARTS * slot) if snapshots is None else snapshots
            limits = dataclasses.replace(limits, max_batch=rows, state_snapshots=snapshots)
        if limits.long_chunk_tokens:
            tokens = min(limits.long_chunk_tokens, max(self._affordable(_LONG_CHUNK_BYTES), limits.chunk_tokens))
            limits = dataclasses.replace(limits, long_chunk_tokens=tokens)
        states = (limits.max_rows + (limits.state_snapshots or 0)) * slot
        pages = page_limits(models, limits, lambda size, taken: self._affordable(size, taken + states))
        contexts = {"model's context": model.shape.context, "KV cache": next(iter(pages.values())) * PAGE_SIZE}
        contexts |= {"draft model's context": draft.shape.context} if draft else {}
        _, self.context_length = context = min(contexts.items(), key=lambda limit: limit[1])
        switch = model.shape.rope_switch
        if draft and switch and switch.short_context < self.context_length and switch != draft.shape.rope_switch:
            raise ValueError("with LongRoPE, draft_model must have the model's original and extended context lengths")
        suppressed = self.generation_config.get("suppress_tokens") or []
        self._intake = Intake(model.shape, context, self._tokenizer, eos_tokens, suppressed)
        costs = Costs.of(model, draft)
        costs = self._ranks.agree("calls", None, costs)[0] if self._ranks else costs
        self._engine = Engine(model, limits, pages, costs, draft)
        self._driver = Driver(self._engine)

    def _affordable(self, size: int, promised: int = 0) -> int:
        """How many things of `size` bytes fit in the caches' share of the memory, after `promised` bytes."""
        free = backends.module(self.device, "runtime.device").free_bytes(self.device)
        own = ((platform.node(), self.device), int(free * _KV_SHARE), promised, max(size, 1))
        places = self._ranks.agree("calls", None, own) if self._ranks else [own]
        sharers = Counter(place for place, *_ in places)  # the ranks on one machine's CPU draw on the same memory
        return min(max(room // sharers[place] - taken, 0) // unit for place, room, taken, unit in places)

    @property
    def model(self) -> Decoder:
        """The torch module. Once it has been asked for, each call first checks every weight for changes."""
        self._engine.is_model_shared = True
        return self._model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, loaded on first use."""
        return self._tokenizer()

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: Any = 256, **options: Any) -> list[Completion]:
        """Continues each prompt: a string, a list of token ids or a chat. `options` are the fields of `SamplingParams`.

        `max_new_tokens` and `seed` may also be lists, with a value for each prompt. `params` is a list with a dict of
        options for each prompt, over the call's own. `names` is what errors call the prompts.
        """
        return list(self.completions(prompts, max_new_tokens, **options))

    def completions(self, prompts: Sequence[Prompt], max_new_tokens: Any = 256, **options: Any) -> Completions:
        """Like `generate`, but yields each result, in order, as soon as it is ready."""
        requests = self._intake.batch(prompts, options | {"max_new_tokens": max_new_tokens})
        return Completions(Call(requests, self._engine, self._ranks), self._tokenizer)

    def stream(self, prompt: Prompt, max_new_tokens: int = 256, **options: Any) -> Stream:
        """Continues one prompt, yielding text as it comes. `options` are the fields of `SamplingParams`."""
        request = self._intake.stream(prompt, options | {"max_new_tokens": max_new_tokens})
        return Stream(Call([request], self._engine, self._ranks))

    async def agenerate(self, prompts: Sequence[Prompt], max_new_tokens: Any = 256, **options: Any) -> list[Completion]:
        """`generate` for asyncio. Cancelling it ends the work."""
        self._check_async()
        requests = await asyncio.to_thread(self._intake.batch, prompts, options | {"max_new_tokens": max_new_tokens})
        await AsyncCall(requests, self._driver).wait()
        for request in requests:
            request.raise_fault()
        return [Completion(request, self._tokenizer) for request in requests]

    def astream(self, prompt: Prompt, max_new_tokens: int = 256, **options: Any) -> AsyncStream:
        """`stream` for asyncio. The prompt and the options are checked here, and the first read starts the work."""
        self._check_async()
        request = self._intake.stream(prompt, options | {"max_new_tokens": max_new_tokens})
        return AsyncStream(AsyncCall([request], self._driver, streams=True))

    def score(self, prompts: Sequence[Prompt], continuations: Sequence[str | Sequence[int]]) -> list[list[float]]:
        """For each pair, the log-probability of each token of the continuation, which is text or token ids."""
        requests = self._intake.scoring(prompts, continuations)
        self._engine.check_scoring(requests)
        call = Call(requests, self._engine, self._ranks)
        return [request.prompt_logprobs.chosen for request in call.finished_requests()]

    def encode(self, prompt: Prompt, name: str = "the prompt", **options: Any) -> list[int]:
        """The token ids that the model would see with these options. Errors call the prompt `name`."""
        return self._intake.encode(name, prompt, from_options(SamplingParams, **options))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """The logits `[T, vocabulary]` that follow each of T tokens, on the model's device and in its dtype."""
        ids = self.encode(token_ids, "token_ids")
        if self._ranks:
            self._ranks.agree("token_ids", ids)
        return self._engine.logits(ids)

    def update_weights(self, named_tensors: updates.NamedTensors) -> None:
        """Replaces some or all weights, given by transformers' names. Nothing is written unless all pass the checks."""
        stored = self._updater.check(self._model, named_tensors, self._ranks)
        with self._weights_turn, self._engine.changing_weights():
            updates.write(self._model, stored)

    def save(self, folder: str | os.PathLike) -> None:
        """Writes the weights as they are now, the config and the tokenizer to a new folder, which `LLM` loads."""
        if self._ranks:
            raise RuntimeError("save does not work with tensor_parallel: each rank holds only a part of the model")
        generation = self.generation_config | ({"eos_token_id": sorted(self._eos_tokens)} if self._eos_tokens else {})
        with self._weights_turn:
            self._updater.check_modules(self._model)
            saving.save(folder, self._saved_models, self.config, generation, self._tokenizer)

    def warm_up(self) -> None:
        """Runs each kernel at every batch size and prefill size, at a few context lengths. With tuning on, it tunes."""
        if self._ranks:
            self._ranks.agree("calls", "warm_up")
        self._engine.warm_up()

    def _check_async(self) -> None:
        if self._ranks:
            raise RuntimeError("asyncio does not work with tensor_parallel: the ranks would batch calls differently")


def _device(name: Device, of_rank: bool = False) -> torch.device:
    """With `of_rank`, a GPU without an index is the one that torchrun gives this process."""
    try:
        device = backends.best_device() if name is None else torch.device(name)
        backends.module(device, "runtime.device")
        if of_rank and device.type == "cuda" and (name is None or device.index is None):
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, AssertionError, ImportError) as error:  # torch asserts when it was built without the device
        raise ValueError(f"device {name} is not available: {error}") from None


def _limits(model: Decoder, given: dict[str, Any]) -> EngineConfig:
    """A `chunk_tokens` that the user gives bounds every step. Packed products are slower in long chunks."""
    is_packed = any(isinstance(module, QuantizedLinear) for module in model.layers.modules())
    has_long_chunks = is_asynchronous(model.device) and not is_packed and "chunk_tokens" not in given
    return from_options(EngineConfig, **{"long_chunk_tokens": _GPU_LONG_CHUNK if has_long_chunks else None} | given)


def _check_draft_vocabulary(model: LoadPlan, draft: LoadPlan) -> None:
    """Models of one family may pad the same tokens to different sizes."""
    size, got = model.config.vocab_size, draft.config.vocab_size
    try:
        fits = got == size or model.tokenizer().get_vocab() == draft.tokenizer().get_vocab()
    except FileNotFoundError:
        fits = False
    checks.require(fits, "draft_model", f"have the model's vocabulary of {size} tokens", got)


def _no_tokenizer() -> Any:
    raise ValueError("a model made from a config has no tokenizer, so it takes and gives only token ids")
