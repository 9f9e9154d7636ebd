"""Running requests that share pages attend to those together."""

import random

import pytest
from tiny_models import assert_greedy, assert_no_page_taken, count_calls, oracle, random_prompts, save, tokens

from torch_ferrum.runner.config import SamplingParams
from torch_ferrum.runner.engine import cascade
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.engine.request import BlockTable, Request


def groups_of(*tables, pages_needed=1):
    requests = [
        Request([0], 2, SamplingParams(), cached=16 * len(pages), tables=[BlockTable(pages)]) for pages in tables
    ]
    found = cascade._find_groups(requests, 0, cascade.WORTHWHILE_BYTES // (16 * pages_needed))
    return sorted((group.members, group.pages) for group in found if group.members)


def test_the_groups_are_those_that_save_most():
    assert groups_of([1, 2, 3, 4], [7], [1, 2, 3, 5], [1, 2, 3]) == [([0, 2, 3], 3), ([1], 0)]
    assert groups_of([1, 2, 3], [1, 4, 5], [1, 2, 3], [1, 4, 5]) == [([0, 2], 3), ([1, 3], 3)]
    assert groups_of([1, 2, 3], [1, 2, 4], [1, 2, 3], [1, 2, 5]) == [([0, 1, 2, 3], 2)]


def test_a_small_saving_is_not_worth_the_launches():
    assert groups_of([1, 2], [1, 2], [1, 3], pages_needed=4) == []
    assert groups_of([1, 2], [3, 4]) == groups_of([1, 2]) == []


def interleaved_prompts():
    """Two prefixes and none, in a shuffled order."""
    first, second, *tails = random_prompts(70, 37, *range(1, 30, 3))
    prompts = [prefix + tail for prefix, tail in zip([first, second, []] * 4, tails, strict=False)]
    random.Random(0).shuffle(prompts)
    return prompts


@pytest.mark.parametrize("settings", [{}, {"chunk_tokens": 48, "max_batch": 5}, {"kv_cache_tokens": 256}], ids=str)
def test_the_tokens_are_those_of_each_prompt_alone(settings, load, llama, monkeypatch):
    prompts, counts = interleaved_prompts(), [random.Random(at).randrange(1, 24) for at in range(10)]
    expected = tokens(load(llama, reuse_prefixes=False), prompts, counts)
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    llm, steps = load(llama, **settings), count_calls(monkeypatch, Executor, "_run_cascade")
    assert tokens(llm, prompts, counts) == expected
    assert {max(step.counts) == 1 for _, step, _ in steps} == {False, True}  # decoding, and with prompts
    assert_no_page_taken(llm)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3"])
def test_other_families(family, load, tmp_path, monkeypatch):
    """Gemma's window layers take no part."""
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    llm, steps = load(save(tmp_path, family)), count_calls(monkeypatch, Executor, "_run_cascade")
    prompts, model = interleaved_prompts(), oracle(tmp_path)
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 20), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert steps


@pytest.mark.parametrize("feature", ["kv_cache_dtype", "speculate", "draft_model"])
def test_samples_and_their_logprobs_beside_other_features(feature, load, llama, monkeypatch):
    settings = {feature: {"kv_cache_dtype": "int8", "speculate": True, "draft_model": llama}[feature]}
    options = {"n": 2, "temperature": 0.7, "seed": 1, "logprobs": 1, "frequency_penalty": 0.5}
    expected = load(llama, **settings).generate(interleaved_prompts(), 12, **options)
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    llm, steps = load(llama, **settings), count_calls(monkeypatch, Executor, "_run_cascade")
    for result, alone in zip(llm.generate(interleaved_prompts(), 12, **options), expected, strict=True):
        assert result.token_ids == alone.token_ids
        assert result.logprobs == pytest.approx(alone.logprobs, abs=0.05 if feature == "kv_cache_dtype" else 1e-3)
    assert steps
