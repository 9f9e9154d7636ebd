import math

import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    each_backend,
    each_case,
    inputs,
    named,
    prove,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.gemm import product


@each_case("gemm", "gemm.out")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@pytest.mark.parametrize("sizes", [(MANY, 3, 5), (1, 17 * MANY, 2)], ids=["rows", "columns"])
def test_many(sizes, device):
    prove(builtin("gemm", "many", product, *sizes, "bias"), device.type)


def test_out_is_returned(device):
    arguments = inputs(SAMPLES["gemm.out"], device)
    assert ferrum.gemm(**arguments) is arguments["out"]


@each_backend
@pytest.mark.parametrize("depth", [83, 264])
@pytest.mark.parametrize("rows", [2, 4, 70])
def test_nan_and_infinity_stay_in_their_row_and_column(rows, depth, backend):
    def build(draw):
        arguments = product(draw, rows, 67, depth, "bias")
        arguments["x"][1, 0], arguments["weight"][5, 0], arguments["weight"][9, -1] = math.nan, math.nan, math.inf
        return arguments

    prove(builtin("gemm", "NaN", build), backend)


def test_float32_precision_is_read_on_every_call(device):
    case = named("gemm", "no TF32, 512 rows")
    arguments = inputs(case, device, torch.float32)
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("high")
        case.function(**arguments)
        torch.set_float32_matmul_precision("highest")
        assert torch.equal(case.function(**arguments).cpu(), torch.arange(8192.0).expand(512, -1))
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("constant_weight", [False, True])
@pytest.mark.parametrize("rows", [1, 8, 40])
def test_arguments_from_the_kernel_just_before(rows, constant_weight, device):
    """A kernel that starts early must not read what the one before it is still writing."""
    arguments = inputs(builtin("gemm", "", product, rows, 1024, 4096, "bias", "residual", "norm_weight"), device)
    arguments["constant_weight"] = constant_weight
    changing = ["x", "bias", "residual", "norm_weight"] + ([] if constant_weight else ["weight"])

    def chain(between):
        outputs = []
        for name in changing * 2:
            ferrum.scale_inplace(arguments[name], -1.0)
            between()
            outputs.append(ferrum.gemm(**arguments))
        return torch.stack(outputs)

    expected = chain(torch.get_device_module(device).synchronize)
    captured = ferrum.capture(lambda: chain(lambda: None), device=device)
    for _ in range(5):
        assert torch.equal(captured.replay(), expected)
