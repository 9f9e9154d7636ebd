"""Qwen3.5, whose sequences each keep a recurrent state beside their pages."""

import pytest
import torch
import transformers
from tiny_models import (
    LIMITS,
    assert_greedy,
    assert_no_page_taken,
    assert_same_logits,
    config_of,
    edit_weights,
    oracle,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.csrc.runtime import device as cpu
from torch_ferrum.runner.engine.kv_cache import cache_bytes

FAMILY = "qwen3_5_text"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save(tmp_path_factory.mktemp("hybrid"), FAMILY)


@pytest.mark.parametrize("limits", [{"max_batch": 3}, {"kv_cache_tokens": 128}, {"chunk_tokens": 1}], ids=str)
def test_states_follow_their_sequences_through_reused_slots_and_preemption(limits, hybrid, load):
    llm, model = load(hybrid, **limits), oracle(hybrid)
    prompts, counts = random_prompts(30, 1, 33, 2, 40, 17, 3), [50, 3, 40, 9, 2, 60, 20]
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, counts), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert_no_page_taken(llm)


def test_a_known_prefix_without_a_snapshot_is_computed_again(hybrid, load):
    llm, (start, first, second) = load(hybrid), random_prompts(48, 5, 6)
    tokens(llm, [start + first], 4)
    assert_greedy(oracle(hybrid), start + second, tokens(llm, [start + second], 8)[0])


def test_states_take_memory_only_for_running_sequences_and_limit_the_batch(hybrid, monkeypatch):
    llm = LLM(hybrid, "cpu")
    tokens(llm, random_prompts(3, 4, 5), 2)
    assert llm._engine.executor.memory.slots == 4
    monkeypatch.setattr(cpu, "free_bytes", lambda device: 14 * cache_bytes(llm.model, slots=1))
    short, prompts = LLM(hybrid, "cpu"), random_prompts(*[2] * 9)
    assert tokens(short, prompts, 3) == tokens(llm, prompts, 3)
    assert short._engine.executor.memory.slots == 5


@pytest.mark.parametrize("kinds", [["linear_attention"] * 3, ["full_attention"] * 3], ids=lambda kinds: kinds[0])
def test_layers_of_one_kind(kinds, tmp_path):
    llm, model = LLM(save(tmp_path, FAMILY, layer_types=kinds, attention_bias=True), "cpu", **LIMITS), oracle(tmp_path)
    model.config.use_cache, (prompt,) = False, random_prompts(40)
    assert_greedy(model, prompt, tokens(llm, [prompt], 5)[0])


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_part_of_a_checkpoint_that_also_sees_images(family, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(family, text_config=config_of(f"{family}_text"), vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, {"mtp.fc.weight": torch.zeros(64, 128)})
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), model, random_prompts(40)[0])


def test_another_output_gate_is_refused():
    assert LLM.from_config(config_of(FAMILY, output_gate_type="swish"), "cpu")
    with pytest.raises(ValueError, match="output_gate_type is 'sigmoid'"):
        LLM.from_config(config_of(FAMILY, output_gate_type="sigmoid"), "cpu")


def test_the_decay_keeps_float32_in_a_16_bit_model(hybrid):
    ours, theirs = (model.model.layers[0].linear_attn for model in (LLM(hybrid, "cpu", "bfloat16"), oracle(hybrid)))
    assert torch.equal(ours.A_log, theirs.A_log)
    assert torch.equal(ours.dt_bias, theirs.dt_bias)
