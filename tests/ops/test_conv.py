import pytest
import torch
import torch.nn.functional as F
from proving import DEPTHWISE, MANY, each_case, prove, with_tensors

import torch_ferrum as ferrum
from torch_ferrum.testing import CASES, builtin, check_all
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


def test_every_cpu_candidate_passes_the_kit():
    results = list(check_all([case for case in CASES if case.op == "conv"], ["cpu"], candidates=True))
    assert [str(result) for result in results if result.status != "passed"] == []
    assert {"tiles", "torch in float32"} <= {result.candidate for result in results}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("first", DEPTHWISE, ids=lambda case: case.name)
def test_depthwise_with_channels_first_and_last(first, dtype):
    last = with_tensors(first, lambda name, x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x)
    for case in (first, last):
        prove(case, "cpu", dtype)


def test_a_large_problem_is_captured_and_ignores_autocast():
    x, weight = torch.randn(2, 16, 40, 40), (torch.randn(32, 16, 3, 3) / 12).requires_grad_()
    captured = ferrum.capture(lambda x: ferrum.conv(x, weight, activation="gelu"), x.clone().zero_())
    with torch.autocast("cpu"):
        eager = ferrum.conv(x, weight, activation="gelu")
    torch.testing.assert_close(eager, F.gelu(F.conv2d(x, weight)))
    assert torch.equal(captured(x), eager)
