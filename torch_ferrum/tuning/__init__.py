"""Picks among an op's candidates, after proving them right."""

from torch_ferrum.tuning.choice import Call, choice_cache, choose, forced, forget_choices, offered

__all__ = ["Call", "choice_cache", "choose", "forced", "forget_choices", "offered"]
