"""Finds the running requests that start with the same pages, so that attention reads those once for all of them."""

from collections import defaultdict
from typing import NamedTuple

from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, PagedMemory
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Step

WORTHWHILE_BYTES = 128 << 20
"""Of one layer's keys and values. A GPU reads about this much in the time that cascade attention's launches take."""
_DEEPEST_FORK = 4


class Group(NamedTuple):
    members: list[int]
    """Their rows in the step."""
    pages: int
    """How many they share."""

    @property
    def saved_pages(self) -> int:
        return (len(self.members) - 1) * self.pages


class Cascade:
    """Looks anew only when the batch changes, as decoding adds no page that others could share."""

    def __init__(self, memory: PagedMemory, token_bytes: int) -> None:
        self._pool = [*memory.pages].index(None) if None in memory.pages else None
        self._token_bytes = token_bytes
        self._decoding: list[Request] = []
        self._groups: list[Group] = []

    def groups(self, step: Step) -> list[Group]:
        """Each request is in one. There are none if they would save too little."""
        if self._pool is not None and not (step.only_decodes and step.requests == self._decoding):
            self._groups = _find_groups(step.requests, self._pool, self._token_bytes)
            self._decoding = step.requests if step.only_decodes else []
        return self._groups


def _find_groups(requests: list[Request], pool: int, token_bytes: int) -> list[Group]:
    """Only whole pages before the step's tokens count."""
    needed = -(-WORTHWHILE_BYTES // (token_bytes * PAGE_SIZE))
    # To save that much, some two must share this many. Most steps end here.
    least = -(-needed // max(len(requests) - 1, 1))
    marks = [request.tables[pool].pages[least - 1] for request in requests if request.cached // PAGE_SIZE >= least]
    if len(set(marks)) == len(marks):
        return []
    pages = [request.tables[pool].pages[: request.cached // PAGE_SIZE] for request in requests]
    groups = _best_groups(list(range(len(requests))), pages, _DEEPEST_FORK)
    if sum(group.saved_pages for group in groups) < needed:
        return []
    grouped = {member for group in groups for member in group.members}
    return [*groups, Group([row for row in range(len(requests)) if row not in grouped], 0)]


def _common_length(lists: list[list[int]]) -> int:
    """Of their common start. What the first and the last in order share, all do."""
    first, last = min(lists), max(lists)
    return next((at for at, page in enumerate(first) if page != last[at]), len(first))


def _best_groups(members: list[int], pages: list[list[int]], forks: int) -> list[Group]:
    """The members as one group, or those on each branch past their common pages, whichever saves more."""
    whole = Group(members, _common_length([pages[member] for member in members]))
    branches = defaultdict(list)
    for member in members:
        if forks and len(pages[member]) > whole.pages:
            branches[pages[member][whole.pages]].append(member)
    parts = [
        group for branch in branches.values() if len(branch) > 1 for group in _best_groups(branch, pages, forks - 1)
    ]
    return [whole] if whole.saved_pages > sum(group.saved_pages for group in parts) else parts
