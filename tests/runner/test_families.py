"""Every family and RoPE type against transformers."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    CONTEXT,
    FAMILIES,
    KINDS,
    LIMITS,
    assert_as_close_as_transformers,
    assert_greedy,
    assert_same_logits,
    config_of,
    edit_config,
    edit_weights,
    every_expert,
    oracle,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM

ROPE = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": CONTEXT // 4},
}


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in KINDS])
def test_near_relatives_give_transformers_logits_and_tokens(family, device, tmp_path):
    llm, model = LLM(save(tmp_path, family), device, **LIMITS), oracle(tmp_path)
    prompts = random_prompts(1, 17, 75)
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 12), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert_same_logits(llm, model, prompts[2])


@pytest.mark.parametrize("family", KINDS)
def test_float32_gives_transformers_logits_and_tokens_alone_and_in_a_batch(family, load, tmp_path):
    llm, model = load(save(tmp_path, family, shard_size="100KB")), oracle(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    prompts = random_prompts(1, 16, 17, 75, 250)
    together = tokens(llm, prompts, 21)
    for prompt, new_tokens in zip(prompts, together, strict=True):
        assert len(new_tokens) == 21
        assert_greedy(model, prompt, new_tokens)
        assert tokens(llm, [prompt], 21) == [new_tokens]
    assert_same_logits(llm, model, prompts[3])


@pytest.mark.parametrize(("family", "dtype"), [*((family, "bfloat16") for family in KINDS), ("llama", "float16")])
def test_16_bit_logits_are_as_close_as_those_of_transformers(family, dtype, device, tmp_path):
    llm = LLM(save(tmp_path, family, **every_expert(family)), device, dtype, max_batch=1, chunk_tokens=32)
    assert_as_close_as_transformers(llm, tmp_path, random_prompts(192)[0])


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("kind", ROPE)
def test_rope_scaling(kind, spelling, device, folder):
    if spelling == "rope_parameters":
        edit_config(folder, rope_parameters={"rope_type": kind, "rope_theta": 500.0, **ROPE[kind]})
    else:
        edit_config(folder, ["rope_parameters"], rope_theta=500.0, rope_scaling={spelling: kind, **ROPE[kind]})
    llm, model = LLM(folder, device, **LIMITS), oracle(folder)
    assert model.config.rope_parameters["rope_type"] == kind
    (prompt,) = random_prompts(300)
    assert_same_logits(llm, model, prompt)
    assert_greedy(model, prompt, tokens(llm, [prompt], 4)[0])


@pytest.mark.parametrize("kind", ["default", *ROPE])
def test_rope_at_long_positions(kind, device):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    from torch_ferrum.runner.models.rope import Rope

    parameters = {"rope_type": kind, "rope_theta": 500000.0, **ROPE.get(kind, {})}
    config = config_of(max_position_embeddings=131072, rope_parameters=parameters)
    positions = torch.tensor([8191, 65537, 131071])
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), positions[None])
    table = Rope.of(config, 32).table(131072, device).cpu()
    torch.testing.assert_close(table[positions], torch.cat([cos[0, :, :16], sin[0, :, :16]], dim=1))


def test_yarn_extends_the_context(folder):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}
    edit_config(folder, ["rope_parameters"], rope_scaling=scaling)
    assert LLM(folder, "cpu", **LIMITS).context_length == 4 * CONTEXT


def test_a_stored_head_wins_over_the_tie_flag(llama, folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_same_logits(LLM(folder, "cpu", **LIMITS), oracle(llama), [1, 2, 3])


@pytest.mark.parametrize("stored", ["embedding", "head"])
@pytest.mark.parametrize("nested", [False, True])
def test_tied_embeddings_are_held_once(nested, stored, tmp_path):
    model = oracle(save(tmp_path, tie_word_embeddings=True))
    if nested:
        edit_config(tmp_path, ["tie_word_embeddings"], text_config={"tie_word_embeddings": True})
    if stored == "head":
        table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].clone()
        edit_weights(tmp_path, {"model.embed_tokens.weight": None, "lm_head.weight": table})
    llm = LLM(tmp_path, "cpu", **LIMITS)
    assert llm.model.lm_head.weight is llm.model.embed_tokens.weight
    assert_same_logits(llm, model, [1, 2, 3])


def test_from_config_is_repeatable_and_needs_no_tokenizer(device):
    first, second = (LLM.from_config(config_of(), device, torch.float32, **LIMITS) for _ in range(2))
    (prompt,) = random_prompts(9)
    (result,) = first.generate([prompt], 12)
    assert tokens(second, [prompt], 12) == [result.token_ids]
    assert first.logits(prompt + result.token_ids)[8:-1].argmax(-1).tolist() == result.token_ids
    with pytest.raises(ValueError, match="no tokenizer"):
        _ = result.text


@pytest.mark.parametrize(
    ("family", "stray"),
    [
        ("llama", {"hidden_activation": "relu"}),
        ("gemma3_text", {"hidden_act": "relu"}),
        ("mixtral", {"sliding_window": 8, "layer_types": ["full_attention"] * 3}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
    ],
    ids=["llama", "gemma3_text", "mixtral", "mistral"],
)
def test_keys_of_other_families_count_as_in_transformers(family, stray, tmp_path):
    edit_config(save(tmp_path, family), **stray)
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), oracle(tmp_path), random_prompts(40)[0])
