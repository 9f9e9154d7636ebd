"""The op-diff kit: proves an op, ours or yours, against a float64 reference on each back end."""

from torch_ferrum.testing.backend import BACKENDS, Backend
from torch_ferrum.testing.batching import by_rows
from torch_ferrum.testing.case import Case, Draw, builtin
from torch_ferrum.testing.cases import CASES
from torch_ferrum.testing.invariance import check_all_invariance, check_invariance
from torch_ferrum.testing.runs import Result, assert_passes, check, check_all

__all__ = [
    "BACKENDS",
    "CASES",
    "Backend",
    "Case",
    "Draw",
    "Result",
    "assert_passes",
    "builtin",
    "by_rows",
    "check",
    "check_all",
    "check_all_invariance",
    "check_invariance",
]
