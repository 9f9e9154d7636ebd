"""Prompts that start alike share KV pages."""

import random

import pytest
from tiny_models import assert_no_page_taken, random_prompts, tokens

from torch_ferrum.runner.engine.block_pool import PagePool, extend_hashes


@pytest.mark.parametrize(("length", "again"), [(15, 15), (16, 16), (17, 1), (96, 16), (100, 4)])
def test_a_repeated_prompt_runs_only_its_last_page(length, again, load, llama, computed):
    llm, prompts = load(llama), random_prompts(length)
    first = tokens(llm, prompts, 20)
    assert computed() == length
    assert (tokens(llm, prompts, 20), computed()) == (first, again)
    assert_no_page_taken(llm)


def test_it_can_be_turned_off(load, llama, computed):
    llm, prompts = load(llama, reuse_prefixes=False), random_prompts(50)
    tokens(llm, prompts * 2, 1)
    tokens(llm, prompts, 1)
    assert computed() == 150


def test_prompts_of_one_step_share_pages(load, llama, computed):
    start, *ends = random_prompts(64, 3, 4, 5)
    prompts = [start + end for end in ends]
    together = tokens(load(llama, chunk_tokens=128), prompts, 9)
    assert computed() == 64 + 3 + 4 + 5
    assert together == tokens(load(llama, reuse_prefixes=False), prompts, 9)


def test_a_conversation_reuses_the_answer_too(load, llama, computed):
    llm, (question, follow_up) = load(llama), random_prompts(20, 5)
    longer = question + tokens(llm, [question], 50)[0] + follow_up
    computed()
    answer = tokens(llm, [longer], 9)
    assert computed() == 75 - 64
    assert answer == tokens(load(llama), [longer], 9)


def test_the_same_tokens_after_another_start_are_not_shared(load, llama, computed):
    llm, (first, second, rest) = load(llama), random_prompts(16, 16, 40)
    tokens(llm, [first + rest], 1)
    tokens(llm, [second + rest], 1)
    assert computed() == 2 * 56


def test_old_prefixes_give_way_before_the_cache_grows(load, llama):
    llm = load(llama)
    for prompt in random_prompts(*[300] * 6):
        tokens(llm, [prompt], 2)
    assert llm._engine.executor.memory.pages[None] == 64


def test_branching_prompts_in_a_cramped_pool(load, llama):
    draw, pieces = random.Random(0), random_prompts(16, 16, 7, 9, 32)
    prompts = [[token for piece in draw.choices(pieces, k=draw.randint(1, 4)) for token in piece] for _ in range(120)]
    lengths = [draw.choice([1, 3, 20, 40]) for _ in prompts]
    options = {"temperature": 1, "seed": 3, "repetition_penalty": 1.2, "stop_token_ids": range(4)}
    cramped, expected = (
        load(llama, kv_cache_tokens=192),
        tokens(load(llama, reuse_prefixes=False), prompts, lengths, **options),
    )
    assert tokens(cramped, prompts, lengths, **options) == expected
    assert_no_page_taken(cramped)


def hashed(ids):
    extend_hashes(hashes := [], ids)
    return hashes


def test_the_pool_only_finds_pages_that_hold_the_prefix():
    draw, pool, holds, running, hits = random.Random(0), PagePool(12), {}, [], 0
    for _ in range(5000):
        ids = [token for token in draw.choices(range(2), k=draw.randint(1, 4)) for _ in range(16)]
        if len(running) == 3 or (running and draw.random() < 0.4):
            ids, pages = running.pop(draw.randrange(len(running)))
            pool.remember(hashed(ids), pages)
            pool.give_back(pages)
            continue
        shared = pool.find((known := hashed(ids[: draw.choice([0, -1])]))[: pool.longest_prefix(known)])
        assert [holds[page] for page in shared] == [ids[: 16 * count] for count in range(1, len(shared) + 1)]
        pool.share(shared)
        own = pool.take(len(ids) // 16 - len(shared))
        assert not set(own) & {page for _, pages in running for page in pages}
        holds |= {page: ids[: 16 * count] for count, page in enumerate(own, len(shared) + 1)}
        running.append((ids, shared + own))
        pool.remember(hashed(ids), shared + own)
        hits += len(shared)
    assert hits > 500
