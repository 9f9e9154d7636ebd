"""Draft tokens save steps and change no token."""

import collections
import itertools

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    CONTEXT,
    LIMITS,
    assert_no_page_taken,
    count_calls,
    edit_config,
    edit_weights,
    oracle,
    oracle_logits,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.config import SamplingParams
from torch_ferrum.runner.engine import metadata, speculation
from torch_ferrum.runner.engine.draft_layout import Drafts
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.engine.loop import Engine
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.verifier import Verifier

SETTINGS = {
    "greedy": {},
    "sampled": {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "seed": 5},
    "penalized": {"temperature": 0.3, "repetition_penalty": 1.5, "seed": 5},
    "adjusted": {"frequency_penalty": 0.2, "presence_penalty": 0.3, "min_new_tokens": 9, "logit_bias": {7: 2}},
}


@pytest.fixture
def draft(folder):
    """Like `llama`, but often of another mind."""
    torch.manual_seed(0)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    edit_weights(folder, {"lm_head.weight": head + 0.06 * torch.randn_like(head)})
    return folder


def first_drafts(texts, most, pace=None):
    requests = [Request(text, 999, SamplingParams(), cached=len(text) - 1, capacity=len(text) + most) for text in texts]
    drafts = speculation.PromptLookup(pace or Pace()).plan(requests, [0] * len(texts))
    return [forecast[:count] for count, forecast in zip(*drafts, strict=True)] if drafts else [[]] * len(texts)


@pytest.mark.parametrize(
    ("text", "most", "guess"),
    [
        ("a", 15, ""),
        ("abcd", 15, ""),
        ("abcdb", 15, "c"),
        ("abcd ab", 15, "cd"),
        ("abX1abY2ab", 15, "Y2"),
        ("1ab234 ab5678 1ab", 15, "234 a"),
        ("abcdefghijklmnop abcd", 15, "efghi"),
        ("abcdefghijklmnop abcd", 2, "ef"),
        ("abababababab", 5, "ababa"),
    ],
)
def test_look_up(text, most, guess):
    assert bytes(first_drafts([list(text.encode())], most)[0]).decode() == guess


def test_look_up_can_leave_short_matches():
    assert first_drafts([[1, 2, 3, 1, 2]], 15, Pace(verify_cost=2)) == [[]]


@pytest.mark.parametrize("settings", SETTINGS)
def test_guesses_that_go_wrong_at_any_place(settings, load, llama, monkeypatch):
    prompts, lengths, options = random_prompts(3, 40, 17), [150, 9, 61], SETTINGS[settings]
    expected = tokens(load(llama), prompts, lengths, **options)
    texts = [prompt + new for prompt, new in zip(prompts, expected, strict=True)]

    def look_up(known, most):
        text = next(text for text in texts if text[: len(known)] == list(map(ord, known)))
        ahead = enumerate(text[len(known) :][: min(most, len(known) % 23)], len(known))
        return speculation.Forecast(16, [0 if at % 7 == 0 else token for at, token in ahead])

    monkeypatch.setattr(speculation, "look_up", look_up)
    llm, steps = load(llama, speculate=True), count_calls(monkeypatch, Engine, "_collect")
    assert tokens(llm, prompts, lengths, **options) == expected
    assert len(steps) < 100
    assert_no_page_taken(llm)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("batch", [1, 3, 20])
def test_a_draft_model(batch, settings, load, llama, draft, monkeypatch):
    prompts, lengths = random_prompts(*range(2, 3 * batch, 3)), [50 - 2 * index for index in range(batch)]
    options = SETTINGS[settings] | {"stop_token_ids": [7]}
    expected = tokens(load(llama), prompts, lengths, **options)
    llm = load(llama, draft_model=draft, max_batch=12, kv_cache_tokens=512)
    checks = count_calls(monkeypatch, Verifier, "run")
    assert tokens(llm, prompts, lengths, **options) == expected
    assert checks
    assert_no_page_taken(llm)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_perfect_draft_is_always_right_also_on_shared_pages(settings, load, llama, monkeypatch):
    monkeypatch.setattr(speculation, "DRAFT_CHANCE", 1)
    llm, (prompt,) = load(llama, draft_model=llama, max_batch=1, chunk_tokens=1), random_prompts(17)
    longer = prompt + tokens(llm, [prompt], 32, **SETTINGS[settings])[0]
    steps = count_calls(monkeypatch, Engine, "_collect")
    tokens(llm, [longer], 41, **SETTINGS[settings])
    assert len(steps) == 1 + 40 // speculation.DRAFT_PASSES


@pytest.mark.parametrize(("wrong_every", "most_steps", "most_verified"), [(999, 30, 30), (1, 200, 20)])
def test_drafts_grow_while_right_and_end_once_wrong(wrong_every, most_steps, most_verified, load, llama, monkeypatch):
    (expected,) = tokens(load(llama), [[5]], 200)

    def look_up(known, count):
        ahead = enumerate(expected[len(known) - 1 :][:count], len(known))
        return speculation.Forecast(16, [(token + (at % wrong_every == 0)) % 320 for at, token in ahead])

    monkeypatch.setattr(speculation, "look_up", look_up)
    steps, verified = count_calls(monkeypatch, Engine, "_collect"), count_calls(monkeypatch, Verifier, "run")
    assert tokens(load(llama, speculate=True), [[5]], 200) == [expected]
    assert len(steps) <= most_steps
    assert len(verified) <= most_verified


def test_the_host_runs_ahead_of_drafts(load, llama, monkeypatch):
    llm, ahead, run = load(llama, draft_model=llama), [], Verifier.run
    monkeypatch.setattr(
        Verifier, "run", lambda *args, **kwargs: ahead.append(len(llm._engine._queued)) or run(*args, **kwargs)
    )
    tokens(llm, [[5]], 200)
    assert ahead.count(llm._engine._pace.lead) >= len(ahead) - 2 > 20


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_plain_step_follows_drafts_without_a_wait(settings, load, llama, monkeypatch):
    """Drafts come and go, also where the block table gets wider."""
    prompts, options, turns = random_prompts(3, CONTEXT - 90), SETTINGS[settings], itertools.cycle([5, 0, 2, 3, 0, 0])
    monkeypatch.setattr(metadata, "NARROWEST_CONTEXT", 16)
    monkeypatch.setattr(
        speculation.DraftModel,
        "_choose",
        lambda self, rows, _, rooms: Drafts([min(next(turns), *rooms)] * len(rows), []),
    )
    llm, shifted = load(llama, draft_model=llama), count_calls(monkeypatch, Executor, "run_shifted")
    assert tokens(llm, prompts, 80, **options) == tokens(load(llama), prompts, 80, **options)
    assert len(shifted) >= 8 * llm._engine._pace.lead
    assert_no_page_taken(llm)


def test_a_neighbours_drafts_make_no_table_wider_than_the_context(load, folder, monkeypatch):
    """The memory for a step's metadata has no room for one."""

    def choose(self, requests, pending, rooms):
        wanted = [0 if any(pending) else 1 if each.prompt_length > 3 else 8 for each in requests]
        return Drafts([*map(min, wanted, rooms)], [[0] * 8] * len(requests))

    edit_config(folder, max_position_embeddings=256)
    monkeypatch.setattr(speculation.PromptLookup, "_choose", choose)
    prompts, steps = random_prompts(236, 3), count_calls(monkeypatch, metadata, "prepare_decode")
    assert tokens(load(folder, speculate=True), prompts, 60) == tokens(load(folder), prompts, 60)
    assert max(width for _, _, width, _ in steps) == metadata.table_width(256)


def test_drafts_that_lost_time_need_a_better_match():
    speculator = speculation.PromptLookup(Pace(lead=1, verify_cost=0.5, token_cost=0.01))

    def drafts_after(match):
        text = [*range(40), *range(match)]
        request = Request(text, 999, SamplingParams(), cached=len(text) - 1, capacity=999)
        return speculator.plan([request], [0])

    assert not drafts_after(1)
    assert not speculator.expects_drafts
    assert drafts_after(2)
    speculator.note(8, 0)
    assert not drafts_after(2)
    assert drafts_after(16)
    assert not speculator.expects_drafts
    speculator.note(15, 15)
    assert speculator.expects_drafts
    assert drafts_after(2)


def test_sampling_keeps_the_models_distribution(llama, draft):
    """Chi-squared over the second and third tokens, which are drawn while guesses are checked."""
    llm, model, draws = LLM(llama, "cpu", draft_model=draft, max_batch=4), oracle(llama), 2000
    chances = {(): 1.0}
    for _ in range(3):
        tops = {path: oracle_logits(model, [5, *path])[-1].topk(2) for path in chances}
        chances = {
            (*path, token): chances[path] * chance
            for path, top in tops.items()
            for token, chance in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
        }
    drawn = tokens(llm, [[5]] * draws, 4, temperature=1, top_k=2, seed=range(draws))
    counts = collections.Counter(tuple(each[:3]) for each in drawn)
    assert counts.keys() <= chances.keys()
    surprise = sum((counts[path] - draws * chance) ** 2 / (draws * chance) for path, chance in chances.items())
    assert surprise < 24.3  # the 99.9th percentile for 7 degrees of freedom


def test_stops_and_the_end_of_the_context(load, llama):
    plain, llm = load(llama), load(llama, draft_model=llama)
    text = plain.generate("héllo", 60)[0].text
    stop = next(part for at in range(10, len(text)) if (part := text[at : at + 3]).isascii())
    assert "".join(llm.stream("héllo", 60, stop=stop)) == text.partition(stop)[0]
    prompts = random_prompts(CONTEXT - 6, CONTEXT - 1)
    assert tokens(llm, prompts, 99) == tokens(plain, prompts, 99)


def test_a_draft_that_does_not_fit(llama, folder, tmp_path):
    with pytest.raises(ValueError, match="draft_model must have the model's vocabulary of 320 tokens, got 300"):
        LLM(llama, "cpu", draft_model=save(tmp_path / "other", vocab_size=300))
    edit_config(folder, max_position_embeddings=20)
    with pytest.raises(ValueError, match="the draft model's context holds 20"):
        LLM(llama, "cpu", draft_model=folder, **LIMITS).generate(random_prompts(21))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("padded", ["model", "draft"])
def test_a_draft_with_the_same_tokens_and_other_padding(padded, settings, load, llama, folder, monkeypatch):
    weights = load_file(folder / "model.safetensors")
    tables = ("model.embed_tokens.weight", "lm_head.weight")
    edit_weights(folder, {name: torch.cat([weights[name], -weights[name][:32]]) for name in tables})
    edit_config(folder, vocab_size=352)
    model, draft = (folder, llama) if padded == "model" else (llama, folder)
    expected = tokens(load(model), [[5], [6, 7]], 60, **SETTINGS[settings])
    verified = count_calls(monkeypatch, Verifier, "run")
    assert tokens(load(model, draft_model=draft), [[5], [6, 7]], 60, **SETTINGS[settings]) == expected
    assert verified


@pytest.mark.hub
def test_a_real_model_copies_text_in_few_steps(monkeypatch):
    name, steps = "HuggingFaceTB/SmolLM2-135M-Instruct", count_calls(monkeypatch, Engine, "_collect")
    text = "Iron is the most common element on Earth by mass, and forms much of the planet's outer and inner core.\n"
    expected = tokens(LLM(name, "cpu", "float32"), [3 * text], 24)
    steps.clear()
    assert tokens(LLM(name, "cpu", "float32", speculate=True), [3 * text], 24) == expected
    assert len(steps) < 8
