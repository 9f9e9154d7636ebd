"""Guesses the next few tokens, and checks them all in one pass over the weights.

The model draws each position with the seed that plain decoding would use, and a guess counts only if it equals that
draw. So guesses change the speed, and neither the tokens nor their distribution.
"""

import itertools

import numpy

from torch_ferrum.runner.engine.executor import CHECKED_TOKENS, Executor
from torch_ferrum.runner.engine.scheduler import Step

DRAFT_PASSES = 4
"""The last only caches the last guess, so that the draft model never has to catch up."""

_GUESSES = (0, 1, 2, 5, 5, 5, 5)
"""By the length of the match. Longer matches only decide where to copy from."""
_SURE_MATCH = 3
"""A shorter one is mostly wrong, and pays only while an extra row is almost free."""


def look_up(tokens: list[int], most: int, shortest: int = 1) -> list[int]:
    """What followed the latest of the longest earlier matches of the end of `tokens`."""
    ids = numpy.array(tokens)
    followers, length = numpy.arange(1, len(ids)), 0
    while length + 1 < len(_GUESSES):
        longer = followers[followers > length]
        longer = longer[ids[longer - length - 1] == ids[-length - 1]]
        if not len(longer):
            break
        followers, length = longer, length + 1
    count = min(_GUESSES[length], most) if length >= shortest else 0
    # A match near the end means that the text repeats itself, and it will likely go on to.
    return list(itertools.islice(itertools.cycle(tokens[followers[-1] :][:count]), count)) if count else []


class Speculator:
    """Needs every token on the host. A draft model has a cache of its own, under the same page numbers."""

    def __init__(self, executor: Executor, draft: Executor | None) -> None:
        self._executor, self._draft = executor, draft

    def try_step(self, step: Step) -> bool:
        """Does `step` and more, if there are guesses. If not, the step is still to be run."""
        guesses = self._ask_draft(self._draft, step) if self._draft else self._look_up(step)
        if not any(guesses):
            return False
        drawn = iter(self._executor.check(step.requests, guesses).flatten().tolist())
        for request, guess in zip(step.requests, guesses, strict=True):
            for token, guessed in zip([*itertools.islice(drawn, len(guess) + 1)], [*guess, None], strict=True):
                request.accept(token)
                if token != guessed:
                    break
            request.length = len(request.tokens)
            request.cached = request.length - 1
        return True

    def _look_up(self, step: Step) -> list[list[int]]:
        rooms, shortest = zip(step.requests, _rooms(step), strict=True), 1 if len(step.requests) == 1 else _SURE_MATCH
        return [look_up(request.tokens, room, shortest) if room else [] for request, room in rooms]

    def _ask_draft(self, draft: Executor, step: Step) -> list[list[int]]:
        """It shares the seeds too, so it tends to draw what the model does."""
        count = min(DRAFT_PASSES - 1, *_rooms(step))
        draft.forget_rows()
        drawn = draft.run(step._replace(counts=[count + 1] * len(step.requests)) if count else step)
        return drawn[:count, : len(step.requests)].T.clamp(min=0).tolist()


def _rooms(step: Step) -> list[int]:
    """How many guesses each request may have. In a large batch, the weights' time is well used without any."""
    share = CHECKED_TOKENS // len(step.requests) if step.only_decodes else 0
    return [max(min(share, request.room) - 1, 0) for request in step.requests]
