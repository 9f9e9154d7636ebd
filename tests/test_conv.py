import pytest
import torch
import torch.nn.functional as F
from proving import MANY, each_case, prove

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.conv import convolved


@each_case("conv")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@pytest.mark.parametrize(("batch", "groups"), [(MANY, 1), (1, MANY)])
def test_many(batch, groups, device):
    prove(builtin("conv", "many", convolved, (batch, groups, 3), groups, (2,), groups=groups), device.type)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_result_is_laid_out_like_torchs(memory_format, device):
    x = torch.randn(2, 3, 8, 9).contiguous(memory_format=memory_format)
    weight = torch.randn(4, 3, 2, 2)
    result, expected = ferrum.conv(x.to(device), weight.to(device), stride=2), F.conv2d(x, weight, stride=2)
    assert result.stride() == expected.stride()
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride must be from 1"),
        ({"padding": -1}, "padding must be from 0"),
        ({"dilation": [1, 1, 1]}, "dilation must hold one value or 2"),
        ({"dilation": 4}, "x must be at least as large as a filter"),
        ({"groups": 3}, "groups must divide the 4 channels"),
        ({"groups": 2}, r"weight must have shape \[N, 2, taps, taps\]"),
    ],
)
def test_bad_geometry(options, message):
    with pytest.raises(ValueError, match=message):
        ferrum.conv(torch.zeros(1, 4, 5, 5), torch.zeros(2, 4, 3, 3), **options)
