"""Sliding-window layers hold only the pages that they still see."""

import random

import pytest
import transformers
from tiny_models import (
    LIMITS,
    assert_greedy,
    assert_no_page_taken,
    assert_same_logits,
    count_calls,
    oracle,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.csrc.runtime import device as cpu
from torch_ferrum.runner.config import EngineConfig, SamplingParams
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.engine.kv_cache import cache_bytes, pages_for
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Scheduler


@pytest.fixture(scope="module", params=["gemma3_text", "mistral"])
def windowed(request, tmp_path_factory):
    """With a window of 24, in two layers of three or in all."""
    return save(tmp_path_factory.mktemp("windowed"), request.param)


@pytest.mark.parametrize("drafts", [False, True])
def test_long_sequences_hold_few_window_pages_and_stay_right(drafts, windowed, load, llama):
    llm, model = load(windowed, draft_model=llama if drafts else None), oracle(windowed)
    prompts = random_prompts(600, 5, 590, 333)
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, [40, 400, 50, 300]), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert llm._engine.executor.memory.pages[24] == 64  # the pool never grew
    assert_same_logits(llm, model, prompts[3])
    assert_no_page_taken(llm)


def test_a_conversation_reuses_its_pages(windowed, load, monkeypatch):
    llm, (question, follow_up) = load(windowed), random_prompts(200, 5)
    longer = question + tokens(llm, [question], 50)[0] + follow_up
    steps = count_calls(monkeypatch, Executor, "_run_prefill")
    assert_greedy(oracle(windowed), longer, tokens(llm, [longer], 9)[0])
    assert [step.counts for _, step in steps] == [[255 - 240]]


def test_branching_prompts_in_cramped_pools(windowed, load):
    draw, pieces = random.Random(0), random_prompts(16, 48, 7, 25, 32)
    prompts = [[token for piece in draw.choices(pieces, k=draw.randint(1, 4)) for token in piece] for _ in range(60)]
    lengths, cramped, model = (
        [draw.choice([1, 3, 20, 40]) for _ in prompts],
        load(windowed, kv_cache_tokens=256),
        oracle(windowed),
    )
    for prompt, new_tokens in zip(prompts, tokens(cramped, prompts, lengths), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert_no_page_taken(cramped)


@pytest.mark.parametrize("limits", [{None: 40, 24: 9}, {None: 14, 40: 30, 1: 7}, {17: 8}], ids=str)
def test_every_key_that_a_step_reads_is_the_right_one(limits):
    """Plays the device: each slot holds the tokens up to its own."""
    draw, plan = (
        random.Random(0),
        Scheduler(EngineConfig(max_batch=4, chunk_tokens=37), limits, Pace(decode_steps=4, tile_rows=8)),
    )
    prompts = [[token for token in draw.choices(range(2), k=draw.randint(1, 6)) for _ in range(20)] for _ in range(150)]
    plan.waiting.add(Request(prompt, len(prompt) + draw.choice([1, 9, 70]), SamplingParams()) for prompt in prompts)
    slots, reused = {}, 0

    def slot(request, pool, position):
        return pool, request.tables[pool].pages[position // 16], position % 16

    def text(request, position):
        return bytes(request.tokens[: position + 1]).ljust(position + 1, b"\0")

    while step := plan.next_step():
        spans = [(request, request.cached, request.cached + count) for request, count in zip(*step, strict=True)]
        reused += sum(start > 0 and start % 16 == 0 and request.row is None for request, start, _ in spans)
        for pool, window in enumerate(limits):
            for request, start, end in spans:
                slots |= {slot(request, pool, at): text(request, at) for at in range(start, end)}
            for request, start, end in spans:
                visible = range(max(start + 1 - window, 0) if window else 0, end)
                assert all(slots[slot(request, pool, at)] == text(request, at) for at in visible)
        for request in plan.advance(step):
            while len(request.tokens) < request.length:
                request.accept(0)
    assert not plan.waiting
    assert reused > 20


def gemma3_4b_cache():
    """Its layers, window and context. The other sizes only scale the bytes of a page."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    context = {"sliding_window": 1024, "max_position_embeddings": 131072}
    return transformers.Gemma3TextConfig(num_hidden_layers=34, vocab_size=16, head_dim=16, **sizes, **context)


def test_gemma3_at_32000_tokens_takes_about_a_quarter_of_the_memory(monkeypatch):
    llm = LLM.from_config(gemma3_4b_cache(), "cpu")
    monkeypatch.setattr(type(llm.model.blocks[0]), "forward", lambda self, x, batch, cache, rows: x[:1])
    assert len(tokens(llm, [[1] * 32_000], 2, ignore_eos=True)[0]) == 2
    assert sum(part.nbytes for cache in llm._engine.executor.memory.caches for part in cache) < 0.26 * cache_bytes(
        llm.model, pages_for(32_000)
    )


def test_the_memory_that_windows_save_makes_for_a_longer_context(monkeypatch):
    page = cache_bytes(LLM.from_config(gemma3_4b_cache(), "cpu").model, 1)
    monkeypatch.setattr(cpu, "free_bytes", lambda device: 1000 * page)
    llm = LLM.from_config(gemma3_4b_cache(), "cpu", **LIMITS)
    assert llm.context_length > 3 * 800 * 16
    full, window = (pool.limit for pool in llm._engine.scheduler.blocks.pools)
    assert 5 * full + 29 * window <= 34 * 800
