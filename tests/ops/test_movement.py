import math

import pytest
import torch
import torch.nn.functional as F
from proving import (
    MANY,
    SAMPLES,
    assert_same_bits,
    each_backend,
    each_case,
    prove,
    run_with_bad_index,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases.movement import lookup


@each_case("embedding_lookup", "copy_slice")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def test_many_ids(device):
    prove(builtin("embedding_lookup", "many ids", lookup, 50, 3, MANY, exact=True), device.type)


@each_backend
@pytest.mark.parametrize("bad", [-1, 50, 2**32 + 1, -(2**63)])
def test_id_outside_the_table(bad, backend):
    case = SAMPLES["embedding_lookup"]
    arguments = case.arguments(torch.float16)
    expected = case.reference(**arguments)
    arguments["ids"][1, 2], expected[1, 2] = bad, math.nan
    if results := run_with_bad_index(case, backend, arguments):
        assert_same_bits(results, {"output 0": expected})


@each_backend
def test_any_id_is_outside_an_empty_table(backend):
    arguments = {"table": torch.empty(0, 4), "ids": torch.tensor([0])}
    if results := run_with_bad_index(SAMPLES["embedding_lookup"], backend, arguments):
        assert results["output 0"].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float64, torch.complex128, torch.float8_e4m3fn])
def test_copy_slice_takes_any_dtype(dtype, kernel_device):
    size = dtype.itemsize
    src = Draw(dtype).integers(40 * size, high=2 if dtype == torch.bool else 256, dtype=torch.uint8).to(kernel_device)
    dst = torch.zeros_like(src)
    ferrum.copy_slice(src.view(dtype), 3, dst.view(dtype), 5, 30)
    assert torch.equal(dst, F.pad(src[3 * size : 33 * size], (5 * size, 5 * size)))


@pytest.mark.parametrize("shift", [-3, 3])
def test_copy_slice_between_overlapping_views(shift, kernel_device):
    both = torch.arange(9_000.0, device=kernel_device)
    expected = both.clone()
    expected[10 + shift : 8_010 + shift] = both[10:8_010]
    ferrum.copy_slice(both[10:], 0, both[10 + shift :], 0, 8_000)
    assert torch.equal(both, expected)
