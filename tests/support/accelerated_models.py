"""Tiny transformers models for the tests of `accelerate`."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ferrum as ferrum

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99, "pad_token_id": 0}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
FAMILIES = {
    "llama": (GATED, {"Layer": 2, "Projection": 15, "Norm": 5, "MLP": 2}),
    "qwen3": (GATED | {"head_dim": 32}, {"Layer": 2, "Projection": 15, "Norm": 9, "MLP": 2}),
    "phi3": (GATED, {"Layer": 2, "Projection": 9, "Norm": 5, "MLP": 2}),
    "gpt2": ({}, {"Layer": 2, "Projection": 9, "Norm": 5, "MLP": 2}),
    "mixtral": (GATED | {"num_local_experts": 4}, {"Layer": 2, "Projection": 9, "Norm": 5, "experts": 2}),
    # Its norms add 1 to their weight.
    "gemma3_text": (GATED | {"head_dim": 16, "sliding_window": 4}, {"Layer": 2, "Projection": 15, "MLP": 2}),
}


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op.overloadpacket))
        return op(*args, **kwargs or {})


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


def pair(family, device="cpu", kind=transformers.AutoModel, always=False, skip_padding=False, **options):
    """Accelerated, and untouched."""
    torch.manual_seed(0)
    plain = kind.from_config(transformers.AutoConfig.for_model(family, **SIZES | options)).eval().to(device)
    for weight in plain.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    report = ferrum.accelerate(fast := copy.deepcopy(plain), always, skip_padding)
    assert "Layer" in report.replaced.values()
    return fast, plain


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def children_called(model, call):
    """The classes of the modules that run. A hook would keep the layers from their programs."""
    called, original = set(), torch.nn.Module._call_impl
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.nn.Module, "_call_impl", lambda s, *a, **k: called.add(type(s).__name__) or original(s, *a, **k)
        )
        call(model)
    return called


def is_fused(model, **inputs):
    return not any("Attention" in name for name in children_called(model, lambda model: model(**inputs)))
