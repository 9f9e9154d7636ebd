"""A bad argument raises before anything is written, and names the op, the argument, the need and what it got."""

import inspect
import math
import re

import pytest
import torch
from proving import MUTATING, SAMPLES, each_op, inputs, needs_gpu, tensors_of

import torch_ferrum as ferrum
from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing.guards import GuardedArguments


def assert_refused(op, changes, error, name, got, device="cpu"):
    case = SAMPLES[op]
    guarded = GuardedArguments(case.arguments(torch.float16), torch.device(device))
    arguments = guarded.values | {
        key: new(guarded.values[key]) if callable(new) else new for key, new in changes.items()
    }
    for _ in range(2):  # A refusal must not leave a plan behind.
        with pytest.raises(error, match=rf"^ferrum\.{OPS[op].name}: {name} must .+, got .*{re.escape(got)}"):
            case.function(**arguments)
    assert not list(guarded.damage([]))


def one_short(tensor):
    return tensor[..., :-1]


def one_fewer(tensor):
    return tensor[:-1]


def extra_dimension(tensor):
    return tensor[None]


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


TENSORS = [(op, name) for op, case in SAMPLES.items() for name in tensors_of(case.arguments(torch.float16))]
EPS = [op for op, spec in OPS.items() if "eps" in spec.names]
ATTENTION = ["flash_attention", "varlen_attention", "paged_attention", "decode_attention"]
ACTIVATED = [op for op, spec in OPS.items() if "activation" in spec.names]
BAD_VALUES = [
    *((op, {"eps": eps}, "eps", str(eps)) for op in EPS for eps in (-1.0, math.nan, math.inf)),
    *((op, {"window": window}, "window", str(window)) for op in ATTENTION for window in (0, -1)),
    *((op, {"scale": scale}, "scale", str(scale)) for op in ATTENTION for scale in (math.nan, math.inf)),
    *((op, {"softcap": cap}, "softcap", str(cap)) for op in ATTENTION for cap in (0.0, -1.0, math.nan, math.inf)),
    *((op, {"sinks": half(3)}, "sinks", "[3]") for op in ATTENTION),
    *((op, {"activation": "swish"}, "activation", "'swish'") for op in ACTIVATED),
    *((op, {"x": half()}, "x", "[]") for op in ("gemm", "gated_activation", "rms_norm", "layer_norm", "softmax")),
    ("gated_activation", {"x": half(3, 73), "up": None}, "x", "73]"),
    ("gated_rms_norm", {"weight": half(0)}, "weight", "[0]"),
    ("gemm", {"weight": one_fewer}, "weight", "[33, 19]"),
    ("add_inplace", {"y": extra_dimension}, "y", "[1, 7, 37]"),
    ("copy_slice", {"length": -1}, "length", "-1"),
    ("copy_slice", {"src_offset": -1}, "src_offset", "-1"),
    ("copy_slice", {"src_offset": 13}, "src_offset", "13"),
    ("copy_slice", {"dst_offset": 15}, "dst_offset", "15"),
    ("copy_slice", {"dst_offset": 2**63 - 1}, "dst_offset", str(2**63 - 1)),
    ("embedding_lookup", {"table": extra_dimension}, "table", "[1, 50, 37]"),
    ("softcap", {"limit": 0.0}, "limit", "0.0"),
    ("qk_norm_rope", {"parts": "kv"}, "parts", "'kv'"),
    ("decode_attention", {"q_growth_step": 0}, "q_growth_step", "0"),
    ("qk_norm_rope", {"kv_heads": 0}, "kv_heads", "0"),
    ("qk_norm_rope", {"kv_heads": 4}, "qkv", "[5, 8, 32]"),
    ("qk_norm_rope", {"cos_sin": torch.zeros(9, 34)}, "cos_sin", "[9, 34]"),
    ("flash_attention", {"causal": False, "window": 4}, "causal", "False"),
    ("flash_attention", {"q": half(2, 3, 19, 32)}, "k", "2"),
    ("flash_attention", {"q": half(2, 4, 19, 577)}, "q", "577]"),
    ("flash_attention", {"q": half(2, 4, 19, 513), **dict.fromkeys("kv", half(2, 2, 19, 513))}, "v", "513]"),
    ("flash_attention", {"v": half(2, 2, 19, 33)}, "v", "33]"),
    ("flash_attention", {"v": half(2, 2, 19, 0)}, "v", "0]"),
    ("flash_attention", {"v": half(2, 2, 18, 32)}, "v", "18, 32]"),
    ("varlen_attention", {"causal": False, "lookahead": 1}, "causal", "False"),
    ("varlen_attention", {"v": one_fewer}, "v", "[103, 2, 32]"),
    ("varlen_attention", {"cu_seqlens_q": lambda starts: starts[:0]}, "cu_seqlens_q", "[0]"),
    *((op, {"lookahead": -1}, "lookahead", "-1") for op in ("varlen_attention", "paged_attention")),
    ("merge_attention", {"out_a": half(4, 32)}, "out_a", "[4, 32]"),
    ("paged_attention", {"v_cache": lambda cache: cache.repeat(1, 1, 1, 2)}, "v_cache", "64]"),
    ("paged_attention", {"v_cache": lambda cache: cache[:, 1:]}, "v_cache", "15, 2, 32]"),
    ("kv_cache_append", {"v_cache": one_fewer}, "v_cache", "[3, 4, 2, 32]"),
    ("kv_cache_append", {"v_cache": one_short}, "v", "32]"),
    ("flash_attention", {"k": one_fewer}, "k", "[1, 2, 19, 32]"),
    ("paged_attention", {"q": half(26, 3, 32)}, "k_cache", "2"),
    ("paged_attention", {"k_cache": half(4, 0, 2, 32)}, "k_cache", "[4, 0, 2, 32]"),
    ("decode_attention", {"qkv": half(4, 7, 32)}, "k_cache", "2"),
    ("decode_attention", {"block_table": one_fewer}, "block_table", "[3, 4]"),
    *(("top_k_softmax", {"top_k": top_k}, "top_k", str(top_k)) for top_k in (0, 9)),
    ("top_k_softmax", {"logits": half(1, 4097)}, "logits", "[1, 4097]"),
    *(("top_k_sigmoid", {"groups": groups}, "groups", str(groups)) for groups in (0, 5, 12, 33)),
    *(("top_k_sigmoid", {"top_groups": count}, "top_groups", str(count)) for count in (0, 4)),
    ("top_k_sigmoid", {"top_k": 9}, "top_k", "9"),
    ("top_k_sigmoid", {"scale": math.inf}, "scale", "inf"),
    *(("mixture_of_experts", {name: 0.0}, name, "0.0") for name in ("alpha", "limit")),
    ("mixture_of_experts", {"activations": "fp4"}, "activations", "'fp4'"),
    ("mixture_of_experts", {"up": None}, "up", "None"),
    ("mixture_of_experts", {"ids": one_fewer}, "ids", "[2, 2]"),
    ("mixture_of_experts", {"ids": lambda ids: ids[:, :0]}, "ids", "[3, 0]"),
    ("mixture_of_experts", {"gate_up": half(48, 32)}, "gate_up", "[48, 32]"),
    ("mixture_of_experts", {"gate_up": half(0, 48, 32)}, "gate_up", "[0, 48, 32]"),
    ("mixture_of_experts", {"gate_up": half(4, 47, 32)}, "gate_up", "[4, 47, 32]"),
    ("mixture_of_experts", {"down": one_fewer}, "down", "[3, 32, 24]"),
    ("mixture_of_experts", {"down_layout": "int4-g32-f16"}, "down", "[32, 24]"),
    ("mixture_of_experts", {"down_layout": "int7"}, "layout", "'int7'"),
    *(("causal_conv1d", {"weight": half(24, taps)}, "weight", f"[24, {taps}]") for taps in (1, 17)),
    ("causal_conv1d", {"cu_seqlens": None}, "slots", "[3]"),
    ("gated_delta_rule", {"q": half(9, 2, 257)}, "q", "257]"),
    ("gated_delta_rule", {"v": half(9, 3, 8)}, "v", "[9, 3, 8]"),
    ("latent_append", {"q_rope": one_short}, "q_rope", "5]"),
    ("indexer_append", {"pooled": lambda pooled: pooled[:, :1].expand(-1, 3, -1)}, "pooled", "3, 24]"),
    *(("indexer_select", {name: 0}, name, "0") for name in ("ratio", "top_k")),
    ("inject_rms_norm", {"gates": None}, "gates", "None"),
    ("logsumexp", {"x": half(3, 0)}, "x", "[3, 0]"),
    ("argmax", {"logits": half(3, 0)}, "logits", "[3, 0]"),
    ("sample", {"seen": None}, "seen", "None"),
]
FIXED_WIDTHS = {
    "add_inplace": "y",
    "rms_norm": "weight",
    "fused_add_rms_norm": "residual weight",
    "gated_activation": "up",
    "rms_norm_add": "residual weight scale",
    "gated_rms_norm": "gate weight",
    "layer_norm": "weight bias",
    "gemm": "weight bias residual norm_weight",
    "gemm.out": "out",
    "quantized_gemm": "x weight bias residual norm_weight",
    "quantized_gemm.out": "out",
    "quantized_embedding_lookup": "table",
    "qk_norm_rope": "positions cos_sin q_norm k_norm",
    "qkv_append": "qkv positions cos_sin v_cache slots q_norm k_norm",
    "kv_cache_append": "v k_cache slots",
    "flash_attention": "k",
    "varlen_attention": "k cu_seqlens_k",
    "merge_attention": "lse_a out_b lse_b",
    "paged_attention": "k_cache cu_seqlens_q seq_lens",
    "decode_attention": "qkv cos_sin v_cache seq_lens q_norm k_norm",
    "top_k_softmax": "expert_scales",
    "top_k_sigmoid": "bias",
    "mixture_of_experts": "weights gate_up down up residual norm_weight gate_up_bias down_bias up_bias up_order",
    "causal_conv1d": "state seq_lens cu_seqlens accepted",
    "gated_delta_rule": "k a b a_log dt_bias state seq_lens cu_seqlens accepted",
    "head_gemm": "weight",
    "latent_append": "latents positions cos_sin norm_weight cache slots",
    "indexer_append": "positions cos_sin q_norm k_norm keys pooled slots",
    "indexer_select": "pooled cu_seqlens_q seq_lens",
    "inject_rms_norm": "weight update gates",
    "mix_streams": "shares gate_weight",
    "sample": "seeds temperature top_k top_p min_p repetition_penalty seen mask",
}


@pytest.mark.parametrize(("op", "changes", "name", "got"), BAD_VALUES)
def test_bad_value(op, changes, name, got):
    assert_refused(op, changes, ValueError, name, got)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op, names in FIXED_WIDTHS.items() for name in names.split()])
def test_bad_shape(op, name):
    shape = list(one_short(SAMPLES[op].arguments(torch.float16)[name]).shape)
    assert_refused(op, {name: one_short}, ValueError, name, str(shape))


@pytest.mark.parametrize(("op", "name"), [pair for pair in TENSORS if pair != ("copy_slice", "src")])
def test_bad_dtype(op, name):
    assert_refused(op, {name: torch.Tensor.double}, TypeError, name, "torch.float64")


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=needs_gpu)])
@each_op
def test_mixed_devices(op, other):
    names = [OPS[op].names[at] for at in OPS[op].tensors]
    for name in names[1:]:
        assert_refused(op, {name: lambda tensor: tensor.to(other)}, ValueError, name, other)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in MUTATING for name in SAMPLES[op].mutates])
def test_a_written_argument_must_not_repeat_elements(op, name, device):
    assert_refused(op, {name: lambda tensor: tensor[:1].expand_as(tensor)}, ValueError, name, "strides [0", device)


@pytest.mark.parametrize("op", ["kv_cache_append", "qkv_append", "decode_attention"])
def test_the_caches_must_not_overlap(op, device):
    arguments = inputs(SAMPLES[op], device)
    SAMPLES[op].function(**arguments)  # The refusal must not depend on the plan being new.
    with pytest.raises(ValueError, match=f"ferrum.{op}: k_cache and v_cache must not overlap"):
        SAMPLES[op].function(**arguments | {"v_cache": arguments["k_cache"]})


@each_op
def test_the_python_function_matches_the_schema(op):
    function = getattr(ferrum, OPS[op].name)
    parameters = inspect.signature(function).parameters
    schema = SAMPLES[op].function._schema.arguments
    picks_the_overload = {"return_lse"} if op.endswith(".out") else {"return_lse", "out"}
    assert [name for name in parameters if name not in picks_the_overload] == [each.name for each in schema]
    for argument in schema:
        default = parameters[argument.name].default
        if argument.has_default_value():
            assert (list(default) if isinstance(default, tuple) else default) == argument.default_value
        else:
            assert default is inspect.Parameter.empty or argument.name in ("out", "seeds")
    assert function.__doc__
