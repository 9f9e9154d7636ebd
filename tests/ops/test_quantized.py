import dataclasses
import io
import math

import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    assert_repacks,
    each_backend,
    each_case,
    inputs,
    named,
    prove,
    run_with_bad_index,
)
from safetensors.torch import load, save

import torch_ferrum as ferrum
from torch_ferrum.nn import QuantizedLinear, RMSNorm
from torch_ferrum.quant import ggml
from torch_ferrum.quant.layout import Layout
from torch_ferrum.quant.packing import Unpacked
from torch_ferrum.quant.rounding import round_activations
from torch_ferrum.testing import Draw, builtin, check_all
from torch_ferrum.testing.cases.quantized import LAYOUTS, eight_bit, product

Q4 = "int4-g32-f16"


def relative_error(actual, expected):
    return float((actual.double().cpu() - expected.cpu()).norm() / expected.double().norm())


@each_case("quantized_gemm", "quantized_gemm.out", "quantized_embedding_lookup")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@pytest.mark.parametrize("rows", [1, 16, 64, 400])
def test_every_candidate(rows, device):
    case = dataclasses.replace(named("quantized_gemm", f"norm and gate, {rows} rows"), dtypes=[torch.bfloat16])
    assert [str(each) for each in check_all([case], [device.type], candidates=True) if each.status != "passed"] == []


@pytest.mark.parametrize("sizes", [(MANY, 3, 32), (1, 3 * MANY, 32), (0, 8, 32), (3, 0, 32)], ids=str)
def test_many_and_none(sizes, device):
    prove(builtin("quantized_gemm", "", product, Q4, *sizes, "bias"), device.type)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [1, 9])
def test_rounding_x_costs_less_than_symmetric_bytes_would(layout, rows, device):
    draw = Draw(torch.float32)
    arguments = product(draw, layout, rows, 256, 1024)
    x = arguments["x"] = draw.normal(rows, 1024) * draw.normal(1024).exp()
    blocks = x.view(-1, 32)
    step = blocks.abs().amax(1, keepdim=True) / 127
    reference = SAMPLES["quantized_gemm"].reference
    exact = reference(**arguments | {"x": x.double()})
    symmetric = reference(**arguments | {"x": ((blocks / step).round() * step).view_as(x)})
    actual = ferrum.quantized_gemm(**arguments | {"x": x.to(device), "weight": arguments["weight"].to(device)})
    assert relative_error(actual, exact) < relative_error(symmetric, exact)


@pytest.mark.parametrize(("activations", "largest_error"), [("fp8", 16 / 448), ("int8", 0.5 / 127)])
def test_rounding_to_eight_bits_errs_by_half_a_step_and_leaves_the_kits_x(activations, largest_error):
    draw = Draw(torch.float64)
    x = draw.normal(50, 512) * draw.normal(50, 1).exp()
    error = (round_activations(x, activations) - x).abs() / x.abs().amax(1, keepdim=True)
    assert 0.9 * largest_error < error.max() <= 1.001 * largest_error
    arguments = eight_bit(draw, Q4, activations, 9, 16, 512, "norm_weight")
    weighed = arguments["x"] * arguments["norm_weight"]
    assert torch.equal(round_activations(weighed, activations), weighed)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_row_that_is_not_finite_shows_and_spoils_no_other(bad, rows, kernel_device):
    arguments = inputs(builtin("quantized_gemm", "", product, Q4, rows, 20, 96), kernel_device)
    clean = ferrum.quantized_gemm(**arguments)
    arguments["x"][0, 41] = bad
    spoiled = ferrum.quantized_gemm(**arguments)
    assert not spoiled[0].isfinite().any() and torch.equal(spoiled[1:], clean[1:])


@each_backend
@pytest.mark.parametrize("index", [-1, 50, 2**40])
def test_an_id_outside_the_table(index, backend):
    """The table has 50 rows, so its last tile has room for id 50."""
    case = SAMPLES["quantized_embedding_lookup"]
    arguments = case.arguments(torch.float16)
    arguments["ids"][1, 2] = index
    if results := run_with_bad_index(case, backend, arguments):
        assert torch.equal(results["output 0"].isnan(), (arguments["ids"] == index)[..., None].expand(-1, -1, 96))


@each_backend
def test_a_weight_at_an_odd_address(backend):
    def build(draw):
        arguments = product(draw, Q4, 1, 32, 64)
        weight = arguments["weight"]
        return arguments | {"weight": weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)}

    prove(builtin("quantized_gemm", "misaligned", build), backend)


def test_a_table_past_32_bits(device):
    """Only the last tile is touched."""
    small = inputs(builtin("quantized_gemm", "", product, "int8-g32-f16", 1, 16, 4096), device)["weight"]
    table = small.new_empty((2**32 // small.numel() + 1, *small.shape[1:]))
    table[-1:] = small
    ids, rows = torch.arange(16, device=device), 16 * len(table)
    actual = ferrum.quantized_embedding_lookup(table, "int8-g32-f16", rows, ids + rows - 16)
    assert torch.equal(actual, ferrum.quantized_embedding_lookup(small, "int8-g32-f16", 16, ids))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "q4"}, "layout must be a name like"),
        ({"layout": "int7-g32-f16"}, "layout must be a name like"),
        ({"layout": "int3-g32-f16"}, "layout must be a name like"),
        ({"layout": "int8-g32-f16"}, r"weight must have shape \[2, groups, 544\]"),
        ({"out_features": 64}, r"weight must have shape \[4, groups, 288\]"),
        ({"activations": "fp4"}, "activations must be one of"),
        ({"out_features": -1}, "out_features must not be negative"),
        ({"out_features": 30}, "out_features must be a multiple of 32 when gated"),
        ({"x": torch.zeros(2, 3, 96).half()}, "x must have the weight's 64 columns"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=f"ferrum.quantized_gemm: {message}"):
        ferrum.quantized_gemm(**inputs(SAMPLES["quantized_gemm"], "cpu") | changes)


def test_the_bytes_of_a_layout_keep_their_meaning():
    """Saved modules depend on this. It follows the text of quant/layout.py, one code at a time."""
    draw, layout = Draw(torch.float16), Layout.parse("uint5-g256-f16-s32")
    codes, scales = draw.integers(16, 256, high=32, dtype=torch.uint8), draw.normal(16, 1, 2)
    factors = draw.integers(16, 8, 2, high=64, dtype=torch.int8)
    record = Unpacked(layout, codes, scales, factors).pack()[0, 0]
    words = record[:2560].view(torch.int32).view(8, 5, 16)
    for column in range(256):
        block, h, t, byte = column // 32, column // 16 % 2, column % 8 // 2, column // 8 % 2 * 2 + column % 2
        low, high = words[block, t] >> 8 * byte + 4 * h & 15, words[block, 4] >> 8 * byte + 4 * h + t & 1
        assert torch.equal(low + 16 * high, codes[:, column].int())
    assert torch.equal(record[2560:2624].view(torch.float16), scales.view(16, 2).T.flatten())
    assert torch.equal(record[2624:].view(torch.int8), factors.view(16, 16).T.flatten())


@pytest.mark.parametrize(
    ("name", "factor", "levels"),
    [
        ("mxfp4-g32-s32", 127, [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        ("nvfp4-g32-f32-s16", 0x30, [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        ("iq1s2-g256-f32-s32", 1, [-7, 1, 9, 0]),
        ("iq1m3-g256-f32-s16", 1, [-7, 1, 9, 0, -9, -1, 7, 0]),
        ("iq2s3-g256-f32-s16", 1, [8, 25, 43, 0]),
        ("iq3xxs4-g256-f32-s32", 1, [4, 12, 20, 28, 36, 44, 52, 62]),
        ("iq3s4-g256-f32-s32", 1, [1, 3, 5, 7, 9, 11, 13, 15]),
    ],
)
def test_the_codes_of_a_codebook_keep_their_meaning(name, factor, levels):
    """Saved modules depend on their order, which no checkpoint shows. Those not listed are the negatives."""
    layout = Layout.parse(name)
    codes = (torch.arange(layout.group) % (1 << layout.bits)).byte()[None]
    factors = torch.full((1, layout.group // layout.subgroup, 1), factor, dtype=torch.int8)
    values = Unpacked(layout, codes, torch.ones(1, 1, layout.scales), factors).dequantize()[0, : 1 << layout.bits]
    assert values.tolist() == [*levels, *(-level for level in levels)][: len(values)]


WIDENED_BITS = {
    **{"IQ1_S": 2.375, "IQ1_M": 3.625, "IQ2_XXS": 3.375, "IQ2_XS": 3.625, "IQ2_S": 3.625},
    **{"IQ3_XXS": 4.375, "IQ3_S": 4.375, "NVFP4": 5},
}


@pytest.mark.parametrize("type_name", ggml.TYPES)
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_random_blocks_decode_as_the_gguf_package_has_them(type_name, device):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[type_name]
    data = Draw(torch.float32).integers(37, 3 * gguf.GGML_QUANT_SIZES[kind][1], high=256, dtype=torch.uint8)
    expected = torch.from_numpy(gguf.quants.dequantize(data.numpy(), kind))
    module = QuantizedLinear.from_gguf(data.to(device), type_name)
    looked_up = ferrum.quantized_embedding_lookup(module.weight, module.layout, 37, torch.arange(37, device=device))
    for actual in (module.dequantize(), looked_up, QuantizedLinear.from_gguf(data.numpy(), type_name).dequantize()):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    if type_name in WIDENED_BITS:
        assert module.weight.nbytes * 8 / 48 / module.in_features == WIDENED_BITS[type_name]
    else:
        assert module.weight.nbytes * 37 / 48 <= data.nbytes * (1.2 if type_name == "Q2_K" else 1.04)


@pytest.mark.parametrize(("type_name", "bits"), [("MXFP4", 4.25), ("NVFP4", 4.625)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_small_blocks_share_a_record_where_the_width_allows(type_name, bits):
    gguf, kind = pytest.importorskip("gguf"), ggml.block_type(type_name, 512)
    data = Draw(torch.float32).integers(32, 512 // kind.layout.group * kind.block_bytes, high=256, dtype=torch.uint8)
    module = QuantizedLinear.from_gguf(data, type_name)
    expected = gguf.quants.dequantize(data.numpy(), gguf.GGMLQuantizationType[type_name])
    assert torch.equal(module.dequantize(), torch.from_numpy(expected)) and module.weight.nbytes == 32 * 64 * bits
    assert_repacks(kind)


@pytest.mark.parametrize("type_name", ggml.TYPES)
def test_repacking_on_the_host(type_name):
    assert_repacks(ggml.TYPES[type_name])


@pytest.mark.parametrize(
    ("data", "type_name", "message"),
    [
        (torch.zeros(4, 18).byte(), "TQ1_0", "type_name must be one of .* got 'TQ1_0'"),
        (torch.zeros(4, 20).byte(), "Q4_0", r"data must have rows of whole 18-byte Q4_0 blocks, got \[4, 20\]"),
        (torch.zeros(18).byte(), "Q4_0", "data must have shape"),
        (torch.zeros(4, 18), "Q4_0", "data must have dtype torch.uint8"),
    ],
)
def test_bad_blocks(data, type_name, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QuantizedLinear.from_gguf(data, type_name)


@pytest.mark.parametrize(
    ("scheme", "limit"), [("int4", 0.09), ("int5", 0.042), ("int6", 0.02), ("int8", 0.006), ("fp8", 0.03)]
)
def test_rounding_a_weight(scheme, limit, device):
    weight = Draw(torch.bfloat16).normal(50, 256, std=0.02)
    weight[7] = 0
    rounded = QuantizedLinear.from_float(weight.to(device), scheme).dequantize()
    assert relative_error(rounded, weight) < limit and not rounded[7].any()


def layer(seed=0, reordered=False):
    draw = Draw(torch.float32, seed)
    module = QuantizedLinear.from_float(draw.normal(40, 96), "int4", draw.normal(40))
    if reordered:
        module.order = draw.permutation(96).int()
    return module.requires_grad_(False)


@pytest.mark.parametrize("reordered", [False, True])
def test_the_module_moves_casts_and_compiles(reordered, device):
    module, norm, x = layer(reordered=reordered), RMSNorm(96), Draw(torch.float32).normal(2, 3, 96)
    weight = module.dequantize()
    expected = torch.nn.functional.linear(norm(x).detach(), weight, module.bias)
    module, norm, x = (each.to(device, torch.bfloat16) for each in (module, norm, x))
    assert torch.equal(module.dequantize().cpu(), weight)
    with torch.no_grad():
        assert relative_error(module(x, norm), expected) < 0.01
        assert torch.equal(torch.compile(module, backend="aot_eager", fullgraph=True)(x, norm), module(x, norm))


@pytest.mark.parametrize("reordered", [False, True])
def test_the_saved_form(reordered, device):
    module, x = layer(reordered=reordered), Draw(torch.float32).normal(3, 96)
    torch.save(torch.nn.Sequential(layer(reordered=reordered)).to(device).state_dict(), file := io.BytesIO())
    loaded = torch.nn.Sequential(layer(1, reordered))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded(x), module(x))
    assert torch.equal(QuantizedLinear.from_state_dict(load(save(module.state_dict())))(x), module(x))


def test_a_state_of_another_format_is_refused_and_changes_nothing():
    state, module = layer().state_dict(), QuantizedLinear(96, 40, "iq4-g32-f16", bias=True)
    later = torch.tensor(list(bytes(state["format"].tolist()).replace(b'"version": 1', b'"version": 2'))).byte()
    for given, message in [
        (state, "format must be .*iq4.* got .*int4"),
        (state | {"format": later}, "format must have version 1, got 2"),
        (state | {"format": later[:-3]}, "no readable format"),
        ({"weight": state["weight"]}, "no readable format"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.load_state_dict(given)
    assert not module.weight.any()
