import math

import torch
from proving import (
    MANY,
    assert_same_bits,
    each_case,
    prove,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.inplace import added


@each_case("scale_inplace", "add_inplace")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def test_many_rows(device):
    prove(builtin("add_inplace", "many rows", added, (MANY, 3), (3,)), device.type)


def test_each_call_uses_its_own_scalar(kernel_device):
    for scale in (2.0, 1.0, 0.0, -0.0, math.inf, math.nan):
        x = torch.ones(5, device=kernel_device)
        ferrum.scale_inplace(x, scale)
        assert_same_bits({"x": x}, {"x": torch.full((5,), scale)})


def test_adding_the_transpose_reads_it_as_it_was(kernel_device):
    x = torch.arange(70.0 * 70, device=kernel_device).view(70, 70)
    expected = x + x.T
    ferrum.add_inplace(x, x.T)
    assert torch.equal(x, expected)
