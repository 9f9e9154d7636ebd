"""Prefix caching for recurrent layers. On the CPU, snapshots are at least 32 tokens apart."""

import random

import pytest
from tiny_models import add_predictor, assert_no_page_taken, random_prompts, save, tokens

from torch_ferrum.runner.engine.kv_cache import cache_bytes


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return add_predictor(save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text"))


@pytest.fixture
def load(load):
    return lambda folder, **settings: load(folder, **{"chunk_tokens": 512} | settings)


@pytest.mark.parametrize("speculate", [False, True])
def test_a_second_turn_starts_near_the_end_of_the_first(speculate, hybrid, load, computed):
    llm, plain = load(hybrid, speculate=speculate), load(hybrid, reuse_prefixes=False)
    question, follow_up = random_prompts(210, 5)
    (reply,) = tokens(llm, [question], 100)
    # Some chat templates keep the reply, and some drop the thinking that the prompt has opened.
    for turn, reused in ((question + reply + follow_up, 288), (question[:-4] + follow_up, 192)):
        computed()
        answer = tokens(llm, [turn], 9)
        assert computed() == len(turn) - reused
        assert answer == tokens(plain, [turn], 9)


def test_prompts_of_one_call_share_their_start_from_the_third_on(hybrid, load, computed):
    start, *ends = random_prompts(100, 30, 31, 32, 33)
    prompts = [start + end for end in ends]
    together = tokens(load(hybrid), prompts, 9)
    assert computed() == sum(map(len, prompts)) - 2 * 96 + 1  # the first decodes beside the others
    assert together == tokens(load(hybrid, reuse_prefixes=False), prompts, 9)


def test_a_long_prompt_leaves_snapshots_on_its_way(hybrid, load, computed):
    llm, (document, *questions) = load(hybrid, chunk_tokens=100), random_prompts(250, 60, 20)
    tokens(llm, [document + questions[0]], 1)
    computed()
    answer = tokens(llm, [document + questions[1]], 9)
    assert computed() == 270 - 192
    assert answer == tokens(load(hybrid), [document + questions[1]], 9)


def test_samples_share_their_prompt_even_without_prefix_caching(hybrid, load, computed):
    llm, prompts = load(hybrid, reuse_prefixes=False), random_prompts(90)
    samples = tokens(llm, prompts, 9, n=3, temperature=1, seed=4)
    assert computed() == 3 * 90 - 2 * 80
    assert samples == tokens(llm, prompts * 3, 9, temperature=1, seed=[4, 5, 6])
    assert computed() == 3 * 90


def test_new_weights_drop_the_snapshots(hybrid, load, computed):
    llm, prompts = load(hybrid), random_prompts(90)
    tokens(llm, prompts, 1)
    llm.update_weights({"model.norm.weight": llm._model.norm.to_stored() / 2})
    tokens(llm, prompts, 1)
    assert computed() == 2 * 90


@pytest.mark.parametrize(("snapshots", "speculate"), [(0, False), (1, True), (3, False)])
def test_branching_prompts_within_a_budget(snapshots, speculate, hybrid, load):
    draw, pieces = random.Random(0), random_prompts(48, 40, 9)
    prompts = [[token for piece in draw.choices(pieces, k=draw.randint(1, 3)) for token in piece] for _ in range(24)]
    lengths = [draw.choice([1, 3, 20, 70]) for _ in prompts]
    options = {"temperature": 1, "seed": 3, "stop_token_ids": range(4)}
    llm = load(hybrid, kv_cache_tokens=400, chunk_tokens=72, state_snapshots=snapshots, speculate=speculate)
    expected = tokens(load(hybrid, reuse_prefixes=False), prompts, lengths, **options)
    assert tokens(llm, prompts, lengths, **options) == expected
    assert_no_page_taken(llm)
    slot = sum(cache_bytes(model, slots=1) for model in llm._engine._models)
    assert sum(each.nbytes for each in llm._engine._snapshots.snapshots.values()) == snapshots * slot
