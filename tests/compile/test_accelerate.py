import copy

import pytest
import torch
import transformers
from accelerated_models import FAMILIES, GATED, SIZES, Ops, assert_same_logits, build, padded_batch, reload

import torch_ferrum as ferrum
from torch_ferrum.ops.registry import triton_on_cpu


def storage_bytes(model):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}.values()
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_same_tokens_with_and_without_padding(family, cache, device):
    model, batch = build(family, device), padded_batch(device)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    prompts = [batch, {name: tensor[:1] for name, tensor in batch.items()}]
    expected = [
        model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True) for prompt in prompts
    ]
    kinds = list(ferrum.accelerate(model, always=True).replaced.values())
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
        ferrum.accelerate(model, always=True)
        torch.testing.assert_close(model(**padded_batch(device)).last_hidden_state, expected, rtol=1e-4, atol=1e-4)


def test_a_gpu_keeps_torchs_single_ops():
    pytest.importorskip("triton")
    encoder = transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=96)).eval()
    with triton_on_cpu():
        assert set(ferrum.accelerate(encoder).replaced.values()) == {"Layer"}
        kinds = set(ferrum.accelerate(build("llama")).replaced.values())
        assert kinds == {"Layer", "Norm", "MLP", "attention implementation"}
        assert "Projection" in ferrum.accelerate(encoder, always=True).replaced.values()


def test_a_gpu_takes_the_attention_of_a_decoder_with_its_own_config():
    pytest.importorskip("triton")
    model = transformers.T5ForConditionalGeneration(transformers.AutoConfig.for_model("t5", **SIZES, **T5)).eval()
    with triton_on_cpu():
        assert ferrum.accelerate(model).replaced["decoder.config"] == "attention implementation"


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


def test_a_compiled_projection_stays_our_op_on_each_device(device, fresh_compiler):
    model, x, calls = torch.nn.Linear(8, 8, device=device), torch.randn(2, 8, device=device), []

    def noting(graph, inputs):
        calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        expected = model(x)
        ferrum.accelerate(model, always=True)
        torch.testing.assert_close(torch.compile(model, backend=noting, fullgraph=True)(x), expected)
    assert any("ferrum.gemm" in call for call in calls)


def test_derivatives_pass_through_vmap():
    """A batched tensor says that it needs no gradient, whatever it wraps."""
    model, x = torch.nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    ferrum.accelerate(model)
    gradient = torch.func.grad(lambda x: torch.vmap(model)(x).sum())(x)
    torch.testing.assert_close(gradient, model.weight.sum(0).expand(2, 4))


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


def tiny(family, **options):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES, **options)).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    return model


T5 = {"d_ff": 96, "d_kv": 16, "num_decoder_layers": 2}
WHISPER = {"decoder_layers": 1, "decoder_attention_heads": 4, "max_source_positions": 6, "num_mel_bins": 4}
WHISPER |= {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
OTHERS = {
    "t5": (T5, {"Projection": 32, "Norm": 12, "MLP": 4}),
    "mt5": (T5, {"Projection": 36, "Norm": 12, "MLP": 4}),
    "distilbert": ({"hidden_dim": 96}, {"Projection": 12, "Norm": 5, "MLP": 2}),
    "cohere": (GATED, {"Projection": 14, "Norm": 3, "MLP": 2}),
    "olmo2": (GATED, {"Projection": 14, "Norm": 9, "MLP": 2}),
    "vit": ({"image_size": 32, "intermediate_size": 96}, {"Projection": 13, "Norm": 5}),
    "whisper": (WHISPER, {"Projection": 22, "Norm": 9}),
}


@pytest.mark.parametrize("family", OTHERS)
@torch.no_grad()
def test_other_architectures_keep_their_results(family):
    options, counts = OTHERS[family]
    model, ids = tiny(family, **options), padded_batch()["input_ids"]
    first = {"vit": torch.randn(2, 3, 32, 32), "whisper": torch.randn(3, 4, 12)}.get(family, ids)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    expected = model(first, **more).last_hidden_state
    kinds = list(ferrum.accelerate(model, always=True).replaced.values())
    assert {kind: kinds.count(kind) for kind in counts} == counts
    with Ops() as seen:
        torch.testing.assert_close(model(first, **more).last_hidden_state, expected, rtol=1e-4, atol=1e-4)
    assert not {"aten.mm", "aten.addmm", "aten.linear", "aten.rsqrt", "aten.native_layer_norm"} & set(seen.names)


@torch.no_grad()
def test_a_projection_may_stay_in_float32():
    plain, fast = (tiny("t5", **T5).encoder.block[0].layer[1].DenseReluDense.bfloat16() for _ in range(2))
    plain.wo.float(), fast.wo.float()
    ferrum.accelerate(fast)
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    torch.testing.assert_close(fast(x), plain(x), rtol=2e-2, atol=2e-2)


def test_models_that_test_for_sdpa_keep_their_course():
    sizes = {"head_dim": 16, "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
    layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    layers["layer_types"] = ["sliding_attention", "full_attention"] * 2
    config = transformers.AutoConfig.for_model("gemma4_text", **SIZES | GATED | sizes | layers, global_head_dim=16)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), padded_batch()["input_ids"][:1]
    with torch.no_grad():
        expected = model(ids, logits_to_keep=3).logits
        assert "attention implementation" in ferrum.accelerate(model).replaced.values()
        torch.testing.assert_close(model(ids, logits_to_keep=3).logits, expected, rtol=1e-4, atol=1e-4)


def test_other_models_keep_their_attention():
    model = build("llama")
    other = type(model)(model.config)
    ferrum.accelerate(model)
    with torch.no_grad(), Ops() as seen:
        other(**padded_batch())
    assert not any("ferrum" in name for name in seen.names)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_a_later_change_to_the_experts_takes_effect(implementation):
    plain, fast = build("mixtral"), build("mixtral")
    fast.set_experts_implementation(implementation)
    ferrum.accelerate(fast)
    for model in (plain, fast):
        first, second = (layer.mlp.experts for layer in model.model.layers)
        first.act_fn = torch.nn.Tanh()
        second.act_fn.register_forward_hook(lambda module, inputs, output: -output)
    assert_same_logits(fast, plain)


def test_compiled_experts_stay_one_op_until_they_change(fresh_compiler):
    def backend(graph, inputs):
        counts.append(sum(str(node.target) == "ferrum.mixture_of_experts.default" for node in graph.graph.nodes))
        return graph

    model, counts, x = build("mixtral"), [], torch.randn(2, 3, 64)
    model.set_experts_implementation("batched_mm")
    block = model.model.layers[0].mlp
    block.experts.act_fn = transformers.activations.ACT2FN["gelu_pytorch_tanh"]
    ferrum.accelerate(model)
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), block(x))
        block.experts.act_fn = torch.nn.Tanh()
        torch.testing.assert_close(compiled(x), block(x))
    assert counts == [1, 0]


def test_somebody_elses_implementations_stay(monkeypatch):
    from transformers.integrations.moe import ExpertsInterface
    from transformers.modeling_utils import AttentionInterface

    monkeypatch.setitem(ExpertsInterface._global_mapping, "idle", lambda module, x, *routing: x)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", lambda module, q, *_, **__: (q.mT, None))
    plain, fast = build("mixtral"), build("mixtral")
    for model in (plain, fast):
        model.set_experts_implementation("idle")
    assert set(ferrum.accelerate(fast).replaced.values()) == {"Projection", "Norm"}
    assert_same_logits(fast, plain)


def test_a_compiled_model_keeps_its_products_and_follows_changes(fresh_compiler):
    plain, fast = (build("phi3").model.layers[0].mlp for _ in range(2))
    ferrum.accelerate(fast)
    compiled, x = torch.compile(fast, backend="aot_eager", fullgraph=True), torch.randn(3, 64)
    with torch.no_grad():
        assert torch._dynamo.export(fast)(x).graph_module.code.count("ferrum.gemm") == 2
        torch.testing.assert_close(compiled(x), plain(x))
        plain.activation_fn = fast.activation_fn = torch.nn.Tanh()
        torch.testing.assert_close(compiled(x), plain(x))
