"""The KV cache: which pages are taken, and the memory behind them."""

import torch

from torch_ferrum import nn
from torch_ferrum.runner.model import Decoder

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_bytes(model: Decoder) -> int:
    caches = (layer.empty_cache(1, PAGE_SIZE, model.cache_dtype) for layer in model.attentions)
    return sum(part.untyped_storage().nbytes() for cache in caches for part in cache)


class PagePool:
    """Hands out page numbers below `limit`, reusing old ones first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.extent = 0
        """No page from here on was ever handed out."""
        self._returned: list[int] = []

    @property
    def available(self) -> int:
        return self.limit - self.extent + len(self._returned)

    def take(self, count: int) -> list[int]:
        reused = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        start, self.extent = self.extent, self.extent + count - len(reused)
        return [*reused, *range(start, self.extent)]

    def give_back(self, pages: list[int]) -> None:
        self._returned += reversed(pages)


class PagedMemory:
    """Every layer's cache, and the RoPE table for as many positions as it holds."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.pages = 0
        self.caches = [layer.empty_cache(0, PAGE_SIZE, model.cache_dtype) for layer in model.attentions]
        self.cos_sin = torch.empty(0)

    def grow(self, pages: int) -> None:
        """Moves one layer at a time, so that there is never a second copy of the whole."""
        self.cos_sin = self._model.shape.rope.table(pages * PAGE_SIZE, self._model.device)
        for index, layer in enumerate(self._model.attentions):
            larger: nn.KVCache = layer.empty_cache(pages, PAGE_SIZE, self._model.cache_dtype)
            for new, old in zip(larger, self.caches[index], strict=True):
                new[: len(old)] = old
            self.caches[index] = larger
        self.pages = pages
