"""What Gemma 4 has beyond the checks of test_families.py."""

import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    LIMITS,
    assert_greedy,
    assert_same_logits,
    config_of,
    count_calls,
    edit_config,
    edit_weights,
    oracle,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM, ops
from torch_ferrum.runner.engine import cascade
from torch_ferrum.runner.engine.kv_cache import cache_bytes

SMALL = "gemma4_text"
(PROMPT,) = random_prompts(70)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save(tmp_path_factory.mktemp("small"), SMALL)


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize("family", ["gemma4_text-experts", "gemma4_unified_text"])
def test_the_text_part_of_a_checkpoint_as_published(family, tmp_path):
    """Its config has the older keys for the full layers' heads, and it holds weights that the text does not need."""
    text, kind = config_of(family, tie_word_embeddings=True, pad_token_id=0), family.partition("_text")[0]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    fields = {name: value for name, value in text.to_dict().items() if name != "per_layer_config"}
    edit_config(tmp_path, text_config=fields | FAMILIES[family] | {"tie_word_embeddings": True})
    others = ["vision_tower.a", "audio_tower.a", "embed_vision.a", "embed_audio.a", "vision_embedder.a"]
    others += ["language_model.layers.3.self_attn.k_norm"] * text.num_kv_shared_layers
    edit_weights(tmp_path, {f"model.{name}.weight": torch.ones(1) for name in others})
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), model, PROMPT)


def test_layers_that_share_a_cache_take_no_memory_and_only_a_prompts_last_token(small, monkeypatch):
    llm = LLM(small, "cpu", max_batch=1, chunk_tokens=128)
    assert cache_bytes(llm._model, pages=1) == 2 * 16 * 2 * (32 + 64) * 4
    calls = count_calls(monkeypatch, ops, "rms_norm_add")
    tokens(llm, [PROMPT], 1)
    assert [len(x) for x, *_ in calls] == [len(PROMPT)] * 6 + [1] * 6


def test_hooks_on_the_norms_after_blocks_run(small):
    llm, model = LLM(small, "cpu", **LIMITS), oracle(small)
    for layer in (llm.model.layers[1], model.model.layers[1]):
        for norm in (layer.post_attention_layernorm, layer.post_per_layer_input_norm):
            norm.register_forward_hook(lambda module, inputs, output: -output)
    assert_same_logits(llm, model, PROMPT)


def test_shared_caches_with_prefixes_cascade_attention_and_drafts(small, load, monkeypatch):
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    model, (first, second, other) = oracle(small), random_prompts(3, 9, 20)
    prompts = [PROMPT + first, other, PROMPT + second * 3]
    for llm in (load(small), load(small, draft_model=small)):
        for _ in range(2):
            for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 10), strict=True):
                assert_greedy(model, prompt, new_tokens)
