"""Sampling, stopping and streaming."""

import json

import pytest
import torch
from tiny_models import (
    CONTEXT,
    LIMITS,
    assert_greedy,
    assert_no_page_taken,
    edit_weights,
    oracle,
    random_prompts,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.engine.executor import Executor

SAMPLING = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01}


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_after_eviction(penalty, load, llama):
    roomy, cramped = load(llama), load(llama, kv_cache_tokens=128)
    prompts, lengths, seeds = random_prompts(3, 20, 40, 9, 14), [60, 7, 45, 30, 52], [0, -1, 2**70, 7, 8]
    options = SAMPLING | {"repetition_penalty": penalty}
    alone = [tokens(roomy, [p], n, seed=s, **options)[0] for p, n, s in zip(prompts, lengths, seeds, strict=True)]
    assert list(map(len, alone)) == lengths
    assert tokens(roomy, prompts, lengths, seed=seeds, **options) == alone
    assert tokens(cramped, prompts, lengths, seed=seeds, **options) == alone
    assert tokens(roomy, prompts[:1], 60, seed=1, **options) != alone[:1]


def test_unseeded_prompts_differ_and_follow_torchs_seed(load, llama):
    llm = load(llama)
    torch.manual_seed(3)
    first, second = tokens(llm, [[5], [5]], 12, temperature=1)
    assert first != second
    torch.manual_seed(3)
    assert tokens(llm, [[5], [5]], 12, temperature=1) == [first, second]


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_each_filter_at_its_tightest_is_greedy(option, load, llama):
    llm = load(llama)
    assert tokens(llm, [[5, 6]], 12, temperature=2, **option) == tokens(llm, [[5, 6]], 12)


def test_repetition_penalty_equals_transformers(load, llama):
    llm, (prompt,) = load(llama), random_prompts(70)
    expected = oracle(llama).generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.7)[0, 70:]
    assert tokens(llm, [[1, 2], prompt], [9, 30], repetition_penalty=1.7)[1] == expected.tolist()
    assert tokens(llm, [prompt], 30)[0] != expected.tolist()


@pytest.mark.parametrize("limits", [{}, {"speculate": True}])
def test_the_models_suppressed_tokens_are_never_drawn(limits, load, llama, folder):
    prompt = [5, 6, 7, 5, 6]
    suppressed = tokens(load(llama), [prompt], 8)[0][::3]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*suppressed, 10**6]}))
    llm, expected = load(folder, **limits), oracle(folder).generate(torch.tensor([prompt]), max_new_tokens=20)
    assert tokens(llm, [prompt], 20) == [expected[0, len(prompt) :].tolist()]
    (drawn,) = tokens(llm, [prompt], 20, temperature=1, logit_bias={suppressed[0]: 100})
    assert not {*drawn} & {*suppressed}


def test_suppressed_tokens_must_be_ids(load, folder):
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": ["<image>"]}))
    with pytest.raises(ValueError, match="suppress_tokens must be a list of token ids"):
        load(folder)


def test_stop_tokens(load, llama, folder):
    (full,) = tokens(load(llama), [[5]], 20)
    stopped = full[: full.index(full[6]) + 1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [full[6]]}))
    llm = load(folder)
    (result,) = llm.generate([[5]], 20)
    assert (result.token_ids, result.finish_reason) == (stopped, "stop")
    assert result.text == llm.tokenizer.decode(stopped[:-1]) == "".join(llm.stream([5], 20))
    assert tokens(llm, [[5]], 20, ignore_eos=True) == [full]
    assert tokens(llm, [[5]], 20, ignore_eos=True, stop_token_ids=[full[6]]) == [stopped]
    assert_no_page_taken(llm)


@pytest.mark.parametrize("listed", [True, False], ids=["id in tokenizer_config.json", "id only in tokenizer.json"])
def test_the_end_token_of_the_tokenizer_stops_though_no_config_names_it(listed, llama, folder):
    llm = LLM(llama, "cpu", **LIMITS)
    (full,) = tokens(llm, [[5]], 20)
    end = llm.tokenizer.convert_ids_to_tokens(full[6])
    llm.tokenizer.add_special_tokens({"eos_token": end})
    llm.tokenizer.save_pretrained(folder)
    if listed:
        fields = {"eos_token": {"content": end}, "added_tokens_decoder": {full[6]: {"content": end}}}
        (folder / "tokenizer_config.json").write_text(json.dumps(fields))
        (folder / "tokenizer.json").unlink()
    (folder / "generation_config.json").unlink()
    assert tokens(LLM(folder, "cpu", **LIMITS), [[5]], 20) == [full[: full.index(full[6]) + 1]]


def test_the_cpu_runs_no_step_after_a_stop(llama, monkeypatch):
    llm, steps, run = LLM(llama, "cpu", **LIMITS), [], Executor.run
    (full,) = tokens(llm, [[5]], 20)
    monkeypatch.setattr(Executor, "run", lambda self, step, *rest: steps.append(step) or run(self, step, *rest))
    assert len(tokens(llm, [[5]], 20, stop_token_ids=[full[6]])[0]) == len(steps)


def test_stop_strings_and_streams(load, llama):
    llm = load(llama)
    (full,) = llm.generate("héllo", 60)
    assert full.text == llm.tokenizer.decode(full.token_ids) == "".join(llm.stream("héllo", 60))
    stop = next(pair for at in range(10, len(full.text)) if (pair := full.text[at : at + 3]).isascii())
    (result,) = llm.generate("héllo", 60, stop=["never said", stop])
    assert (result.text, result.finish_reason) == (full.text.partition(stop)[0], "stop")
    assert len(result.token_ids) < 60
    assert "".join(llm.stream("héllo", 60, stop=stop)) == result.text


def test_strings_ids_and_chats_mix(llama):
    llm = LLM(llama, "cpu", **LIMITS)
    text = "<user>hi<bot>"
    ids = llm.tokenizer.encode(text)
    results = tokens(llm, [text, ids, torch.tensor(ids), [{"role": "user", "content": "hi"}]], 5)
    assert results == results[:1] * 4
    assert llm.generate([]) == []
    assert tokens(llm, [ids, ids], [0, 5]) == [[], results[0]]


def test_generation_ends_at_the_context(load, llama):
    prompts = random_prompts(CONTEXT - 6, CONTEXT)
    results = load(llama).generate(prompts, 10**12)
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(7, "length"), (1, "length")]
    assert_greedy(oracle(llama), prompts[0], results[0].token_ids)


@pytest.mark.parametrize(("temperature", "where"), [(0, "prompt"), (0, "decode"), (1, "prompt"), (1, "decode")])
def test_nan_logits_raise_and_leave_the_llm_usable(temperature, where, load, llama, folder):
    options = {"temperature": temperature, "seed": 0}
    first, second = tokens(load(llama), [[5], [6]], 8, **options)
    poisoned = 5 if where == "prompt" else next(token for token in first[1:6] if token not in [6, *second])
    table = oracle(llama).model.embed_tokens.weight.index_fill(0, torch.tensor(poisoned), torch.nan)
    edit_weights(folder, {"model.embed_tokens.weight": table})
    llm = load(folder)
    with pytest.raises(FloatingPointError, match="not finite"):
        llm.generate([[5]], 20, **options)
    assert_no_page_taken(llm)
    assert tokens(llm, [[6]], 8, **options) == [second]


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("options", [{}, SAMPLING, {"repetition_penalty": 1.3}], ids=["greedy", "sampled", "penalized"])
def test_one_nan_row_of_the_head_raises_in_any_step(options, speculate, load, llama):
    llm = load(llama, speculate=speculate)
    stream = llm.stream([5, 6] * 9, 200, seed=0, **options)
    next(stream)
    llm.model.lm_head.weight[77, 3] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        list(stream)
    with pytest.raises(FloatingPointError, match="after token 1 are not finite"):
        llm.generate([[5]], 1, **options)
    assert_no_page_taken(llm)


@pytest.mark.parametrize("top_k", [-1, None])
def test_other_ways_to_turn_top_k_off(top_k, llama):
    llm, options = LLM(llama, "cpu", **LIMITS), {"temperature": 2, "seed": 0}
    assert tokens(llm, [[5]], 12, top_k=top_k, **options) == tokens(llm, [[5]], 12, **options)
