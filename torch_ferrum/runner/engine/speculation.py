"""Decides how many draft tokens are worth verifying, from how earlier drafts fared."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch_ferrum.runner.engine.draft_layout import REACH, ROW_TOKENS, Drafts
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request

MAX_ROWS = 8
"""A larger batch uses the weights' time well without drafts."""
DRAFT_PASSES = 8
"""The most in a step. The last drafts no token."""
DRAFT_CHANCE = 0.7
"""That a draft model's token is right, before any was verified."""
_MATCH_CHANCES = (0.3, 0.4, 0.7, 0.8, 0.85, *[0.9] * 10, 0.95)
"""That a match of 1, 2, 3 or more tokens goes on for another, before any was seen."""
_PRIOR_TRIALS, _REMEMBERED_TRIALS = 2, 32
_FALSE_START = 1.3
"""The gain needed to start verifying while the host runs ahead, when a wrong match may waste a second step too."""
_START_IN_DEBT = 3.0
"""The same while drafts have lost more time than they have saved, beyond an allowance."""
_ALLOWANCE, _MOST_CREDIT = 0.01, 8
"""In tokens: what drafts may lose for each step, and how much of an old gain makes up for new losses."""
_TELLING_MATCH, _WATCHFUL_STEPS = 4, 12
"""For so many steps after a match of that length, the text may well be copying, and just have changed a word."""
_WATCHING_COST = 0.2
"""Of each such step that would have been part of a multi-step decode, since the host may not keep up."""


class Forecast(NamedTuple):
    match: int
    """The length of the match that it comes from."""
    tokens: list[int]


def look_up(text: str, count: int) -> Forecast:
    """Prompt lookup: what followed the latest of the longest earlier matches of the end of `text`.

    It has a character for each token, for the speed of a string's search.
    """
    match, follower = 0, len(text) - 1
    while match < len(_MATCH_CHANCES) and (start := text.rfind(text[-match - 1 :], 0, follower)) >= 0:
        match += 1
        follower = start + match
    # A match near the end means that the text repeats itself, and it will likely go on to.
    following = itertools.cycle(map(ord, text[follower : follower + count]) if match else ())
    return Forecast(match, list(itertools.islice(following, count)))


@functools.lru_cache(1024)
def _cost(pace: Pace, rows: int, drafts: int) -> float:
    """Of a step with this many draft tokens in all."""
    return 1 + pace.token_cost * (pace.padded(rows + drafts) - 1) + pace.verify_cost * bool(drafts)


class _Odds:
    """The chance that a run of right tokens goes on, by its length so far. The last stands for all longer runs."""

    def __init__(self, chances: Sequence[float]) -> None:
        self._chances, self._trials = list(chances), [_PRIOR_TRIALS] * len(chances)

    def note(self, run: int, right: int, then_wrong: bool) -> None:
        for length, outcome in enumerate([1] * right + [0] * then_wrong, run):
            self.move_towards(outcome, length)

    def move_towards(self, chance: float, run: int) -> None:
        at = min(run, len(self._chances)) - 1
        self._trials[at] = min(self._trials[at] + 1, _REMEMBERED_TRIALS)
        self._chances[at] += (chance - self._chances[at]) / self._trials[at]

    def of_reaching(self, run: int, count: int) -> list[float]:
        """For each of the next `count` tokens, the chance that all up to it are right."""
        chances = itertools.chain(self._chances[run - 1 :], itertools.repeat(self._chances[-1]))
        return list(itertools.accumulate(itertools.islice(chances, count), operator.mul))


class Speculator:
    """Picks the drafts with which a step is expected to give the most tokens for its time, or none."""

    def __init__(self, pace: Pace, chances: Sequence[float]) -> None:
        self._pace, self._first_chances = pace, chances
        self.forget()

    def forget(self) -> None:
        self._odds, self._watchful_steps = _Odds(self._first_chances), 0

    def plan(self, requests: list[Request], pending: Sequence[int]) -> Drafts | None:
        """`pending` has, for each request, the most tokens that a queued step may add to its `length`."""
        rooms = [min(request.room - more, ROW_TOKENS) - 1 for request, more in zip(requests, pending, strict=True)]
        self._watchful_steps -= 1
        if len(requests) > MAX_ROWS or min(rooms) < 0:
            return None
        drafts = self._choose(requests, pending, rooms)
        return drafts if any(drafts.counts) else None

    def note(self, drafted: int, accepted: int) -> None:
        """Learns the outcome of one request's drafts."""

    @property
    def expects_drafts(self) -> bool:
        """Whether drafts may pay again within a few tokens, which a multi-step decode would keep from the host."""
        return self._watchful_steps > 0

    def _choose(self, requests: list[Request], pending: Sequence[int], rooms: list[int]) -> Drafts:
        raise NotImplementedError


class PromptLookup(Speculator):
    """Scores every forecast against the text that follows, verified or not, so that learning wastes no step."""

    def __init__(self, pace: Pace) -> None:
        super().__init__(pace, _MATCH_CHANCES)

    def forget(self) -> None:
        super().forget()
        self._forecasts: dict[Request, tuple[str, Forecast]] = {}  # with the text from which each was made
        self._credit = 0.0

    @property
    def expects_drafts(self) -> bool:
        return super().expects_drafts and self._credit >= 0

    def note(self, drafted: int, accepted: int) -> None:
        self._credit = min(self._credit + accepted, _MOST_CREDIT)

    def _choose(self, requests: list[Request], pending: Sequence[int], rooms: list[int]) -> Drafts:
        texts = self._score_forecasts()
        gains: list[tuple[float, int]] = []
        forecasts = []
        for row, (request, more, room) in enumerate(zip(requests, pending, rooms, strict=True)):
            # A forecast must also be right about the tokens that are on their way to the host.
            unseen = request.length - len(request.tokens)
            text = texts.get(request, "")
            text += "".join(map(chr, request.tokens[len(text) :]))
            match, tokens = forecast = look_up(text, unseen + REACH)
            self._forecasts[request] = text, forecast
            if match >= _TELLING_MATCH:
                self._watchful_steps = _WATCHFUL_STEPS
            forecasts.append(tokens[unseen:])
            chances = self._odds.of_reaching(match, len(tokens))[unseen + more :]
            gains += [(chance, row) for chance in chances[:room]]
        rows = len(requests)
        gains = sorted(gains, reverse=True)[: self._pace.verified_tokens - rows]
        expected = itertools.accumulate((chance for chance, _ in gains), initial=float(rows))
        speeds = [tokens / _cost(self._pace, rows, drafts) for drafts, tokens in enumerate(expected)]
        if self._pace.lead and not any(pending):
            speeds[0] *= _FALSE_START if self._credit >= 0 else _START_IN_DEBT
        chosen = [row for _, row in gains[: speeds.index(max(speeds))]]
        self._credit += rows * (_ALLOWANCE + 1 - _cost(self._pace, rows, len(chosen)) / _cost(self._pace, rows, 0))
        if self.expects_drafts and self._pace.decode_steps > 1 and not chosen:
            self._credit -= rows * _WATCHING_COST
        return Drafts([chosen.count(row) for row in range(rows)], forecasts)

    def _score_forecasts(self) -> dict[Request, str]:
        """Returns their texts, which would take long to make anew."""
        forecasts, self._forecasts = self._forecasts, {}
        for request, (text, (match, tokens)) in forecasts.items():
            outcomes = list(map(operator.eq, tokens, request.tokens[len(text) :]))
            self._odds.note(match, [*outcomes, False].index(False), not all(outcomes))
        return {request: text for request, (text, _) in forecasts.items()}


class DraftModel(Speculator):
    def __init__(self, pace: Pace, pass_cost: float) -> None:
        """`pass_cost` is the time of the draft model's pass over that of the model's."""
        super().__init__(pace, [DRAFT_CHANCE])
        self._pass_cost = pass_cost

    def note(self, drafted: int, accepted: int) -> None:
        self._odds.note(1, accepted, accepted < drafted)

    def _choose(self, requests: list[Request], pending: Sequence[int], rooms: list[int]) -> Drafts:
        rows = len(requests)
        most = min(DRAFT_PASSES - 1, self._pace.verified_tokens // rows - 1, *rooms)
        draft_pass = self._pass_cost * _cost(self._pace, rows, 0)
        speeds = [
            tokens / (_cost(self._pace, rows, count * rows) + (count + 1) * draft_pass)
            for count, tokens in enumerate(itertools.accumulate(self._odds.of_reaching(1, most), initial=1.0))
        ]
        if not (count := speeds.index(max(speeds))):
            self._odds.move_towards(DRAFT_CHANCE, 1)  # only drafts can show that drafts pay again
        return Drafts([count] * rows, [])
