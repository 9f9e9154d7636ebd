"""Tiny transformers models for the tests of `accelerate`."""

import torch
import transformers

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99, "pad_token_id": 0}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
FAMILIES = {
    "llama": (GATED, {"Projection": 15, "Norm": 5, "MLP": 2}),
    "qwen3": (GATED | {"head_dim": 32}, {"Projection": 15, "Norm": 9, "MLP": 2}),
    "phi3": (GATED, {"Projection": 9, "Norm": 5, "MLP": 2}),
    "gpt2": ({}, {"Projection": 9, "Norm": 5, "MLP": 2}),
    "mixtral": (GATED | {"num_local_experts": 4}, {"Projection": 9, "Norm": 5, "experts": 2}),
    # Its norms add 1 to their weight.
    "gemma3_text": (GATED | {"head_dim": 16, "sliding_window": 4}, {"Projection": 15, "MLP": 2}),
}


def build(family, device="cpu"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0], eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().to(device)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    return model


def padded_batch(device="cpu"):
    ids = torch.randint(1, 99, (3, 9), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(9) >= torch.tensor([[0], [4], [8]])
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def reload(model):
    model.load_state_dict({name: tensor * 0.9 for name, tensor in model.state_dict().items()})
    return model


def assert_same_logits(actual, expected):
    with torch.no_grad():
        ids = padded_batch(expected.device)["input_ids"]
        torch.testing.assert_close(actual(ids).logits, expected(ids).logits, rtol=1e-4, atol=1e-4)
