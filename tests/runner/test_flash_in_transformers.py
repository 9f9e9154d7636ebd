"""transformers' flash path and continuous batching on our kernels, against its own eager attention."""

import pytest
import tiny_models
import torch
import transformers
from proving import needs_gpu
from tiny_models import count_calls, random_prompts

from torch_ferrum import flash_attn, ops

each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
GEMMA2 = {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 20, "pad_token_id": None}
ARCHITECTURES = {"llama": {}, "mistral": {"sliding_window": 6}, "gemma2": GEMMA2}


def both_models(family, where):
    def model(implementation):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **tiny_models.SIZES | ARCHITECTURES[family])
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)

    return [model(name).to(where).eval().requires_grad_(False) for name in (flash_attn.register(), "eager")]


def greedy(model, prompts, count):
    """In one batch, padded on the left."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[at >= longest - len(prompt) for at in range(longest)] for prompt in prompts]).to(ids)
    settings = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(ids, attention_mask=mask, **settings)[:, longest:].tolist()


def continuously_batched(model, prompts, count):
    settings = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32, max_blocks_per_request=2)
    results = model.generate_batch(prompts, settings, continuous_batching_config=limits, progress_bar=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


@each_device
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_forward_and_generate(family, where, monkeypatch):
    ours, eager = both_models(family, where)
    dense, packed = (count_calls(monkeypatch, ops, name) for name in ("flash_attention", "varlen_attention"))
    ids = torch.tensor(random_prompts(20, 20), device=where)
    torch.testing.assert_close(ours(ids).logits, eager(ids).logits, rtol=1e-4, atol=1e-4)
    assert (len(dense), len(packed)) == (3, 0)
    prompts = random_prompts(17, 3, 9)
    assert greedy(ours, prompts, 5) == greedy(eager, prompts, 5)
    assert packed and len(dense) + len(packed) == 3 * 6  # once a window has passed the padding, a step is dense


@each_device
def test_sequences_packed_by_their_positions(where):
    ours, eager = both_models("llama", where)
    parts = [torch.tensor([prompt], device=where) for prompt in random_prompts(7, 12)]
    positions = torch.tensor([[*range(7), *range(12)]], device=where)
    expected = torch.cat([eager(part).logits for part in parts], 1)
    torch.testing.assert_close(ours(torch.cat(parts, 1), position_ids=positions).logits, expected, rtol=1e-4, atol=1e-4)


@each_device
def test_generate_batch(where, monkeypatch):
    ours, eager = both_models("llama", where)
    packed, paged = (count_calls(monkeypatch, ops, name) for name in ("varlen_attention", "decode_attention"))
    prompts = random_prompts(40, 3, 9)
    assert continuously_batched(ours, prompts, 6) == greedy(eager, prompts, 6)
    assert packed
    assert paged or where == "cpu"  # transformers uses block tables only on a GPU


def test_other_implementations_are_left_to_transformers():
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

    (function, *_), _ = lazy_import_flash_attention(flash_attn.register())
    assert function is flash_attn.flash_attn_func
    with pytest.raises(ImportError, match="flash_attn_interface"):
        lazy_import_flash_attention("flash_attention_3")


@pytest.mark.hub
def test_smollm2(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), tiny_models.oracle(name)
    prompts = [tokenizer(text).input_ids for text in ("The capital of France is", "1, 2, 3, 4, 5, 6,", "Iron")]
    expected = greedy(model, prompts, 6)
    model.set_attn_implementation(flash_attn.register())
    packed = count_calls(monkeypatch, ops, "varlen_attention")
    assert greedy(model, prompts, 6) == expected
    assert len(packed) == 6 * model.config.num_hidden_layers
    packed.clear()
    assert continuously_batched(model, prompts, 6) == expected
    assert packed
