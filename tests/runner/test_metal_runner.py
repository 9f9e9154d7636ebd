"""Whole models through the Metal launchers."""

import time

import metal_emulator
import pytest
import torch
from quantized_models import held_weights, oracle_with
from tiny_models import KINDS, LIMITS, assert_greedy, assert_same_logits, oracle, random_prompts, save, tokens

from torch_ferrum import LLM
from torch_ferrum.runner.loader import parameters, weights
from torch_ferrum.runner.loader.checkpoint import Checkpoint
from torch_ferrum.runner.loader.files import Files


def assert_same_tokens(folder, **settings):
    prompts = random_prompts(1, 17, 45)
    sampling = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": [1, 2, 3]}

    def generate():
        llm = LLM(folder, "cpu", torch.float32, **settings, **LIMITS)
        return tokens(llm, prompts, 8), tokens(llm, prompts, 4, **sampling)

    expected = generate()
    with metal_emulator.emulating():
        assert generate() == expected


@pytest.mark.parametrize("family", KINDS)
def test_metal_emulator_gives_transformers_logits_and_tokens_alone_and_in_a_batch(family, tmp_path, emulated_metal):
    llm, model = LLM(save(tmp_path, family), emulated_metal, **LIMITS), oracle(tmp_path)
    prompts = random_prompts(1, 17, 45)
    together = tokens(llm, prompts, 6)
    for prompt, new_tokens in zip(prompts, together, strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert tokens(llm, prompts[1:2], 6) == together[1:2]
    assert_same_logits(llm, model, prompts[2])


def test_metal_emulator_generates_the_cpus_tokens(llama):
    assert_same_tokens(llama)


def test_metal_emulator_generates_the_cpus_tokens_with_a_draft_model(llama):
    assert_same_tokens(llama, draft_model=llama)


def test_metal_emulator_generates_the_cpus_tokens_with_fp8_weights_and_an_int8_cache(llama):
    assert_same_tokens(llama, quantize="fp8", kv_cache_dtype="int8")


def test_metal_emulator_generates_the_tokens_of_the_exact_int4_weights(llama, emulated_metal):
    """Our CPU kernel rounds the activations for integer weights, and Metal's does not. So transformers is the judge."""
    llm, prompts = LLM(llama, emulated_metal, quantize="int4", **LIMITS), random_prompts(1, 17, 45)
    model = oracle_with(llama, held_weights(llm))
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 8), strict=True):
        assert_greedy(model, prompt, new_tokens)


def test_metal_emulator_gets_no_weight_while_the_caller_uses_the_device(llama, emulated_metal):
    """Torch's MPS device takes one thread at a time."""
    model = LLM(llama, emulated_metal, torch.float16, **LIMITS).model  # not the file's dtype, so it takes a copy
    expected = [weight.clone() for _, weight in parameters.stored_weights(model)]
    for _, weight in parameters.stored_weights(model):
        weight.zero_()
    with weights.reading(model, Checkpoint(Files(llama)).tensors(), progress=False):
        time.sleep(0.2)
        assert not any(weight.any() for _, weight in parameters.stored_weights(model))
    assert all(map(torch.equal, (weight for _, weight in parameters.stored_weights(model)), expected))
