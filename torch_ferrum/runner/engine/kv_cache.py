"""The memory behind the KV cache's pages and the recurrent layers' slots."""

from collections.abc import Iterable

import torch

from torch_ferrum import nn
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import Cache

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _caches(model: Decoder, pages: int, slots: int) -> Iterable[Cache]:
    for mixer in model.mixers:
        is_paged = isinstance(mixer, nn.PagedAttention)
        yield mixer.empty_cache(pages, PAGE_SIZE, model.cache_dtype) if is_paged else mixer.empty_state(slots)


def cache_bytes(model: Decoder, pages: int = 0, slots: int = 0) -> int:
    return sum(part.untyped_storage().nbytes() for cache in _caches(model, pages, slots) for part in cache)


class PagedMemory:
    """Every layer's cache or states, and the RoPE tables for as many positions as the caches hold."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.pages = self.slots = 0
        self.caches = list(_caches(model, 0, 0))
        self.cos_sin = torch.empty(0)

    def grow(self, pages: int, slots: int) -> None:
        """Moves one layer at a time, so that there is never a second copy of the whole."""
        shape, device = self._model.shape, self._model.device
        positions = min(pages * PAGE_SIZE, shape.context)
        self.cos_sin = torch.stack([rope.table(positions, device) for rope in shape.ropes])
        for index, larger in enumerate(_caches(self._model, pages, slots)):
            for new, old in zip(larger, self.caches[index], strict=True):
                new[: len(old)] = old
            self.caches[index] = larger
        self.pages, self.slots = pages, slots
