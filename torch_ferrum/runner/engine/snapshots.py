"""Prefix caching for layers with a state. A prefix is only of use where a copy of the states was taken.

Such snapshots are taken between steps and at the ends of pages. A prompt is cut where later ones are likely to part
from it: just before its end, and where it leaves the pages of an earlier one. Decoding moves one snapshot along.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, PagedMemory, pages_for
from torch_ferrum.runner.engine.request import NEVER, Request

_REPLY_OPENING = 8
"""Chat templates open a reply with tokens, such as `<think>`, that are gone when it has become an earlier turn."""

Reason = Literal["fork", "chunk", "reply"]


class StateCopy(NamedTuple):
    snapshot: int
    slot: int
    restores: bool
    """Otherwise it saves the slot."""


@dataclass(slots=True)
class _Progress:
    """Of a running request."""

    latest: int
    """The position of its latest snapshot."""
    fork: int
    """How far other sequences' pages match it."""
    for_others: bool
    """Otherwise only the samples of its own prompt can use its snapshots."""
    reason: Reason = "reply"
    """Of its next snapshot."""
    reply: bytes | None = None
    """The hash of the one that moves along."""


class _Unnamed(NamedTuple):
    """A snapshot whose hash is not known, since its last tokens are still on their way to the host."""

    request: Request
    progress: _Progress
    position: int
    reason: Reason
    number: int


def _page_start(position: int) -> int:
    return position - position % PAGE_SIZE


class SnapshotPool:
    """Decides when to take snapshots, and numbers up to `limit` of them. Those of one request are `spacing` apart."""

    def __init__(self, limit: int, spacing: int) -> None:
        self._limit, self._spacing = limit, spacing
        self._running: dict[Request, _Progress] = {}
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        self._copies: list[StateCopy] = []
        self._indices: OrderedDict[bytes, int] = OrderedDict()  # by page hash; the first gives way first
        self._unnamed: list[_Unnamed] = []
        self._blank: list[int] = []

    def hand_over(self) -> list[StateCopy]:
        """What the device must do, in this order, before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def longest_prefix(self, hashes: Sequence[bytes]) -> int:
        return next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in self._indices), 0)

    def admit(self, request: Request, prefix: Sequence[bytes], fork: int, for_others: bool) -> None:
        self._running[request] = _Progress(request.cached, fork, for_others)
        if prefix:
            self._indices.move_to_end(prefix[-1])
            self._copies.append(StateCopy(self._indices[prefix[-1]], request.slot, restores=True))

    def free(self, request: Request) -> None:
        del self._running[request]

    def cut(self, request: Request, count: int, is_cheap: bool) -> int:
        """How many of a prompt's next `count` tokens come before its next snapshot.

        A cut takes one more pass, and ends the step. `is_cheap` says that this keeps no other prompt waiting long.
        """
        progress, start, end = self._running[request], request.cached, request.cached + count
        if not (self._limit and (progress.for_others or request.group)):
            return count
        ending, far = _page_start(request.prompt_length - _REPLY_OPENING), progress.latest + 2 * self._spacing
        forks = [progress.fork, ending] if request.group or (is_cheap and ending >= far) else [progress.fork]
        if due := [each for each in forks if start < each <= end and each >= progress.latest + self._spacing]:
            request.next_snapshot, progress.reason = min(due), "fork"
        elif progress.for_others and end < request.length and _page_start(end) >= max(far, start + 1):
            request.next_snapshot, progress.reason = _page_start(end), "chunk"
        else:
            self._plan_reply(request, progress)
        return min(count, request.next_snapshot - start)

    def take_due(self, remember: Callable[[Request, int], list[bytes]], has_pages: Callable[[bytes], bool]) -> None:
        """`remember` offers the pages of a request's first tokens to others, and returns their hashes."""
        for request, progress in self._running.items():
            if request.cached == request.next_snapshot:
                if (index := self._take(has_pages)) is not None:
                    self._copies.append(StateCopy(index, request.slot, restores=False))
                    self._unnamed.append(_Unnamed(request, progress, request.cached, progress.reason, index))
                progress.latest = request.cached
                self._plan_reply(request, progress)
        unnamed, self._unnamed = self._unnamed, []
        for each in unnamed:
            if len(each.request.tokens) >= each.position:
                self._name(each, remember(each.request, each.position)[-1])
            elif each.request.finish_reason:
                self._blank.append(each.number)
            else:
                self._unnamed.append(each)

    def _plan_reply(self, request: Request, progress: _Progress) -> None:
        position = pages_for(max(progress.latest + self._spacing, request.length)) * PAGE_SIZE
        request.next_snapshot, progress.reason = position if progress.for_others else NEVER, "reply"

    def _take(self, has_pages: Callable[[bytes], bool]) -> int | None:
        """A snapshot that has lost its pages gives way before another gets memory."""
        if self._blank:
            return self._blank.pop()
        if useless := next((digest for digest in self._indices if not has_pages(digest)), None):
            return self._indices.pop(useless)
        if (count := len(self._indices) + len(self._unnamed)) < self._limit:
            return count
        return self._indices.popitem(last=False)[1] if self._indices else None

    def _name(self, snapshot: _Unnamed, digest: bytes) -> None:
        if digest in self._indices:
            self._blank.append(snapshot.number)
            return
        self._indices[digest] = snapshot.number
        if snapshot.reason == "chunk":  # else one long prompt would push out all others
            self._indices.move_to_end(digest, last=False)
        elif snapshot.reason == "reply":
            former, snapshot.progress.reply = snapshot.progress.reply, digest
            if former and former in self._indices:
                self._blank.append(self._indices.pop(former))


class SnapshotMemory:
    """Holds each snapshot as the bytes of one slot in all layers of `memories`. It takes memory at its first use."""

    def __init__(self, memories: Sequence[PagedMemory]) -> None:
        self._memories = memories
        self.snapshots: dict[int, Tensor] = {}

    def run(self, copies: Iterable[StateCopy]) -> None:
        for index, slot, restores in copies:
            parts = [part for memory in self._memories for part in memory.bytes_of_slot(slot)]
            if restores:
                torch.split_with_sizes_copy(self.snapshots[index], [part.numel() for part in parts], out=parts)
            else:
                self.snapshots[index] = torch.cat(parts, out=self.snapshots.get(index))
