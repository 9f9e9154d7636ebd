"""The default kernels of real models compile for each supported card, and fit its shared memory."""

import pytest
from proving import run_python

GENERATIONS = {"sm_80-sm_86-sm_89": (80, 86, 89), "sm_90": (90,), "sm_100": (100,), "sm_120": (120,)}
# `test_triton_offline.py` assembles each kernel for sm_80 and sm_90. Blackwell's two kinds differ in tensor cores.
ASSEMBLED = {"attention": ("sm_100", "sm_120"), "products": ("sm_100", "sm_120"), "others": ("sm_100",)}


@pytest.mark.parametrize("cards", GENERATIONS)
@pytest.mark.parametrize("family", ASSEMBLED)
def test_the_defaults_fit(family, cards):
    arguments = (family, GENERATIONS[cards], cards in ASSEMBLED[family])
    code = f"import triton_cards; triton_cards.print_misfits{arguments}"
    *faults, variants = run_python(code, TRITON_INTERPRET="0").splitlines()
    assert not faults, "\n".join(faults)
    assert int(variants) > 10
