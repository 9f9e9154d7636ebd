"""Log-probabilities, against transformers."""

import pytest
import torch
from tiny_models import count_calls, oracle, oracle_logits, random_prompts, tokens

from torch_ferrum.runner.engine.verifier import Verifier


def assert_logprobs(expected, ids, logprobs, top_logprobs, top):
    """`expected` has a row of log-probabilities for each of `ids`."""
    assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-3)
    for row, best in zip(expected, top_logprobs, strict=True):
        assert list(best.values()) == pytest.approx(row.topk(top).values.tolist(), abs=1e-3)
        assert list(best.values()) == pytest.approx(row[list(best)].tolist(), abs=1e-3)


def assert_result(model, result, top):
    rows = oracle_logits(model, result.prompt_token_ids + result.token_ids).log_softmax(-1)
    new = rows[len(result.prompt_token_ids) - 1 : -1]
    assert_logprobs(new, result.token_ids, result.logprobs, result.top_logprobs, top)


@pytest.mark.parametrize("top", [0, 3])
@pytest.mark.parametrize("options", [{}, {"temperature": 2, "top_k": 9, "repetition_penalty": 1.5, "seed": 1}])
def test_logprobs_are_the_models_own_through_preemptions(load, llama, options, top):
    llm, model, prompts = load(llama, kv_cache_tokens=128), oracle(llama), random_prompts(40, 3, 17, 50)
    results = llm.generate(prompts, 30, logprobs=top, **options)
    assert [result.token_ids for result in results] == tokens(llm, prompts, 30, **options)
    for result in results:
        assert_result(model, result, top)


def test_logprobs_of_accepted_drafts(load, llama, monkeypatch):
    monkeypatch.setattr("torch_ferrum.runner.engine.loop.pass_cost", lambda model: 1 if model is draft else 100)
    draft, verified = None, count_calls(monkeypatch, Verifier, "run")
    llm = load(llama, draft_model=llama)
    draft, llm._engine._is_intact = llm._engine._draft, False
    for result in llm.generate(random_prompts(5, 9), 25, logprobs=2, temperature=1):
        assert_result(oracle(llama), result, 2)
    assert verified


def test_logprobs_end_with_the_stop_token_and_are_absent_unless_asked_for(load, llama):
    llm = load(llama)
    (plain,) = llm.generate([[1, 2]], 20)
    stream = llm.stream([1, 2], 20, logprobs=1, stop_token_ids=[plain.token_ids[5]])
    list(stream)
    assert stream.finish_reason == "stop"
    assert_result(oracle(llama), stream, 1)
    assert plain.logprobs is plain.top_logprobs is None


def test_logprobs_of_a_16_bit_model_are_not_rounded(load, llama):
    llm = load(llama, dtype=torch.bfloat16)
    (result,) = llm.generate([[1]], 1, logprobs=1024)
    (best,) = result.top_logprobs
    assert len(best) == llm.config.vocab_size
    assert torch.tensor(list(best.values())).exp().sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("value", [-1, True, 1.0, 1025])
def test_a_bad_count_is_refused(load, llama, value):
    with pytest.raises(ValueError, match="logprobs must be None or an integer from 0 to 1024"):
        load(llama).generate([[1]], logprobs=value)
