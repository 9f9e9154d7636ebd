"""Which pages of the KV cache are taken, and which still hold the start of an earlier sequence."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE

_FIRST_PAGES = 64
_GROWTH = 1.25  # each growth costs a copy and new captures; what it adds may stay unused

Content = tuple[int, tuple[int, ...]]
"""The serial of the prefix before a page, and the page's tokens. Unlike a hash, it cannot collide."""


class Prefix(NamedTuple):
    """The tokens up to the end of a page."""

    serial: int
    page: int


class PagePool:
    """Hands out page numbers below `limit`. A page that only holds an old prefix gives way before the cache grows."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        """The pages that need memory."""
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # hold a prefix and have no user; the oldest first
        self._prefixes: dict[Content, Prefix] = {}
        self._contents: dict[int, Content] = {}
        self._serials = itertools.count(1)

    @property
    def available(self) -> int:
        return self.limit - len(self._users)

    def take(self, count: int) -> list[int]:
        if (needed := len(self._users) + count) > self.size:
            size = min(max(needed, int(self.size * _GROWTH), _FIRST_PAGES), self.limit)
            self._blank[:0], self.size = reversed(range(self.size, size)), size
        pages = [self._blank.pop() if self._blank else self._forget_oldest() for _ in range(count)]
        self._users.update(pages)
        return pages

    def share(self, pages: list[int]) -> None:
        self._users.update(pages)
        for page in pages:
            self._idle.pop(page, None)

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix loses its end first, so that the rest stays of use
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._contents:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def in_use(self, pages: list[int]) -> int:
        return sum(page in self._users for page in pages)

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The pages of the longest known prefix of `tokens`."""
        pages, serial = [], 0
        for part in _whole_pages(tokens):
            if (prefix := self._prefixes.get((serial, part))) is None:
                break
            serial = prefix.serial
            pages.append(prefix.page)
        return pages

    def remember(self, tokens: Sequence[int], pages: list[int]) -> None:
        """Notes that `pages` hold `tokens`. Nothing may write to the full ones again."""
        serial = 0
        for part, page in zip(_whole_pages(tokens), pages, strict=False):
            if (content := (serial, part)) not in self._prefixes:
                if page in self._contents:  # it is filed under a prefix that has since lost a page
                    del self._prefixes[self._contents[page]]
                self._prefixes[content], self._contents[page] = Prefix(next(self._serials), page), content
            serial = self._prefixes[content].serial

    def _forget_oldest(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._prefixes[self._contents.pop(page)]
        return page


def _whole_pages(tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(tokens)] * PAGE_SIZE, strict=False)
