"""The default kernels of real models compile for each supported card, and fit its shared memory."""

import pytest
from proving import run_python

# `test_triton_offline.py` assembles each kernel for sm_80 and sm_90.
GENERATIONS = {"sm_80-sm_86-sm_89": ((80, 86, 89), False), "sm_90": ((90,), False)}
GENERATIONS |= {"sm_100": ((100,), True), "sm_120": ((120,), True)}


@pytest.mark.parametrize("cards", GENERATIONS)
@pytest.mark.parametrize("family", ["attention", "products", "others"])
def test_the_defaults_fit(family, cards):
    code = f"import triton_cards; triton_cards.print_misfits({family!r}, *{GENERATIONS[cards]})"
    *faults, variants = run_python(code, TRITON_INTERPRET="0").splitlines()
    assert faults == []
    assert int(variants) > 10
