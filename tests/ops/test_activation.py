import math

import pytest
import torch
from proving import (
    MANY,
    each_case,
    prove,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.activation import values


@each_case("gelu", "softcap", "gated_activation")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@pytest.mark.parametrize("op", ["gelu", "gated_activation"])
def test_many_rows(op, device):
    prove(builtin(op, "many rows", values, MANY, 6), device.type)


def test_tanh_gelu_is_the_identity_for_large_inputs(kernel_device):
    gate = torch.tensor([10.5, 11, 50, 1e4, 1e30], device=kernel_device)
    assert torch.equal(ferrum.gated_activation(torch.cat([gate, torch.ones_like(gate)]), "gelu_tanh"), gate)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "sigmoid"])
def test_nan_is_not_hidden(activation, kernel_device):
    x = torch.tensor([math.nan, 1, 1, 1], device=kernel_device)
    assert ferrum.gated_activation(x, activation).isnan().tolist() == [True, False]
