from proving import each_case, prove


@each_case("inject_rms_norm", "mix_streams")
def test_cases(case, backend, dtype):
    prove(case, backend, dtype)
