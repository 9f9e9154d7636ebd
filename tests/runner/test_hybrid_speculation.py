"""Drafts for models with recurrent states, and from a checkpoint's multi-token prediction layer."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    LIMITS,
    add_predictor,
    assert_no_page_taken,
    count_calls,
    edit_weights,
    oracle,
    random_prompts,
    save,
    save_byte_tokenizer,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.engine.verifier import Verifier

TWO_TOKENS = {"logit_bias": {5: 30, 9: 30}}
"""So that a random model's drafts are right about half of the time."""


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    save_byte_tokenizer(folder := save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text"))
    return folder


@pytest.fixture(scope="module")
def predicting(tmp_path_factory):
    save_byte_tokenizer(
        folder := add_predictor(save(tmp_path_factory.mktemp("predicting"), "qwen3_5_text", eos_token_id=319))
    )
    return folder


@pytest.mark.parametrize(
    ("model", "draft", "options"),
    [
        ("hybrid", None, TWO_TOKENS | {"temperature": 3, "seed": 1}),
        ("predicting", None, TWO_TOKENS),
        ("predicting", None, TWO_TOKENS | {"temperature": 2, "seed": 1, "frequency_penalty": 0.1}),
        ("predicting", None, {"regex": "[xy]{30}", "logit_bias": {87: 30, 88: 30}}),
        ("hybrid", "llama", TWO_TOKENS),
        ("llama", "hybrid", TWO_TOKENS),
    ],
    ids=["lookup", "predictor", "sampled", "constrained", "draft model", "recurrent draft model"],
)
def test_tokens_equal_plain_decoding(model, draft, options, load, outcomes, request):
    if "regex" in options:
        pytest.importorskip("llguidance")
    model, prompts, lengths = request.getfixturevalue(model), random_prompts(3, 40, 17), [70, 9, 41]
    llm = load(model, speculate=True, draft_model=draft and request.getfixturevalue(draft))
    assert tokens(llm, prompts, lengths, **options) == tokens(load(model), prompts, lengths, **options)
    assert {0, 1} <= {accepted for drafted, accepted in outcomes if accepted < drafted}
    assert_no_page_taken(llm)


def test_a_recurrent_model_that_drafts_for_itself_is_always_right(hybrid, load, outcomes):
    tokens(load(hybrid, draft_model=hybrid), random_prompts(3, 40, 17), 40)
    assert outcomes
    assert all(drafted == accepted for drafted, accepted in outcomes)


def predicted(folder, ids, count):
    """The greedy drafts after `ids`, from transformers' own layers."""
    model, stored = oracle(folder), load_file(folder / "model.safetensors")
    text, layer = model.model, copy.deepcopy(model.model.layers[1])
    layer.load_state_dict({name: stored[f"mtp.layers.0.{name}"] for name in layer.state_dict()})

    def normed(name, x):
        return torch.func.functional_call(text.norm, {"weight": stored[f"mtp.{name}.weight"]}, x)

    hidden = text(torch.tensor([ids[:-1]])).last_hidden_state
    hidden, ids = torch.cat([0 * hidden[:, :1], hidden], 1), list(ids)
    for _ in range(count):
        parts = [
            normed("pre_fc_norm_embedding", text.embed_tokens(torch.tensor([ids]))),
            normed("pre_fc_norm_hidden", hidden),
        ]
        x = torch.cat(parts, -1) @ stored["mtp.fc.weight"].T
        last = normed("norm", layer(x, text.rotary_emb(x, torch.arange(len(ids)).expand(3, 1, -1)))[:, -1:])
        hidden = torch.cat([hidden, last], 1)
        ids.append(
            (model.lm_head(last)[0, 0] + torch.zeros(320).index_fill(0, torch.tensor([5, 9]), 30)).argmax().item()
        )
    return ids[-count:]


def test_the_predictor_drafts_as_its_layers_say_also_after_a_cached_prefix(predicting, outcomes, monkeypatch):
    llm, (prompt,) = LLM(predicting, "cpu", speculate=True, **LIMITS), random_prompts(90)
    tokens(llm, [prompt], 1)
    llm._engine.executor.captures, checks = False, count_calls(monkeypatch, Verifier, "_check")
    text = prompt + tokens(llm, [prompt], 24, **TWO_TOKENS)[0]
    assert len(checks) > 5
    for _, ids, batch, *_ in checks:
        assert ids[1:].tolist() == predicted(predicting, text[: batch.positions[0] + 1], len(ids) - 1)


def test_a_predictor_with_a_missing_weight(tmp_path):
    edit_weights(add_predictor(save(tmp_path, "qwen3_5_text")), {"mtp.norm.weight": None})
    assert tokens(LLM(tmp_path, "cpu"), [[1]], 2)
    with pytest.raises(ValueError, match=r"the checkpoint has no weight mtp\.norm\.weight"):
        LLM(tmp_path, "cpu", speculate=True)
