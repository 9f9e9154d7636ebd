"""With `batch_invariant`, nothing that the engine does to save work changes a bit of a sequence's results."""

import asyncio
import itertools
import random

import pytest
import tiny_models
import torch
from tiny_models import KINDS, count_calls, random_prompts

import torch_ferrum as ferrum
from torch_ferrum import LLM
from torch_ferrum.runner.engine import cascade
from torch_ferrum.runner.engine.scheduler import Scheduler
from torch_ferrum.runner.engine.verifier import Verifier

SAMPLINGS = [
    {},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "logprobs": 3},
    {"temperature": 1, "repetition_penalty": 1.3, "logprobs": 1},
    {"presence_penalty": 0.5, "logprobs": 9},
]


def traffic(seed, count):
    """Prompts that share prefixes and repeat themselves, so that drafts are found, each with its own options."""
    draw, stems = random.Random(seed), random_prompts(70, 45, 5)
    prompts = [stem[: draw.randint(1, len(stem))] * draw.choice([1, 1, 2]) for stem in draw.choices(stems, k=count)]
    params = [
        {"max_new_tokens": draw.choice([1, 6, 36, 36]), "seed": index, "logprobs": 0, **draw.choice(SAMPLINGS)}
        for index in range(count)
    ]
    return prompts, params


def facts(result):
    return result.token_ids, result.logprobs, [list(top.items()) for top in result.top_logprobs]


def assert_same_under_load(load, folder, seed, busy, count=12, **settings):
    prompts, params = traffic(seed, count)
    quiet = load(folder, batch_invariant=True, reuse_prefixes=False, chunk_tokens=256, **settings)
    alone = [quiet.generate([prompt], **own)[0] for prompt, own in zip(prompts, params, strict=True)]
    llm = load(folder, batch_invariant=True, **settings | busy)
    assert list(map(facts, llm.generate(prompts, params=params))) == list(map(facts, alone))
    assert llm.score(prompts, [result.token_ids for result in alone]) == [result.logprobs for result in alone]
    ids = max(prompts, key=len)
    assert torch.equal(llm.logits(ids), quiet.logits(ids))


@pytest.mark.parametrize("load", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("family", KINDS)
def test_every_kind_of_layer_with_chunks_prefixes_preemption_and_drafts(family, load, tmp_path, monkeypatch):
    verified, preempted = (
        count_calls(monkeypatch, Verifier, "run"),
        count_calls(monkeypatch, Scheduler, "_preempt_youngest"),
    )
    busy = {"chunk_tokens": 23, "kv_cache_tokens": 176, "draft_model": tiny_models.save(tmp_path, family)}
    assert_same_under_load(load, tmp_path, 2, busy)
    assert verified and preempted


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "bfloat16"}, {"quantize": "int8", "dtype": "float16"}, {"kv_cache_dtype": "int8"}],
    ids=lambda each: str(each),
)
def test_prompt_lookup_and_shared_prefixes(settings, load, llama, monkeypatch):
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    assert_same_under_load(load, llama, 100, {"speculate": True}, **settings)


def test_metal_emulator(llama, emulated_metal):
    def load(folder, **settings):
        return LLM(folder, emulated_metal, **tiny_models.LIMITS | settings)

    assert_same_under_load(load, llama, 3, {"chunk_tokens": 23}, count=3)


def test_the_same_load_does_change_bits_outside_the_mode(llama):
    def ordinary(folder, **settings):
        return LLM(folder, "cpu", **tiny_models.LIMITS | settings | {"batch_invariant": False})

    with pytest.raises(AssertionError):
        assert_same_under_load(ordinary, llama, 100, {})


def test_asyncio_keeps_the_mode_and_a_block_sets_the_default(llama):
    prompts = random_prompts(40, 3, 70)
    with ferrum.batch_invariant():
        llm = LLM(llama, "cpu", **tiny_models.LIMITS)
        alone = [llm.generate([prompt], 8, logprobs=2)[0] for prompt in prompts]
    together = asyncio.run(llm.agenerate(prompts, 8, logprobs=2))
    assert list(map(facts, together)) == list(map(facts, alone))


def test_longrope_scores_only_on_one_side_of_its_switch(tmp_path):
    llm = LLM(tiny_models.save(tmp_path, "phi3-long"), "cpu", batch_invariant=True, **tiny_models.LIMITS)
    prompts = random_prompts(30, 5, 60)
    results = llm.generate(prompts, 20, logprobs=0)
    assert [facts(llm.generate([prompt], 20, logprobs=0)[0]) for prompt in prompts] == list(map(facts, results))
    prompt, ids, logprobs = prompts[0], results[0].token_ids, results[0].logprobs
    assert llm.score([prompt, prompt + ids[:11]], [ids[:10], ids[11:]]) == [logprobs[:10], logprobs[11:]]
    with pytest.raises(ValueError, match="cannot be scored across position 40"):
        llm.score([prompt], [ids])


def test_what_cannot_be_invariant_is_refused(llama):
    with pytest.raises(ValueError, match="batch_invariant does not work with tensor_parallel"):
        LLM(llama, "cpu", batch_invariant=True, tensor_parallel=True)
    llm = LLM(llama, "cpu")
    calls = (llm.generate, lambda prompts: llm.score(prompts, prompts), lambda prompts: llm.logits(*prompts))
    for call in itertools.chain(calls, [lambda prompts: asyncio.run(llm.agenerate(prompts))]):
        with ferrum.batch_invariant(), pytest.raises(ValueError, match="an LLM must be made in that block"):
            call([[1, 2]])
