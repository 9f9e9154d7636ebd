"""The op-diff kit: proves an op, ours or yours, against a float64 reference on each back end."""

from torch_ferrum.testing.backend import BACKENDS, Backend
from torch_ferrum.testing.case import Case, Draw, builtin
from torch_ferrum.testing.cases import CASES
from torch_ferrum.testing.runs import Result, assert_passes, check, check_all

__all__ = ["BACKENDS", "CASES", "Backend", "Case", "Draw", "Result", "assert_passes", "builtin", "check", "check_all"]
