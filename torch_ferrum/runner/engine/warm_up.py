"""Dummy steps of every shape that the engine uses, to compile or tune their kernels."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import torch

from torch_ferrum import interrupts, torch_internals
from torch_ferrum.invariance import batch_invariant
from torch_ferrum.launch import bucket
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.ops.kv_cache import head_size
from torch_ferrum.quant.heads import pack_heads
from torch_ferrum.runner.config import EngineConfig, SamplingParams
from torch_ferrum.runner.engine.cascade import Group
from torch_ferrum.runner.engine.executor import Executor, run_model
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, PagedMemory, holds_states, pages_for, windows_of
from torch_ferrum.runner.engine.metadata import NARROWEST_CONTEXT, Batch, prepare_prefill, table_width
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import BlockTable, Request
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.transfer import is_asynchronous
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.predictor import MultiTokenPredictor

_GREEDY = SamplingParams()
_SAMPLING = (SamplingParams(temperature=1), SamplingParams(repetition_penalty=2))
_RARER_SAMPLING = (SamplingParams(logprobs=8), SamplingParams(presence_penalty=1), SamplingParams(regex=""))
_CONTEXTS = (NARROWEST_CONTEXT, 1024, 4096)
_MAX_CACHED_TOKENS = 2**16


def _sizes(largest: int) -> list[int]:
    """One size from each power-of-two bucket."""
    return [min(1 << power, largest) for power in range(bucket(largest).bit_length())]


def _outline(model: Decoder) -> Decoder:
    """The same weights with one layer of each kind and the last: it launches every kernel that the whole does."""
    kinds = {(layer.cache_spec, layer.rope, repr(layer)): layer for layer in model.blocks[:-1]}
    outline = copy.copy(model)
    vars(outline).update({name: dict(getattr(model, name)) for name in torch_internals.MODULE_TABLES})
    outline.layers = torch.nn.ModuleList([*kinds.values(), model.blocks[-1]])
    return outline


def _executor(model: Decoder, config: EngineConfig, pace: Pace, pages: int) -> Executor:
    """Over the model's outline. A multi-token predictor only runs behind its target."""
    models = [_outline(model.target), model] if isinstance(model, MultiTokenPredictor) else [_outline(model)]
    memory, *draft = (PagedMemory(each, windows_of(*models)) for each in models)
    executor = Executor(memory, config, pace, next(iter(draft), None), captures=False)
    executor.grow(dict.fromkeys(executor.memory.pages, pages))
    return executor


def _step(
    rows: int, count: int, length: int, pages: Iterator[int], decodes: bool, params: SamplingParams = _GREEDY
) -> Step:
    requests = [Request([0] * length, length + 1, params, cached=length - count) for _ in range(rows)]
    for row, request in enumerate(requests):
        request.tables = [BlockTable(list(itertools.islice(pages, pages_for(length))))]
        request.row = row if decodes else None
    return Step(requests, [count] * rows)


def _lopsided(rows: int, count: int, length: int, pages: Iterator[int]) -> Step:
    """Only the first request is that long. With a `count` of 0 they decode, and otherwise read that many tokens."""
    decodes, count = count == 0, min(max(count, 1), length)
    step = _step(rows, count, count, pages, decodes)
    step.requests[0] = _step(1, count, length, pages, decodes).requests[0]
    return step


def _run(executor: Executor, step: Step, groups: list[Group] | None = None) -> None:
    for request in step.requests:
        request.tables *= len(executor.memory.pages)
    executor.sample(executor.run(step, groups))


def _run_drafts(executor: Executor, step: Step) -> None:
    """The pass that verifies drafts, in which recurrent layers have kernels of their own."""
    rows, tokens = len(step.requests), sum(step.counts)
    for request in step.requests:
        request.tables *= len(executor.memory.pages)
    ids, _, *fields = executor.upload(step.requests, rows, prepare_prefill(step, tokens, rows, table_width(1)))
    batch, accepted = Batch(*fields), torch.zeros(rows, dtype=torch.int32, device=ids.device)
    hidden = run_model(executor.memory, ids, batch, advance=lambda update: update(accepted))
    if executor.draft_memory:
        executor.follow(ids, hidden, batch, lambda update: update(accepted))


def _steps(config: EngineConfig, contexts: list[int], max_cached: int, pages: Iterator[int]) -> Iterable[Step]:
    for length in contexts:
        for rows in _sizes(config.max_rows):
            if rows * length <= max_cached:
                yield _step(rows, 1, length, pages, decodes=True)
        for tokens in _sizes(config.max_tokens):
            # A step that is longer than the context holds several prompts.
            rows = min(-(-tokens // contexts[-1]), config.max_rows)
            count = min(tokens // rows, contexts[-1])
            yield _step(rows, count, max(length, count), pages, decodes=False)
    for rows, params in itertools.product(_sizes(config.max_rows), _SAMPLING):
        yield _step(rows, 1, 1, pages, decodes=True, params=params)


@interrupts.in_inference_mode()
def compile_steps(model: Decoder, config: EngineConfig) -> None:
    """Compiles the kernels of every step, and runs none. The weights need not be there yet."""
    if not is_asynchronous(model.device):
        return  # the host's kernels come compiled
    config = dataclasses.replace(config, long_chunk_tokens=None)  # the device may turn out to have no room for those
    context = model.shape.context
    executor = _executor(model, config, Pace.of(model), 16)
    contexts, pages = sorted({min(NARROWEST_CONTEXT, context), context}), itertools.repeat(0)
    steps = _steps(config, contexts, max(context, config.max_rows * contexts[0]), pages)
    # Attention splits its keys by the context, and a prefill step may hold as few tokens as a decode step.
    shapes = [(1, length) for length in _sizes(context) if length >= contexts[0]]
    shapes += [(rows, contexts[0]) for rows in _sizes(config.max_rows)]
    single = (_step(rows, 1, length, pages, decodes) for rows, length in shapes for decodes in (True, False))
    # The merge of the splits depends on their number, which falls as the batch grows.
    split = (_step(rows, 1, min(_CONTEXTS[1], context), pages, decodes=True) for rows in _sizes(config.max_rows))
    # One long sequence among short ones has attention schedule its work.
    mixes = itertools.product(_sizes(config.max_rows), {min(length, context) for length in (2048, 8192)}, (0, 1, 2))
    lopsided = (
        _lopsided(rows, count, length, pages) for rows, length, count in mixes if rows * count <= config.chunk_tokens
    )
    with batch_invariant(config.batch_invariant), compile_ahead(model.device):
        for step in reversed(
            [*lopsided, *split, *single, *steps]
        ):  # the sampling kernels take longest, so they start first
            _run(executor, step)
        if config.speculate and holds_states(model):
            _run_drafts(executor, _step(1, 2, 2, pages, decodes=False))
        if None in executor.memory.pages and not config.batch_invariant:
            for rows, count in itertools.product({min(2, config.max_rows), config.max_rows}, (1, 2)):
                if rows * count <= config.chunk_tokens and (shared := min(_CONTEXTS[-1], context) // PAGE_SIZE - 1) > 0:
                    step = _step(rows, count, (shared + 1) * PAGE_SIZE, pages, decodes=count == 1)
                    _run(executor, step, [Group(list(range(rows)), shared)])


@interrupts.in_inference_mode()
def run_steps(model: Decoder, config: EngineConfig) -> None:
    """Runs every batch size and prefill size at a few context lengths, uncaptured and on a cache of its own."""
    contexts = sorted({min(length, model.shape.context) for length in _CONTEXTS})
    max_cached = max(min(_MAX_CACHED_TOKENS, config.max_rows * contexts[-1]), config.max_rows * contexts[0])
    pages = pages_for(max(max_cached, config.max_tokens)) + config.max_rows
    executor = _executor(model, config, Pace.of(model), pages)
    generator = torch.Generator(model.device).manual_seed(0)
    memories = filter(None, (executor.memory, executor.draft_memory))
    layers = (pair for memory in memories for pair in zip(memory.model.blocks, memory.caches, strict=True))
    for tensor in itertools.chain(*(cache for layer, cache in layers if layer.cache_spec.is_paged)):
        # On zeros, the tuner could not tell a wrong attention from a right one.
        heads = tensor.new_empty((*tensor.shape[:-1], head_size(tensor)), dtype=model.dtype)
        heads.normal_(generator=generator)
        tensor.copy_(pack_heads(heads) if tensor.dtype == torch.int8 else heads)
    for step in _steps(config, contexts, max_cached, itertools.cycle(range(pages))):
        _run(executor, step)
    for rows, params in itertools.product(_sizes(config.max_rows), _RARER_SAMPLING):
        _run(executor, _step(rows, 1, 1, itertools.repeat(0), decodes=True, params=params))


def capture_steps(executor: Executor, config: EngineConfig, pace: Pace) -> None:
    """Captures the steps that steady arrivals bring, so that no request waits for that. None of them runs."""
    context, pages = executor.memory.model.shape.context, itertools.repeat(0)
    lengths = {min(length, context) for length in _sizes(_CONTEXTS[-1]) if length >= NARROWEST_CONTEXT}
    sizes = {pace.padded(size): size for size in range(1, min(config.chunk_tokens, pace.captured_tokens) + 1)}.values()
    batches = {pace.padded(rows): rows for rows in range(1, config.max_rows + 1)}.values()
    with interrupts.assigned(executor, "only_captures", True):
        for params in (_GREEDY, _SAMPLING[0]):
            for tokens, rows in itertools.product(sizes, _sizes(config.max_rows)):
                if rows <= tokens and (count := tokens - rows + 1) <= context:
                    prompt, others = _step(1, count, count, pages, False, params), _step(rows - 1, 1, 1, pages, False)
                    _run(executor, Step(others.requests + prompt.requests, others.counts + prompt.counts))
            for rows, length in itertools.product(batches, lengths):
                step = _step(rows, 1, 1, pages, True, params)
                step.requests[0].cached = length - 1
                _run(executor, step)
