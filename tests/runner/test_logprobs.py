"""Log-probabilities, against transformers."""

import pytest
import torch
from test_text import sentencepiece_style
from tiny_models import (
    CONTEXT,
    VOCABULARY,
    assert_no_page_taken,
    count_calls,
    oracle,
    oracle_logits,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.engine import scoring
from torch_ferrum.runner.engine.logprobs import log_probabilities
from torch_ferrum.runner.engine.scheduler import Scheduler
from torch_ferrum.runner.engine.verifier import Verifier
from torch_ferrum.runner.text import decode, encode_after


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


@pytest.mark.parametrize(("vocabulary", "top"), [(4096, 8), (4096, 1), (1001, 4), (1002, 4), (320, 64)])
def test_the_best_tokens_also_when_they_tie_or_crowd_together(vocabulary, top):
    logits = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2, 130:140] = logits[1].round(), logits[2, 130:140] + 9
    values, ids = log_probabilities(logits, torch.tensor([5, 6, 7]), top)
    torch.testing.assert_close(values[:, 1:], logits.log_softmax(1).topk(top).values)
    torch.testing.assert_close(values, logits.log_softmax(1).gather(1, ids))
    assert [len(set(row)) for row in ids[:, 1:].tolist()] == [top] * 3


def test_logprobs_of_accepted_drafts(load, llama, monkeypatch):
    llm, verified = load(llama, draft_model=llama), count_calls(monkeypatch, Verifier, "run")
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


def expected_scores(model, prompt, continuation):
    rows = oracle_logits(model, prompt + continuation).log_softmax(-1)[len(prompt) - 1 : -1]
    return pytest.approx(rows[range(len(continuation)), continuation].tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_scores_agree_with_transformers_across_chunks_and_cached_prefixes(load, family, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK_LOGITS", 8 * VOCABULARY)
    llm, model = load(save(tmp_path, family), kv_cache_tokens=160), oracle(tmp_path)
    prompts, continuations = random_prompts(1, 33, 70, 16, 5, 31), random_prompts(90, 1, 40, 17, 0, 1)
    expected = [expected_scores(model, *pair) for pair in zip(prompts, continuations, strict=True)]
    assert llm.score(prompts, continuations) == expected
    assert llm.score(prompts[::-1], continuations[::-1]) == expected[::-1]
    assert_no_page_taken(llm)


def test_a_few_shot_prompt_is_computed_once_and_logits_come_in_blocks(load, llama, monkeypatch):
    monkeypatch.setattr(scoring, "_BLOCK_LOGITS", 8 * VOCABULARY)
    llm, (shots, *choices) = load(llama), random_prompts(16 * 9 + 1, 20, 20, 20, 20)
    steps, blocks = (
        count_calls(monkeypatch, Scheduler, "advance"),
        count_calls(monkeypatch, scoring, "log_probabilities"),
    )
    assert llm.score([shots] * 4, choices) == [expected_scores(oracle(llama), shots, choice) for choice in choices]
    assert sum(sum(step.counts) for _, step in steps) <= 16 * 9 + 4 * 21
    assert max(len(logits) for logits, *_ in blocks) == 8


def test_prompt_logprobs_beside_requests_that_decode(load, llama):
    llm, model = load(llama, kv_cache_tokens=128, speculate=True), oracle(llama)
    prompts, lengths = random_prompts(3, 50, 1, 40, 1, 33), [40, 30, 0, 0, 5, 1]
    params = [{}] + [{"prompt_logprobs": top} for top in (2, 0, 1, 3, 0)]
    plain, *results = llm.generate(prompts, lengths, params=params)
    assert [result.token_ids for result in (plain, *results)] == tokens(llm, prompts, lengths)
    assert plain.prompt_logprobs is plain.prompt_top_logprobs is None
    for result, prompt, own in zip(results, prompts[1:], params[1:], strict=True):
        (first, *logprobs), (best, *top) = result.prompt_logprobs, result.prompt_top_logprobs
        assert (first, best, result.finish_reason) == (None, None, "length")
        rows = oracle_logits(model, prompt).log_softmax(-1)[:-1]
        assert_logprobs(rows, prompt[1:], logprobs, top, own["prompt_logprobs"])


def test_scores_of_text_and_chats(load, llama):
    llm, chat = load(llama), [{"role": "user", "content": "hi"}]
    ids = llm.encode("é!")
    expected = llm.score([llm.encode("ab"), llm.encode(chat), [1]], [ids, ids, []])
    assert llm.score(["ab", chat, [1]], ["é!", "é!", ""]) == expected


@pytest.mark.parametrize("prompt", ["b", "b ", "b a", "b\n"])
@pytest.mark.parametrize("continuation", ["a", " a", "b a", "é"])
def test_a_continuation_adds_exactly_its_text(prompt, continuation):
    tokenizer = sentencepiece_style()
    ids = tokenizer.encode(prompt)
    assert decode(tokenizer, ids + encode_after("it", ids, continuation, lambda: tokenizer)) == prompt + continuation


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        ([[1], [2]], [[1]], "continuations must have one value for each of the 2 prompts"),
        ([[]], [[1]], "prompt 0 is empty"),
        ([[1]], [[VOCABULARY]], "prompt 0 with its continuation has the token id"),
        ([[1]], [[1] * CONTEXT], f"prompt 0 with its continuation has {CONTEXT + 1} tokens"),
        ([[1]], [1], "expected a list of continuations"),
        ([[1]], [None], "continuation 0 must be a string"),
    ],
)
def test_bad_pairs_are_refused(llama, prompts, continuations, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LLM(llama, "cpu").score(prompts, continuations)


def test_scores_that_are_not_finite_raise(load, llama):
    llm = load(llama)
    llm.model.embed_tokens.weight[5] = torch.nan
    with pytest.raises(FloatingPointError):
        llm.score([[1, 5]], [[2, 3]])
    assert_no_page_taken(llm)
