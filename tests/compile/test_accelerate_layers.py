"""A layer that `accelerate` fused gives what its own code would, for any call and after any change."""

import gc
import pickle
import weakref

import pytest
import torch
import transformers
from accelerated_models import GATED, Ops, assert_close, build, children_called, is_fused, padded_batch, pair
from torch import nn
from transformers.models.llama import modeling_llama

import torch_ferrum as ferrum
from torch_ferrum.nn.acceleration import layers

pytestmark = pytest.mark.usefixtures("without_derivatives")

SEQ2SEQ = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
SEQ2SEQ |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", GATED | {"attention_bias": True}),
        ("qwen2", GATED),
        ("qwen3", GATED | {"head_dim": 32}),
        ("mistral", GATED | {"sliding_window": 4}),
        ("olmo2", GATED),
        ("granite", GATED | {"residual_multiplier": 0.5}),
        ("phi", GATED),
        ("gemma3_text", GATED | {"head_dim": 16}),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 96}),
        ("bert", {"intermediate_size": 96}),
        ("modernbert", {"intermediate_size": 96, "local_attention": 4}),
        ("distilbert", {"hidden_dim": 96}),
    ],
)
def test_every_position_keeps_its_result(family, options, device):
    (fast, plain), batch = pair(family, device, **options), padded_batch(device)
    for inputs in (batch, {"input_ids": batch["input_ids"][:1, :5]}, {"input_ids": batch["input_ids"][:, :1]}):
        assert_close(fast(**inputs).last_hidden_state, plain(**inputs).last_hidden_state)
        assert is_fused(fast, **inputs) and not is_fused(plain, **inputs)


def test_a_llama_layer_is_four_products_and_attention(device):
    fast, _ = pair("llama", device, always=True, **GATED)
    with Ops() as seen:
        fast(padded_batch(device)["input_ids"])
    layer = ["ferrum.gemm", "ferrum.flash_attention", *["ferrum.gemm"] * 3]
    assert [name for name in seen.names if "ferrum" in name] == [*layer * 2, "ferrum.rms_norm"]


@pytest.mark.parametrize("factor", [0.3, -0.3, 0.0])
def test_a_positive_factor_of_the_queries_joins_the_scale(factor, device):
    fast, plain = (model.decoder.layers[0] for model in pair("opt", device, ffn_dim=96))
    fast.self_attn.scaling = plain.self_attn.scaling = factor
    x = torch.randn(2, 5, 64, device=device)
    assert_close(fast(x), plain(x))
    with Ops() as seen:
        fast(x)
    assert ("aten.mul" in seen.names) == (factor <= 0)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_cross_attention_reads_and_fills_its_cache(options, device):
    fast, plain = pair("bart", device, transformers.AutoModelForSeq2SeqLM, **SEQ2SEQ)
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}

    def generate(model):
        return model.generate(**padded_batch(device), **settings, **options, disable_compile=True).logits

    for _ in range(2):
        assert_close(generate(fast), generate(plain))
    assert "BartAttention" not in children_called(fast, generate)


def first(model):
    return model.layers[0]


def scale_queries(model):
    first(model).self_attn.q_proj.register_forward_hook(lambda module, inputs, output: output * 3)


def share_keys_and_values(model):
    attention = first(model).self_attn
    attention.v_proj.weight = attention.k_proj.weight


def transpose_in_place(model):
    weight = first(model).self_attn.o_proj.weight
    weight.data = weight.data.T


def swap_data(model):
    keys, values = first(model).self_attn.k_proj.weight, first(model).self_attn.v_proj.weight
    keys.data, values.data = values.data, keys.data


def negate_lazily(model):
    weight = first(model).self_attn.k_proj.weight
    weight.data = torch._neg_view(weight.data)


def halve_the_heads(model):
    attention = first(model).self_attn
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight.data = projection.weight.data.chunk(2)[0]
    attention.o_proj.weight.data = attention.o_proj.weight.data[:, :32]


def scalar_gain(model):
    first(model).input_layernorm.weight = nn.Parameter(torch.full((1,), 2.0))


CHANGES = {
    "hook": scale_queries,
    "hook on attention": lambda m: first(m).self_attn.register_forward_hook(lambda _, x, y: (-y[0], y[1])),
    "hook on the layer": lambda m: first(m).register_forward_pre_hook(lambda _, x: (-x[0], *x[1:])),
    "scaling": lambda m: setattr(first(m).self_attn, "scaling", 2.0),
    "not causal": lambda m: setattr(first(m).self_attn, "is_causal", False),
    "epsilon": lambda m: setattr(first(m).post_attention_layernorm, "variance_epsilon", 3.0),
    "new bias": lambda m: setattr(first(m).self_attn.k_proj, "bias", nn.Parameter(torch.arange(32.0))),
    "written weight": lambda m: first(m).self_attn.k_proj.weight.data.mul_(3),
    "shared weight": share_keys_and_values,
    "transposed weight": transpose_in_place,
    "swapped weights": swap_data,
    "negated view": negate_lazily,
    "pruned heads": halve_the_heads,
    "scalar gain": scalar_gain,
    "no MLP": lambda m: setattr(first(m), "mlp", nn.Identity()),
    "assigned state": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
    "cast and back": lambda m: m.double().float(),
    "cast": nn.Module.double,
    "eager attention": lambda m: m.set_attn_implementation("eager"),
    "dropout": lambda m: setattr(first(m.train()).self_attn, "attention_dropout", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_takes_effect(name):
    models, results = pair("llama", **GATED), []
    for model in models:
        model(padded_batch()["input_ids"])
        CHANGES[name](model)
        torch.manual_seed(1)
        results.append(model(padded_batch()["input_ids"]).last_hidden_state)
    assert_close(*results)


def interleaved(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def unsigned(x):
    return torch.cat((x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def uneven(x):
    return torch.cat((-x[..., x.shape[-1] // 4 :], x[..., : x.shape[-1] // 4]), dim=-1)


def by_tokens(x):
    return torch.cat((-x[..., x.shape[-2] // 2 :], x[..., : x.shape[-2] // 2]), dim=-1)


def unswapped(x):
    return torch.cat((-x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]), dim=-1)


def in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    "rotate", [modeling_llama.rotate_half, interleaved, unsigned, uneven, by_tokens, unswapped, in_place]
)
def test_rope_is_fused_only_in_its_own_spelling(rotate, kernel_device, monkeypatch):
    """The angles of the two halves differ, and so do those of the sequences."""
    fast, plain = map(first, pair("llama", kernel_device, **GATED))
    x, angles = torch.randn(3, 6, 64, device=kernel_device), tuple(torch.randn(2, 3, 6, 16, device=kernel_device))
    fast(x, position_embeddings=angles)
    monkeypatch.setattr(modeling_llama, "rotate_half", rotate)
    assert_close(fast(x, position_embeddings=angles), plain(x, position_embeddings=angles))


@pytest.mark.parametrize("shape", [(1, 6, 16), (3, 1, 16), (3, 6, 1), (1, 1, 1)], ids=str)
def test_angles_may_broadcast(shape, kernel_device):
    fast, plain = map(first, pair("llama", kernel_device, **GATED))
    x, angles = (
        torch.randn(6, 3, 64, device=kernel_device).transpose(0, 1),
        tuple(torch.randn(2, *shape, device=kernel_device)),
    )
    assert_close(fast(x, position_embeddings=angles), plain(x, position_embeddings=angles))


@pytest.mark.parametrize("width", [64, 40])
def test_a_norm_takes_in_the_sum_before_it(width, kernel_device):
    fast, plain = (
        model.encoder.layer[0] for model in pair("bert", kernel_device, hidden_size=width, intermediate_size=8)
    )
    x = torch.randn(2, 5, 2 * width, device=kernel_device)
    for rows in (x[..., :width], x[..., ::2], x[:, :, :width].transpose(0, 1)):
        assert_close(fast(rows), plain(rows))


def test_hidden_states_and_attentions_are_still_collected():
    (fast, plain), batch = pair("bert", intermediate_size=96), padded_batch()
    assert_close(*(model(**batch, output_hidden_states=True).hidden_states for model in (fast, plain)))
    assert is_fused(fast, **batch)
    for model in (fast, plain):
        model.set_attn_implementation("eager")
    assert_close(*(model(**batch, output_attentions=True).attentions for model in (fast, plain)))


def test_a_function_mode_takes_effect_and_a_default_device_costs_no_fusion():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return (
                result / 2 if function in (nn.functional.linear, nn.functional.scaled_dot_product_attention) else result
            )

    (fast, plain), batch = pair("llama", **GATED), padded_batch()
    for mode in (Halving(), torch.device("cpu")):
        with mode:
            assert_close(fast(**batch)[0], plain(**batch)[0])
            assert is_fused(fast, **batch) == isinstance(mode, torch.device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_still_recomputes(reentrant):
    gradients = []
    for model in pair("llama", **GATED):
        calls = []
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        first(model).input_layernorm.register_forward_hook(lambda *_, calls=calls: calls.append(None))
        with torch.enable_grad():
            model(padded_batch()["input_ids"])[0].square().mean().backward()
        gradients.append([weight.grad for weight in model.parameters()])
        assert len(calls) == 2
    assert_close(*gradients)


def test_somebody_elses_cache_gets_the_layers_own_calls():
    class Meddling(transformers.DynamicCache):
        def update(self, keys, values, layer, *args, **kwargs):
            self.model.layers[layer].post_attention_layernorm.variance_epsilon += 1
            return super().update(keys, values, layer, *args, **kwargs)

    results = []
    for model in pair("llama", **GATED):
        cache = Meddling()
        cache.model = model
        results.append(model(**padded_batch(), past_key_values=cache).last_hidden_state)
    assert_close(*results)


def test_a_layer_that_keeps_changing_stops_being_traced(monkeypatch):
    (fast, plain), traces, trace = map(first, pair("llama", **GATED)), [], layers._trace
    monkeypatch.setattr(layers, "_trace", lambda layer, *args: traces.append(layer) or trace(layer, *args))
    x, angles = torch.randn(1, 2, 64), tuple(torch.randn(2, 1, 2, 16))
    for step in range(40):
        fast.self_attn.scaling = plain.self_attn.scaling = 1 / (1 + step)
        assert_close(fast(x, position_embeddings=angles), plain(x, position_embeddings=angles))
    assert traces.count(fast) < 20


def test_moving_the_model_frees_its_stacked_weights():
    ferrum.accelerate(model := build("llama"))
    model(**padded_batch())
    storage = weakref.ref(model.model.layers[0].self_attn.q_proj.weight.untyped_storage())
    model.half()
    gc.collect()
    assert storage() is None


def test_a_pickled_model_is_fused_again():
    fast, plain = pair("bert", intermediate_size=96)
    fast(**padded_batch())
    loaded = pickle.loads(pickle.dumps(fast))
    assert_close(loaded(**padded_batch())[0], plain(**padded_batch())[0])
    assert is_fused(loaded, **padded_batch())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript_traces_the_layers_own_code():
    fast, plain = (model.encoder.layer[0] for model in pair("bert", intermediate_size=96))
    traced, x = torch.jit.trace(fast, torch.randn(2, 3, 64)), torch.randn(1, 5, 64)
    assert_close(traced(x), plain(x))


def test_a_captured_model_follows_its_inputs(device):
    fast, plain = pair("bert", device, intermediate_size=96)
    layer, x = fast.encoder.layer[0], torch.randn(2, 2, 5, 64, device=device)
    layer(x[0])
    assert "BertAttention" not in children_called(layer, lambda layer: ferrum.capture(layer, x[0]))
    assert_close(ferrum.capture(layer, x[0])(x[1]), plain.encoder.layer[0](x[1]))
