import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ferrum as ferrum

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


def storage_bytes(model):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}.values()
    )


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op.overloadpacket))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same_tokens_with_and_without_padding(family, cache, device):
    model, batch = build(family, device), padded_batch(device)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    prompts = [batch, {name: tensor[:1] for name, tensor in batch.items()}]
    expected = [
        model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True) for prompt in prompts
    ]
    kinds = list(ferrum.accelerate(model).replaced.values())
    assert {kind: kinds.count(kind) for kind in kinds if kind != "attention implementation"} == FAMILIES[family][1]
    for prompt, wanted in zip(prompts, expected, strict=True):
        with Ops() as seen:
            actual = model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
        assert torch.equal(actual.sequences, wanted.sequences)
        torch.testing.assert_close(actual.logits, wanted.logits, rtol=1e-4, atol=1e-4)
        assert seen.names.count("ferrum.flash_attention") == 2 * 6
        routers = {"aten.mm"} if "experts" in kinds else set()
    assert {"aten.mm", "aten.addmm", "aten.silu", "aten.gelu", "aten.tanh"} & set(seen.names) == routers


def test_experts_run_as_one_op_unless_they_are_trained_or_unusual():
    model, unusual, ids = build("mixtral"), build("mixtral"), padded_batch()["input_ids"]
    ferrum.accelerate(model)
    with torch.no_grad(), Ops() as seen:
        model(ids)
    assert seen.names.count("ferrum.mixture_of_experts") == 2
    model(ids, labels=ids).loss.backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()
    unusual.model.layers[1].mlp.experts.act_fn = torch.nn.ReLU6()
    assert "experts" not in ferrum.accelerate(unusual).replaced.values()


def test_an_encoder_keeps_its_padding_mask(device):
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=96)).eval().to(device)
    with torch.no_grad():
        expected = model(**padded_batch(device)).last_hidden_state
        ferrum.accelerate(model)
        torch.testing.assert_close(model(**padded_batch(device)).last_hidden_state, expected, rtol=1e-4, atol=1e-4)


def test_weights_keep_their_names_values_and_size(tmp_path):
    model = build("llama")
    before, size, parameters = copy.deepcopy(model.state_dict()), storage_bytes(model), list(model.parameters())
    report = ferrum.accelerate(model)
    assert str(report).endswith("left: 1 Embedding") and "2 MLP" in str(report)
    assert ferrum.accelerate(model) == report
    assert storage_bytes(model) == size and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == "sdpa"
    for each in (model, loaded):
        torch.testing.assert_close(each.state_dict(), before, rtol=0, atol=0)


def add_hook(model):
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def swap_projection(model):
    model.model.layers[0].mlp.gate_proj = model.model.layers[1].mlp.gate_proj
    return model


def reload(model):
    model.load_state_dict({name: tensor * 0.9 for name, tensor in model.state_dict().items()})
    return model


@pytest.mark.parametrize("change", [add_hook, swap_projection, reload, copy.deepcopy, torch.nn.Module.double])
def test_later_changes_take_effect(change):
    plain, fast = build("llama"), build("llama")
    ferrum.accelerate(fast)
    with torch.no_grad():
        actual, expected = (change(model)(**padded_batch()).logits[0] for model in (fast, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_an_accelerated_model_compiles(fresh_compiler):
    model = build("llama")
    with torch.no_grad():
        expected = model(**padded_batch()).logits[0]
        ferrum.accelerate(model)
        actual = torch.compile(model, backend="eager", fullgraph=True)(**padded_batch()).logits[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_training_still_works():
    plain, fast = build("gpt2"), build("gpt2")
    ferrum.accelerate(fast)
    for model in (plain, fast):
        torch.manual_seed(2)
        model.train()(**padded_batch(), labels=padded_batch()["input_ids"]).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))


def test_what_is_not_recognized_is_left_alone():
    class Clamped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)

        def forward(self, x):
            return self.last(self.first(x).clamp(0, 7))

    model = torch.nn.Sequential(Clamped(), torch.nn.PReLU(8), torch.nn.GroupNorm(2, 8))
    state = torch.get_rng_state()
    report = ferrum.accelerate(model)
    assert report.replaced == {"0.first": "Projection", "0.last": "Projection"}
    assert report.left == {"1": "PReLU", "2": "GroupNorm"}
    assert torch.equal(torch.get_rng_state(), state)
