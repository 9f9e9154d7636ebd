import math

import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    assert_same_bits,
    each_backend,
    each_case,
    on,
    prove,
    run,
    run_with_bad_index,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.rope import rotated


@each_case("qk_norm_rope", "qkv_append")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def test_many_tokens(device):
    prove(builtin("qk_norm_rope", "many tokens", rotated, MANY, 1, 1, 4), device.type)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])])
def test_a_quarter_turn_of_the_first_pair(interleaved, expected, kernel_device):
    qkv = torch.arange(1.0, 6, device=kernel_device).repeat(1, 3, 1)
    cos_sin = torch.tensor([[0.0, 1, 1, 0]], device=kernel_device)
    positions = torch.tensor([0], device=kernel_device)
    q, k, v = (x.flatten().tolist() for x in ferrum.qk_norm_rope(qkv, positions, cos_sin, 1, interleaved=interleaved))
    assert (q, k, v) == (expected, expected, [1, 2, 3, 4, 5])


@each_backend
@pytest.mark.parametrize("bad", [-1, 100, 2**32 + 1])
def test_position_outside_the_table(bad, backend):
    case = SAMPLES["qk_norm_rope"]
    arguments = case.arguments(torch.float16)
    with backend.active():
        expected = run(case, on(backend.device, arguments))
    arguments["positions"][3], expected["output 0"][3], expected["output 1"][3] = bad, math.nan, math.nan
    if results := run_with_bad_index(case, backend, arguments):
        assert_same_bits(results, expected)
