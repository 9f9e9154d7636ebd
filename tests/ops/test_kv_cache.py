import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    assert_same_bits,
    each_backend,
    each_case,
    prove,
    run_with_bad_index,
)

from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.kv_cache import appended


@each_case("kv_cache_append")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def test_many_tokens(device):
    prove(builtin("kv_cache_append", "many tokens", appended, MANY, 16, 1, 4, exact=True), device.type)


@each_backend
@pytest.mark.parametrize("bad", [-2, 16, 2**32 + 1])
def test_slot_outside_the_cache(bad, backend):
    case = SAMPLES["kv_cache_append"]
    arguments, expected = case.arguments(torch.float16), case.arguments(torch.float16)
    arguments["slots"][4], expected["slots"][4] = bad, -1
    case.reference(**expected)
    if results := run_with_bad_index(case, backend, arguments):
        assert_same_bits(results, {name: expected[name] for name in case.mutates})


def test_the_cpu_refuses_a_bad_slot_before_writing():
    case = SAMPLES["kv_cache_append"]
    arguments = case.arguments(torch.float16)
    arguments["slots"][-1] = 16
    with pytest.raises(IndexError):
        case.function(**arguments)
    assert torch.equal(arguments["k_cache"], case.arguments(torch.float16)["k_cache"])
