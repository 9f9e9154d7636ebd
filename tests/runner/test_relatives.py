"""What Llama's near relatives have beyond the checks of test_families.py."""

import pytest
import torch
import transformers
from quantized_models import assert_close_to, held_weights, oracle_with
from tiny_models import (
    LIMITS,
    assert_same_logits,
    config_of,
    count_calls,
    edit_config,
    oracle,
    oracle_logits,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM

SHORT = 40
"""The context of "phi3-long" before its extension."""


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save(tmp_path_factory.mktemp("phi"), "phi3-long")


@pytest.fixture(scope="module")
def across(phi):
    """Prompts on both sides of the switch, and what follows if each token sees its sequence anew."""
    model, prompts = oracle(phi), random_prompts(5, SHORT - 9, SHORT - 1, SHORT, SHORT + 1)
    prompts.append(prompts[0] * 6)  # gives prompt lookup something to draft
    texts = [list(prompt) for prompt in prompts]
    for text in texts * 14:
        text.append(int(oracle_logits(model, text)[-1].argmax()))
    return prompts, [text[-14:] for text in texts]


@pytest.mark.parametrize("drafts", [None, "lookup", "model"])
def test_long_rope_switches_each_sequence_as_it_outgrows_the_original_context(drafts, phi, across, load):
    llm = load(phi, speculate=drafts == "lookup", draft_model=phi if drafts == "model" else None)
    prompts, expected = across
    assert tokens(llm, prompts, 14) == expected
    assert tokens(llm, prompts[1:2], 14) == expected[1:2]


def test_long_rope_shares_no_prefix_between_short_and_long_sequences(phi, monkeypatch):
    llm, model, (long,) = LLM(phi, "cpu", **LIMITS), oracle(phi), random_prompts(SHORT + 20)
    for prompt in (long[:35], long, long[:36], long[:-1]):
        steps = count_calls(monkeypatch, llm._engine.executor, "run")
        (result,) = llm.generate([prompt], 1, logprobs=0)
        best = float(oracle_logits(model, prompt)[-1].log_softmax(0).max())
        assert result.logprobs == pytest.approx([best], abs=1e-3)
    assert [step.counts for step, _ in steps] == [[len(prompt) - 48]]
    for length in (SHORT, SHORT + 1):
        exact = oracle_logits(model, long[:length]).log_softmax(1)[range(length - 1), long[1:length]]
        assert llm.score([long[:1]], [long[1:length]])[0] == pytest.approx(exact.tolist(), abs=1e-3)


def test_a_draft_model_must_switch_alike(phi, llama):
    with pytest.raises(ValueError, match="LongRoPE"):
        LLM(phi, "cpu", draft_model=llama, **LIMITS)


@pytest.mark.parametrize("family", ["phi3", "olmo3", "gemma4_text", "gemma4_text-experts"])
def test_quantized(family, tmp_path):
    changes = {"top_k_experts": 6} if "experts" in family else {}
    llm = LLM(save(tmp_path, family, initializer_range=0.05, **changes), "cpu", quantize="int8", **LIMITS)
    assert_close_to(llm, oracle_with(tmp_path, held_weights(llm)))


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize(("family", "tied"), [("mistral", False), ("ministral3", True)])
def test_the_text_part_of_mistral3(family, tied, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=config_of(family), vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = transformers.Mistral3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, ["tie_word_embeddings"] * tied)  # tied by default, unlike its text part
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), model, random_prompts(40)[0])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("ministral3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "llama_4_scaling_beta"),
        ("olmo3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_text", {"final_logit_softcapping": 0.0}, "final_logit_softcapping"),
        ("gemma4_text", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps in per_layer_config"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts"),
    ],
)
def test_unsupported_options_are_named(family, changes, cause, tmp_path):
    config_of(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path, "cpu")
