"""What Gemma 3 has beyond the checks of test_families.py."""

import re

import pytest
import torch
import transformers
from quantized_models import assert_close_to, held_weights, oracle_with
from safetensors.torch import load_file
from tiny_models import (
    LIMITS,
    assert_greedy,
    assert_same_logits,
    config_of,
    edit_config,
    edit_weights,
    oracle,
    oracle_logits,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.loader import parameters

GEMMA = "gemma3_text"
(PROMPT,) = random_prompts(70)


def test_a_residual_stream_beyond_float16_stays_finite(device, tmp_path):
    name, loud = "model.layers.0.post_feedforward_layernorm.weight", torch.zeros(64)
    loud[:4] = 60000
    edit_weights(save(tmp_path, GEMMA), {name: loud})
    assert not oracle_logits(oracle(tmp_path, torch.float16), PROMPT).isfinite().all()
    exact = oracle_logits(oracle(tmp_path), PROMPT)
    logits = LLM(tmp_path, device, "float16", **LIMITS).logits(PROMPT).float().cpu()
    assert (logits - exact).norm() < 0.01 * exact.norm()


def test_the_old_config_spelling(tmp_path):
    new, old = oracle(save(tmp_path, GEMMA)), {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    old |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 2}
    edit_config(tmp_path, ["rope_parameters", "layer_types"], **old)
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), new, PROMPT)


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("original_names", [True, False])
def test_the_text_part_of_a_model_that_sees_images(original_names, tied, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = config_of(GEMMA, tie_word_embeddings=tied)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path, save_original_format=original_names)
    llm = LLM(tmp_path, "cpu", **LIMITS)
    assert_same_logits(llm, model, PROMPT)
    assert_greedy(model, PROMPT, tokens(llm, [PROMPT], 5)[0])


def test_quantized_with_a_tied_head(tmp_path):
    llm = LLM(save(tmp_path, GEMMA, tie_word_embeddings=True), "cpu", quantize="int8", **LIMITS)
    assert_close_to(llm, oracle_with(tmp_path, held_weights(llm)))


def test_the_weights_read_back_as_they_were_stored(tmp_path):
    weights = dict(parameters.float_weights(LLM(save(tmp_path, GEMMA), "cpu", **LIMITS).model))
    torch.testing.assert_close(weights, load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("family", [GEMMA, "qwen3_5_text"])
def test_norm_weights_too_small_for_one_plus_them_in_16_bits_still_count(family, tmp_path):
    stored = load_file(save(tmp_path, family) / "model.safetensors")
    small = {name: torch.full_like(stored[name], 2**-9) for name in stored if re.search(r"[^.]norm\.weight", name)}
    edit_weights(tmp_path, small)
    held = dict(parameters.float_weights(LLM(tmp_path, "cpu", "bfloat16", **LIMITS).model))
    assert all(torch.equal(held[name], weight) for name, weight in small.items())


@pytest.mark.parametrize(
    ("name", "value"),
    [("final_logit_softcapping", 30.0), ("use_bidirectional_attention", True), ("query_pre_attn_scalar", 0)],
)
def test_unsupported_options_are_named(name, value, tmp_path):
    edit_config(save(tmp_path, GEMMA), **{name: value})
    with pytest.raises(ValueError, match=name):
        LLM(tmp_path, "cpu")
