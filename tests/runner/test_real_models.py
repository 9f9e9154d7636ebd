"""SmolLM2's trained weights against transformers."""

import os

import pytest
import torch
from tiny_models import (
    assert_as_close_as_transformers,
    assert_greedy,
    assert_same_logits,
    oracle,
    random_prompts,
    tokens,
)

from torch_ferrum import LLM

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
CHECKPOINT = os.environ.get("FERRUM_TEST_CHECKPOINT")
TEXT = "Iron is a chemical element. By mass it is the most common one on Earth, and forms much of the planet's core."
ESSAY = f"""{TEXT} Pure iron is soft, and rusts in moist air. People first worked it from meteorites, and learned to
smelt its ores about three thousand years ago. A furnace burns charcoal or coke, whose gas takes the oxygen out of the
ore. What runs out at the bottom holds some four percent of carbon and breaks under a hammer. With less than two
percent it is steel, which can be forged, hardened in water and then tempered. Chromium keeps the rust away, and
nickel makes it tough in the cold. Ships, bridges, rails and the frames of tall buildings are made of it, and much is
melted down to be used again. Living things need iron too. An adult carries about four grams, most of it in the red
cells of the blood, where it binds oxygen in the lungs and lets it go in the muscles. Those who eat too little grow
tired and pale. In the open ocean it is so scarce that dust from a desert can make the plankton bloom. Stars make iron
last of all, because fusing it gives no energy. When enough has gathered in the middle of a heavy star, the core falls
in, and the rest is blown into space."""


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMALL, LARGER])
def test_float32_gives_transformers_greedy_tokens(name):
    llm, model = LLM(name, "cpu", "float32"), oracle(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    results = llm.generate([chat, TEXT, "1, 2, 3,"], 12)
    assert (results[0].text, results[0].finish_reason) == ("The capital of France is Paris.", "stop")
    for result in results:
        prompt = torch.tensor([result.prompt_token_ids])
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
        assert result.token_ids == expected[0, prompt.shape[1] :].tolist()
    assert "".join(llm.stream(TEXT, 12)) == results[1].text


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMALL, LARGER])
def test_bfloat16_logits_are_as_close_as_those_of_transformers(name):
    llm = LLM(name, "cpu")
    assert llm.dtype == torch.bfloat16
    # The first position holds a huge activation. In a short text, the luck of rounding it outweighs all other errors.
    assert_as_close_as_transformers(llm, name, llm.tokenizer.encode(ESSAY))


@pytest.fixture(scope="module", params=[CHECKPOINT or pytest.param(SMALL, marks=pytest.mark.hub)], ids=["smollm2"])
def first_layers(request, tmp_path_factory):
    """Three layers of the Hub model, or of the folder in FERRUM_TEST_CHECKPOINT."""
    model, folder = oracle(request.param, torch.bfloat16), tmp_path_factory.mktemp("layers")
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:3], 3
    model.resize_token_embeddings(8192)
    model.save_pretrained(folder)
    return folder


def test_real_layers_in_float32(first_layers, device):
    llm, model = LLM(first_layers, device, "float32", max_batch=2, chunk_tokens=32), oracle(first_layers)
    prompts = random_prompts(5, 70, vocabulary=8192)
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 10, ignore_eos=True), strict=True):
        assert_greedy(model, prompt, new_tokens)
        assert tokens(llm, [prompt], 10, ignore_eos=True) == [new_tokens]
    assert_same_logits(llm, model, prompts[1])


def test_real_layers_in_bfloat16(first_layers, device):
    llm = LLM(first_layers, device, max_batch=1, chunk_tokens=32)
    assert_as_close_as_transformers(llm, first_layers, random_prompts(96, vocabulary=8192)[0])
