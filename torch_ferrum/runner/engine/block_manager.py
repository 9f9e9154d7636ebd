"""Gives each request its pages in every pool, from the prefix cache where it can."""

from collections.abc import Iterator, Mapping

from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine.block_pool import PagePool, extend_hashes
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, SPARE_PAGES, Window, pages_for
from torch_ferrum.runner.engine.request import BlockTable, Request
from torch_ferrum.runner.engine.snapshots import SnapshotPool, StateCopy


class BlockManager:
    """Pages may be given back while queued steps still use them, since the device works in order."""

    def __init__(
        self, config: EngineConfig, page_limits: Mapping[Window, int], snapshots: SnapshotPool | None = None
    ) -> None:
        """Models with states need `snapshots`."""
        self._snapshots = snapshots
        self.pools = [PagePool(limit, window) for window, limit in page_limits.items()]
        self.caches_prefixes, self._chunk_tokens = config.reuse_prefixes, config.chunk_tokens

    def can_admit(self, request: Request, running: int) -> bool:
        """Whether there is room for a request beside the `running` others."""
        prefix = self._cached_prefix(request)
        cached = len(prefix) * PAGE_SIZE
        for pool in self.pools:
            shared = pool.in_use(pool.find(prefix))
            needed = self._needed(pool, request.length, cached) - pool.first_visible(cached) - shared
            # A free page for each keeps the newcomer from being preempted at once.
            if needed + running > pool.available:
                return False
        return True

    def room(self, running: int) -> int:
        """About how many tokens of new prompts fit beside the `running` requests."""
        return (self.pools[0].available - running) * PAGE_SIZE

    def admit(self, request: Request, running: int) -> None:
        prefix = self._cached_prefix(request)
        request.cached = len(prefix) * PAGE_SIZE
        if self._snapshots:
            fork = self.pools[0].longest_prefix(self._reusable(request)) * PAGE_SIZE
            self._snapshots.admit(request, prefix, fork, self.caches_prefixes)
        for pool in self.pools:
            pool.share(pages := pool.find(prefix))
            first = pool.first_visible(request.cached)
            request.tables.append(BlockTable([0] * first + pages, first))
        self.extend(request, running + 1)

    def extend(self, request: Request, running: int) -> bool:
        """Gives a request the pages for its next step, if there are enough, and spare ones if there are plenty."""
        self.slide_windows(request)
        needs = [self._needed(pool, request.length, request.cached) for pool in self.pools]
        tables = list(zip(self.pools, request.tables, needs, strict=True))
        if any(needed - len(table.pages) > pool.available for pool, table, needed in tables):
            return False
        for pool, table, needed in tables:
            if pool.available >= needed - len(table.pages) + 2 * SPARE_PAGES * running:
                needed = min(needed + SPARE_PAGES, pages_for(request.max_length - 1))
            table.pages += pool.take(max(needed - len(table.pages), 0))
        request.capacity = min(len(table.pages) for table in request.tables) * PAGE_SIZE
        return True

    def has_spares(self, running: int) -> bool:
        """Whether there are pages to take ahead of need."""
        return all(pool.available >= 2 * SPARE_PAGES * running for pool in self.pools)

    def slide_windows(self, request: Request) -> None:
        """Gives back the pages that no later token of the request sees."""
        for pool, table in self._tables(request):
            if (first := pool.first_visible(request.cached)) > table.first:
                pool.remember(self._hashes(request, request.cached)[table.first : first], table.pages[table.first :])
                pool.give_back(table.pages[table.first : first][::-1])  # the latest serve the longest prefix
                table.first = first

    def remember(self, request: Request, tokens: int) -> list[bytes]:
        """Offers the pages of a request's first `tokens` to later prompts, if it runs. Returns their hashes."""
        hashes = self._hashes(request, tokens)
        for pool, table in self._tables(request) if request.tables else ():
            pool.remember(hashes[table.first :], table.pages[table.first :])
        return hashes

    def until_snapshot(self, request: Request, count: int, is_cheap: bool) -> int:
        """How many of a request's next `count` tokens a step may take. See `SnapshotPool.cut`."""
        if self._snapshots and request.row is None:
            return self._snapshots.cut(request, count, is_cheap)
        return count

    def take_snapshots(self) -> None:
        if self._snapshots:
            self._snapshots.take_due(self.remember, self.pools[0].__contains__)

    def state_copies(self) -> list[StateCopy]:
        """Hands over those that must run before the next step."""
        return self._snapshots.hand_over() if self._snapshots else []

    def forget_prefixes(self) -> None:
        for pool in self._prefix_holders():
            pool.forget_prefixes()

    def free(self, request: Request) -> None:
        self.remember(request, request.cached)
        for pool, table in self._tables(request):
            pool.give_back(table.pages[table.first :])  # a prefix loses its end first, so that the rest stays of use
        if self._snapshots:
            self._snapshots.free(request)
        request.leave_device()

    def _tables(self, request: Request) -> Iterator[tuple[PagePool, BlockTable]]:
        return zip(self.pools, request.tables, strict=True)

    def _needed(self, pool: PagePool, length: int, cached: int) -> int:
        """How long a block table must be. A window's pages are taken a chunk at a time, as its old ones come free."""
        return pages_for(min(length, cached + self._chunk_tokens) if pool.window else length)

    def _hashes(self, request: Request, tokens: int) -> list[bytes]:
        if not (self.caches_prefixes or request.group):
            return []
        salt = b"" if self.caches_prefixes else b"%d" % request.group
        extend_hashes(request.page_hashes, request.tokens, salt + b"long" * request.is_long)
        return request.page_hashes[: tokens // PAGE_SIZE]

    def _prefix_holders(self) -> list[PagePool | SnapshotPool]:
        return [*self.pools, self._snapshots] if self._snapshots else [*self.pools]

    def _reusable(self, request: Request) -> list[bytes]:
        predicted = request.unscored.start if request.unscored else request.length
        return self._hashes(request, predicted - 1)  # the token before it must run, to give the logits

    def _cached_prefix(self, request: Request) -> list[bytes]:
        """The hashes of the longest prefix that every pool has."""
        hashes = self._reusable(request)
        while (count := min(pool.longest_prefix(hashes) for pool in self._prefix_holders())) < len(hashes):
            hashes = hashes[:count]  # a shorter prefix needs other pages of a window
        return hashes
