import functools
import math

import pytest
import torch
from proving import MANY, SAMPLES, assert_near, each_backend, each_case, on, prove, run_with_bad_index

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.quant.layout import Layout
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases import quantized
from torch_ferrum.testing.cases.experts import (
    in_act_order,
    mixture,
    packed_down,
    packed_gate_up,
    routing,
    with_biases,
    with_up_apart,
)

MIX = "mixture_of_experts"
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
each_size = pytest.mark.parametrize("tokens", [2, 40], ids=["few tokens", "many tokens"])


@each_case("top_k_softmax", "top_k_sigmoid", MIX)
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def test_many_tokens_are_routed(device):
    prove(builtin("top_k_softmax", "many tokens", routing, MANY, 3, 1), device.type)


def test_many_tokens_are_mixed(device):
    prove(builtin(MIX, "many tokens", mixture, MANY, 1, 2, 8, 4, "residual"), device.type)


def routed(x, logits, gate_up, down):
    weights, ids = ferrum.top_k_softmax(logits, 2)
    return ferrum.mixture_of_experts(x, ids, weights, gate_up, down)


def layer(device, tokens, seed=0):
    """The arguments of `routed`."""
    draw = Draw(torch.float16, seed)
    arguments = mixture(draw, tokens, 2, 8, 32, 16) | {"logits": draw.normal(tokens, 8)}
    return [arguments[name].to(device) for name in ("x", "logits", "gate_up", "down")]


@each_size
def test_padding_rows_of_nan_leave_the_others_unchanged(tokens, kernel_device):
    x, logits, *stacks = layer(kernel_device, tokens)
    expected = routed(x, logits, *stacks)
    x[1::3], logits[1::3], expected[1::3] = math.nan, math.nan, 0
    assert_near(routed(x, logits, *stacks), expected)


@each_size
def test_nan_in_a_routed_row_changes_no_bit_of_the_others(tokens, kernel_device):
    x, *others = layer(kernel_device, tokens)
    expected = routed(x, *others)
    x[1, 5] = expected[1] = math.nan
    torch.testing.assert_close(routed(x, *others), expected, rtol=0, atol=0, equal_nan=True)


@each_size
def test_with_no_expert_at_all_the_residual_remains(tokens, kernel_device):
    arguments = mixture(Draw(torch.float16), tokens, 2, 8, 32, 16, "residual")
    arguments["ids"].fill_(-1)
    assert torch.equal(ferrum.mixture_of_experts(**on(kernel_device, arguments)).cpu(), arguments["residual"])


@each_backend
@pytest.mark.parametrize("column", [-1, 32])
def test_an_order_that_names_no_column(column, backend):
    arguments = SAMPLES[MIX].arguments(torch.float16)
    expert = arguments["ids"][0, 0]
    arguments["up_order"][expert, 5] = column
    if results := run_with_bad_index(SAMPLES[MIX], backend, arguments):
        (result,) = results.values()
        assert torch.equal(result.isnan().all(1).cpu(), (arguments["ids"] == expert).any(1))


@each_size
def test_a_replay_follows_new_routes(tokens, device):
    captured = ferrum.capture(routed, *layer(device, tokens))
    spread, crowded, padding = (layer(device, tokens, seed) for seed in (1, 2, 3))
    crowded[1][:, 6:] += 100
    padding[1].fill_(math.nan)
    for arguments in (spread, crowded, padding, spread):
        assert torch.equal(captured(*arguments), routed(*arguments))


@pytest.mark.parametrize("tokens", [1, 23])
def test_both_stacks_packed_equal_their_quantized_products(tokens, device):
    """In float32, so that both ways round the hidden rows to the same steps."""
    draw, layout = Draw(torch.float32), "int8-g32-f16"
    down = packed_down(draw, layout, 1)["down"][:2, :16, :1].contiguous()
    arguments = packed_gate_up(draw, layout, tokens)
    x, gate_up = arguments["x"].to(device), arguments["gate_up"][:2, :4].contiguous().to(device)
    ids, down = draw.integers(tokens, 1, high=2).to(device), down.to(device)
    hidden = [ferrum.quantized_gemm(x, each, layout, 64, activation="silu", gated=True) for each in gate_up]
    first, second = (ferrum.quantized_gemm(*pair, layout, 256) for pair in zip(hidden, down, strict=True))
    actual = ferrum.mixture_of_experts(
        x, ids, torch.ones_like(ids).float(), gate_up, down, gate_up_layout=layout, down_layout=layout
    )
    torch.testing.assert_close(actual, torch.where(ids == 0, first, second), rtol=1e-2, atol=1e-2 * first.std().item())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the kernels for packed groups need a GPU")
@pytest.mark.parametrize("tokens", [4, 30, 64, 128, 256])
def test_each_candidate_with_both_stacks_packed(tokens):
    """The groups range from empty to overflowing, and neither K nor N fills its last block."""
    draw, layout, experts, width, inner = Draw(torch.bfloat16), "int4-g32-f16", 8, 352, 160
    arguments = mixture(draw, tokens, 2, experts, width, inner, "norm_weight")
    arguments["ids"] = (10 * draw.uniform(tokens, 2) ** 3).int()
    for name, (n, k) in {"gate_up": (2 * inner, width), "down": (width, inner)}.items():
        stack = quantized.packed(draw, layout, experts * n, k).unflatten(0, (experts, -1))
        arguments |= {name: stack, f"{name}_layout": layout}
    expected = SAMPLES[MIX].reference(**arguments)
    run = functools.partial(ferrum.mixture_of_experts, **on(torch.device("cuda"), arguments))
    (offer,) = tuning.offered(run)
    assert any("expertnarrow" in name for name in offer.options) == (tokens <= 64)
    for name in offer.options:
        with tuning.forced(lambda op, offer, name=name: name):
            assert (run().cpu() - expected).norm() < 0.01 * expected.norm(), name


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper sorts the rows")
@pytest.mark.parametrize(
    ("layouts", "tokens", "dtype", "forms"),
    [
        (["mxfp4-g64-s32"] * 2, 30, torch.bfloat16, [with_biases]),
        (["mxfp4-g64-s32"] * 2, 700, torch.bfloat16, [with_biases]),
        (["int4-g32-f16", "uint4-g64-f32"], 100, torch.float16, [in_act_order]),
        (["uint4-g256-f16-s32", "nvfp4-g256-f32-s16"], 30, torch.bfloat16, []),
        (["int8-g32-f16", "fp8-g128-f32", "iq4-g32-f16"], 30, torch.float16, [with_biases, with_up_apart]),
    ],
    ids=["mxfp4", "mxfp4, tall", "act-order", "factors", "8 bits, up apart"],
)
def test_sorted_rows(layouts, tokens, dtype, forms):
    with tuning.forced(lambda op, offer: next(name for name in offer.options if "sortedrows" in name)):
        assert worst_row_error(uneven_groups(layouts, tokens, dtype, forms)) <= 0.03


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper rounds the rows")
@pytest.mark.parametrize(
    ("layouts", "activations", "tokens", "dtype", "forms"),
    [
        (["int8-g128-f16"] * 2, "int8", 700, torch.bfloat16, [with_biases]),
        (
            ["int8-g128-f16", "int8-g256-f32", "int8-g128-f16"],
            "int8",
            200,
            torch.float16,
            [in_act_order, with_up_apart],
        ),
        (["fp8-g256-f32"] * 2, "fp8", 200, torch.bfloat16, []),
        (["int4-g128-f16"] * 2, "fp8", 300, torch.bfloat16, []),
    ],
    ids=["biases", "act-order, up apart", "fp8", "int4"],
)
def test_rounded_rows(layouts, activations, tokens, dtype, forms):
    """Each of the three products that FP8 rounds for is off by about 3%."""
    arguments = uneven_groups(layouts, tokens, dtype, forms) | {"activations": activations}
    (offer,) = tuning.offered(lambda: ferrum.mixture_of_experts(**on(torch.device("cuda"), arguments)))
    assert "eightbit" in offer.default
    assert worst_row_error(arguments) <= (0.1 if activations == "fp8" else 0.03)


def worst_row_error(arguments):
    expected = SAMPLES[MIX].reference(**arguments).float()
    actual = ferrum.mixture_of_experts(**on(torch.device("cuda"), arguments)).cpu()
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max()


def uneven_groups(layouts, tokens, dtype, forms):
    """Groups range from empty to overflowing, and some ids name no expert. Where it can, K ends within a step."""
    draw, experts = Draw(dtype), 8
    width, inner = (max(Layout.parse(name).group, 64) * count for name, count in zip(layouts, (9, 5), strict=False))
    build, *others = *forms, mixture
    arguments = build(draw, *others, tokens, 2, experts, width, inner)
    arguments |= {"ids": (10 * draw.uniform(tokens, 2) ** 3).int(), "activation": "clamped_swiglu", "limit": 1.5}
    arguments["norm_weight"] = draw.normal(width, mean=1, std=0.3)
    for name, layout in zip(("gate_up", "down", "up"), layouts, strict=False):
        stack = quantized.packed(draw, layout, *arguments[name].flatten(0, 1).shape).unflatten(0, (experts, -1))
        arguments |= {name: stack, f"{name}_layout": layout}
    return arguments


@pytest.mark.parametrize("tokens", [1, 23])
def test_a_packed_expert_past_32_bits(tokens, device):
    """A packed stack is dense, so only a large one reaches that far. On the CPU, nearly all of it stays untouched."""
    draw, experts, inner, layout = Draw(torch.float16), 4096, 1024, "int8-g32-f16"
    arguments = packed_gate_up(draw, layout, tokens) | {"ids": torch.zeros(tokens, 2, dtype=torch.int32)}
    arguments["gate_up"] = arguments["gate_up"].flatten(0, 1).repeat(4, 1, 1)[None, : 2 * inner // 16]
    arguments["down"] = draw.normal(1, 256, inner, std=1 / 32)
    near = on(device, arguments)
    far = near | {"ids": near["ids"] + experts - 1, "down": near["down"].expand(experts, -1, -1)}
    far["gate_up"] = near["gate_up"].new_empty(experts, *near["gate_up"].shape[1:])
    far["gate_up"][-1] = near["gate_up"][0]
    assert far["gate_up"][-1].storage_offset() > 2**31
    assert_near(ferrum.mixture_of_experts(**far), ferrum.mixture_of_experts(**near))
    del far
    ferrum.memory.empty(device)
