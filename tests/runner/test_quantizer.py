"""How `quantize=` spends its bits."""

import pytest
import torch
from tiny_models import config_of

from benchmarks import rounding as rounding_benchmark
from benchmarks.report import Row
from benchmarks.shapes import SHAPES
from torch_ferrum.quant import rounding
from torch_ferrum.quant.allocation import Matrix, allocate
from torch_ferrum.runner.loader import parameters, quantizer
from torch_ferrum.runner.loader.stored import Converted
from torch_ferrum.runner.models.families import architecture_of


def plan(config, scheme, peaks=None):
    """Each matrix's layout, and its number of weights. All are ones, but for those that `peaks` has by name."""

    def source(name, weight):
        return Converted(list(weight.shape), lambda *_: [torch.tensor([(peaks or {}).get(name, 1.0), *[1.0] * 999])])

    shape = architecture_of(config)
    model = shape.decoder(shape, torch.device("cpu"), torch.bfloat16)
    stored = {name: source(name, weight) for name, weight in parameters.stored_weights(model)}
    layouts = quantizer.layouts_for(model, stored, scheme)
    return layouts, {name: stored[name].shape[0] * stored[name].shape[1] for name in layouts}


@pytest.mark.parametrize(("scheme", "theirs"), [("int4", 4.89), ("int5", 5.70), ("int6", 6.56)])
def test_llama_8b_is_no_larger_than_in_llama_cpp(scheme, theirs):
    """Those are the bits for each weight of Q4_K_M, Q5_K_M and Q6_K."""
    layouts, sizes = plan(SHAPES["llama-8b"].config(), scheme)
    bits = sum(sizes[name] * (layout.bits + 16 / layout.group) for name, layout in layouts.items())
    assert theirs - 0.05 < bits / sum(sizes.values()) <= theirs
    for layer in (f"model.layers.{index}" for index in range(32)):
        assert len({layouts[f"{layer}.self_attn.{part}_proj.weight"] for part in "qkv"}) == 1
        assert layouts[f"{layer}.mlp.gate_proj.weight"] == layouts[f"{layer}.mlp.up_proj.weight"]
    assert layouts["model.layers.31.mlp.up_proj.weight"].bits > layouts["model.layers.15.mlp.up_proj.weight"].bits


def test_a_super_weight_earns_its_matrix_more_bits():
    name, config = "model.layers.9.mlp.down_proj.weight", SHAPES["llama-8b"].config()
    assert [plan(config, "int6", {name: peak})[0][name].bits for peak in (1.3, -2.0)] == [6, 8]


def test_all_experts_share_a_layout_and_routers_stay_floats():
    layouts, _ = plan(config_of("qwen3_moe", moe_intermediate_size=96), "int4")
    assert [layout.group for layout in {layouts[name] for name in layouts if ".experts." in name}] == [32]
    assert not [name for name in layouts if name.endswith(".gate.weight")]


def test_the_budget_goes_to_what_is_small_and_sensitive():
    matrices = [Matrix(6400, 64, 1), Matrix(640, 64, 1), Matrix(6400, 64, 100), Matrix(960, 96, 0)]
    chosen = allocate(matrices, 4, 6, 6400 * 4.25 + 640 * 5.25 + 6400 * 6.25 + 960 * 4.5)
    assert list(map(str, chosen)) == ["int4-g64-f16", "int5-g64-f16", "int6-g64-f16", "int4-g32-f16"]


@pytest.mark.parametrize("scheme", ["int4", "int5", "int6"])
def test_the_search_beats_the_plain_scale_and_keeps_exact_weights(scheme):
    layout, generator = rounding.layout_for(scheme, 256), torch.Generator().manual_seed(0)
    weight = torch.randn(64, 256, generator=generator)
    groups = weight.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -layout.middle
    plain = (groups / scales).round().clamp(max=layout.middle - 1) * scales
    rounded = rounding.round_to(layout, weight).dequantize()
    assert (rounded - weight).square().sum() < 0.96 * (plain - groups).square().sum()
    exact = torch.randint(-layout.middle, layout.middle, (8, 256), generator=generator) / 64
    exact[:, ::32] = -layout.middle / 64
    assert torch.equal(rounding.round_to(layout, exact).dequantize(), exact)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_stays_so(value):
    weight = torch.ones(1, 64)
    weight[0, 3] = value
    rounded = rounding.round_to(rounding.layout_for("int4", 64), weight).dequantize()
    assert not rounded[0, 3].isfinite()
    assert torch.allclose(rounded[0, 32:], weight[0, 32:], rtol=1e-3)


def test_the_benchmark_sees_each_bit_pay(llama, tmp_path):
    (text := tmp_path / "text").write_text("Iron rusts in wet air. " * 50)
    rounding_benchmark._measure(str(llama), [], text, torch.device("cpu"), row := Row("tiny"))
    assert row.figures["int4"] > row.figures["int5"] > row.figures["int6"] > 0
