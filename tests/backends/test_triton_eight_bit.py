"""Hopper's 8-bit products, on activations that they do have to round."""

import dataclasses
import math

import pytest
import torch
from proving import inputs

import torch_ferrum as ferrum
from torch_ferrum.quant.layout import Layout
from torch_ferrum.quant.packing import Unpacked, unpack
from torch_ferrum.quant.rounding import round_activations
from torch_ferrum.testing import check_all
from torch_ferrum.testing.case import Draw, builtin
from torch_ferrum.testing.cases.quantized import EIGHT_BIT, eight_bit, packed

is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = pytest.mark.skipif(not is_hopper, reason="needs a Hopper GPU")

FP8, ROWS = "fp8-g256-f32", 1100


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("layout", "activations"), EIGHT_BIT)
def test_x_is_rounded_as_specified(layout, activations):
    draw = Draw(torch.bfloat16)
    x, weight = (draw.normal(ROWS, 1024) * draw.normal(1024).exp()).cuda(), packed(draw, layout, 512, 1024).cuda()
    decoded = unpack(weight, Layout.parse(layout), 512).dequantize().double()
    actual = ferrum.quantized_gemm(x, weight, layout, 512, activations=activations)
    assert relative_error(actual, round_activations(x.double(), activations) @ decoded.T) < 2**-8
    assert relative_error(actual, x.double() @ decoded.T) > 2**-7


@pytest.mark.parametrize("k", [14_336, 28_672])
def test_a_long_sum_of_one_sign_stays_accurate(k):
    """The tensor cores' own sum would lose each later term's last bits."""
    torch.manual_seed(0)
    x, levels = torch.rand(ROWS, k, device="cuda").half(), 448 * torch.rand(4096, k, device="cuda")
    levels = levels.to(torch.float8_e4m3fn)
    scales = torch.full((4096, k // 256, 1), 2.0**-12, device="cuda")
    weight = Unpacked(Layout.parse(FP8), levels.view(torch.uint8), scales).pack()
    actual = ferrum.quantized_gemm(x, weight, FP8, 4096, activations="fp8")
    error = relative_error(actual, round_activations(x.double(), "fp8") @ levels.double().T * 2.0**-12)
    assert error < 2**-10


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(("layout", "activations"), [(FP8, "fp8"), ("int8-g256-f32", "int8")])
def test_a_row_that_is_not_finite_shows_and_one_of_zeros_gives_zeros(layout, activations, bad):
    arguments = inputs(builtin("quantized_gemm", "", eight_bit, layout, activations, 40, 64, 256), "cuda")
    clean = ferrum.quantized_gemm(**arguments)
    arguments["x"][0, 41], arguments["x"][1] = bad, 0
    spoiled = ferrum.quantized_gemm(**arguments)
    assert not spoiled[0].isfinite().any() and not spoiled[1].any() and torch.equal(spoiled[2:], clean[2:])


def test_every_tile_agrees_when_a_cluster_shares_x():
    case = builtin("quantized_gemm", "", eight_bit, FP8, "fp8", 600, 2 * 208, 1024, "residual", gated=True)
    results = list(check_all([dataclasses.replace(case, dtypes=(torch.bfloat16,))], ["cuda"], candidates=True))
    assert len(results) > 6
    assert [str(result) for result in results if result.status != "passed"] == []
