"""Picks among an op's candidates, after proving them right. Nothing is tuned outside `enabled`."""

from torch_ferrum.tuning.acceptance import equivalent
from torch_ferrum.tuning.call import TunedCall, TuningError
from torch_ferrum.tuning.choice import DEFAULT_BUDGET, choice_cache, choose, enabled, forced, forget_choices, offered
from torch_ferrum.tuning.search import TunedProblem
from torch_ferrum.tuning.store import results_file

__all__ = [
    "DEFAULT_BUDGET",
    "TunedCall",
    "TunedProblem",
    "TuningError",
    "choice_cache",
    "choose",
    "enabled",
    "equivalent",
    "forced",
    "forget_choices",
    "offered",
    "results_file",
]
