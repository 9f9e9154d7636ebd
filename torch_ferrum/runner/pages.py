"""The memory behind the KV cache's pages."""

import torch

from torch_ferrum import nn
from torch_ferrum.runner.model import Decoder

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_bytes(model: Decoder) -> int:
    caches = (layer.empty_cache(1, PAGE_SIZE, model.cache_dtype) for layer in model.attentions)
    return sum(part.untyped_storage().nbytes() for cache in caches for part in cache)


class PagedMemory:
    """Every layer's cache, and the RoPE tables for as many positions as it holds."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.pages = 0
        self.caches = [layer.empty_cache(0, PAGE_SIZE, model.cache_dtype) for layer in model.attentions]
        self.cos_sin = torch.empty(0)

    def grow(self, pages: int) -> None:
        """Moves one layer at a time, so that there is never a second copy of the whole."""
        shape, device = self._model.shape, self._model.device
        positions = min(pages * PAGE_SIZE, shape.context)
        self.cos_sin = torch.stack([rope.table(positions, device) for rope in shape.ropes])
        for index, layer in enumerate(self._model.attentions):
            larger: nn.KVCache = layer.empty_cache(pages, PAGE_SIZE, self._model.cache_dtype)
            for new, old in zip(larger, self.caches[index], strict=True):
                new[: len(old)] = old
            self.caches[index] = larger
        self.pages = pages
