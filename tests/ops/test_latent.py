import pytest
from proving import SAMPLES, each_backend, each_case, inputs, prove, run_with_bad_index


@each_case("head_gemm", "latent_append")
def test_cases(case, backend, dtype):
    prove(case, backend, dtype)


@each_backend
@pytest.mark.parametrize("op", ["latent_append", "indexer_append"])
@pytest.mark.parametrize("name", ["positions", "slots"])
@pytest.mark.parametrize("value", [-2, 2**31 - 1])
def test_a_bad_index_writes_nothing_outside(op, name, value, backend):
    arguments = inputs(SAMPLES[op], "cpu")
    arguments[name][3] = value
    if results := run_with_bad_index(SAMPLES[op], backend, arguments):
        spoilt = results["output 0"].flatten(1).isnan().any(1)
        assert spoilt.nonzero().flatten().tolist() == [3] * (name == "positions")
