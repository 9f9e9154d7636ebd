"""Which pages of one pool are taken, and which still hold a part of an earlier sequence."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, Window

_FIRST_PAGES = 64
_GROWTH = 1.25  # what a growth adds may stay unused


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], salt: bytes = b"") -> None:
    """Adds a hash for each further whole page of `tokens`. It covers that page and all before it."""
    ids = array("i", tokens[len(hashes) * PAGE_SIZE :])
    data, size, digest = ids.tobytes(), PAGE_SIZE * ids.itemsize, hashes[-1] if hashes else salt
    for end in range(size, len(data) + 1, size):
        hashes.append(digest := hashlib.sha256(digest + data[end - size : end]).digest())


class PagePool:
    """Hands out page numbers below `limit`. A page that only holds an old prefix gives way before the cache grows."""

    def __init__(self, limit: int, window: Window = None) -> None:
        self.limit, self.window = limit, window
        self.size = 0
        """The pages that need memory."""
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # hold a prefix and have no user; the oldest first
        self._pages: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._pages

    @property
    def available(self) -> int:
        return self.limit - len(self._users)

    def first_visible(self, position: int) -> int:
        """How many of a sequence's pages lie wholly before what the token at `position` sees."""
        return max(position + 1 - self.window, 0) // PAGE_SIZE if self.window else 0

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
        """They will give way from the last to the first."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._hashes:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def in_use(self, pages: list[int]) -> int:
        return sum(page in self._users for page in pages)

    def longest_prefix(self, hashes: Sequence[bytes]) -> int:
        """The most pages after which a sequence can go on, since the pool has all that its next token sees."""
        longest = gap = 0
        for count, digest in enumerate(hashes, 1):
            if digest not in self._pages:
                if not self.window:
                    break
                gap = count
            if gap <= self.first_visible(count * PAGE_SIZE):
                longest = count
        return longest

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        """The pages that the next token sees, of a prefix that the pool has."""
        return [self._pages[digest] for digest in hashes[self.first_visible(len(hashes) * PAGE_SIZE) :]]

    def remember(self, hashes: Sequence[bytes], pages: Sequence[int]) -> None:
        """Notes what full pages hold. Nothing may write to them again."""
        for digest, page in zip(hashes, pages, strict=False):
            if digest not in self._pages:
                self._pages[digest], self._hashes[page] = page, digest

    def forget_prefixes(self) -> None:
        self._blank += self._idle
        self._idle, self._pages, self._hashes = OrderedDict(), {}, {}

    def _forget_oldest(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._hashes.pop(page)]
        return page
