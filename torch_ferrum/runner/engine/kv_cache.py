"""The memory behind the KV cache's pages and the recurrent layers' slots.

Layers that see the same window share a pool: one page number stands for a page in each of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.layers import Cache, Layer

PAGE_SIZE = 16
SPARE_PAGES = 8
"""Taken ahead of need while there are plenty, so that a block table seldom changes."""

Window = int | None
"""Names a pool: how many keys its layers see, or None for all."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def windows_of(*models: Decoder) -> list[Window]:
    """The pools that the models need, the widest first."""
    windows = {layer.cache_spec.window for model in models for layer in model.blocks}
    return sorted(windows, key=lambda window: -(window or math.inf))


def _empty_cache(model: Decoder, layer: Layer, pages: int, slots: int) -> Cache:
    return layer.empty_cache(pages if layer.cache_spec.is_paged else slots, PAGE_SIZE, model.cache_dtype)


def _bytes(caches: Iterable[Cache]) -> int:
    return sum(part.untyped_storage().nbytes() for cache in caches for part in cache)


def cache_bytes(model: Decoder, pages: int = 0, slots: int = 0) -> int:
    return _bytes(_empty_cache(model, layer, pages, slots) for layer in model.blocks)


def page_limits(
    models: Sequence[Decoder], config: EngineConfig, affordable: Callable[[int, int], int]
) -> dict[Window, int]:
    """How far each pool may grow. `affordable(size, taken)` counts the pages of `size` bytes that fit after `taken`."""
    widest, *narrow = windows = windows_of(*models)
    if config.kv_cache_tokens:
        return dict.fromkeys(windows, pages_for(config.kv_cache_tokens))
    sizes = dict.fromkeys(windows, 0)
    for model in models:
        for layer in model.blocks:
            sizes[layer.cache_spec.window] += _bytes([_empty_cache(model, layer, 1, 0)])
    even = affordable(sum(sizes.values()), 0)
    if not narrow:
        return {widest: even}
    # Only the widest pool bounds a sequence's length, so it may take up to half of the memory to reach the context.
    long = max(even, min(pages_for(models[0].shape.context), affordable(2 * sizes[widest], 0)))
    rest = affordable(sum(sizes[window] for window in narrow), long * sizes[widest])
    held = {window: pages_for(window or 0) + SPARE_PAGES + 2 for window in narrow}
    if rest < max(held.values()) + pages_for(config.chunk_tokens):
        return dict.fromkeys(windows, even)
    limits = {window: min(rest, config.max_rows * held[window] + pages_for(config.chunk_tokens)) for window in narrow}
    return {widest: affordable(sizes[widest], sum(sizes[window] * limits[window] for window in narrow)), **limits}


class PagedMemory:
    """Every layer's cache or states, and the RoPE tables for as many positions as the caches hold."""

    def __init__(self, model: Decoder, windows: Iterable[Window]) -> None:
        self.model = model
        self.pages = dict.fromkeys(windows, 0)
        self.slots = 0
        self.caches = [_empty_cache(model, layer, 0, 0) for layer in model.blocks]
        self.cos_sin: list[torch.Tensor] = []

    @property
    def nbytes(self) -> int:
        return _bytes(self.caches)

    def grow(self, pages: Mapping[Window, int], slots: int) -> None:
        """Moves one layer at a time, so that there is never a second copy of the whole."""
        model, context = self.model, self.model.shape.context
        positions = min(pages[None] * PAGE_SIZE, context) if None in pages else context
        self.cos_sin = [rope.table(positions, model.device) for rope in model.shape.ropes]
        for index, layer in enumerate(model.blocks):
            is_paged, window = layer.cache_spec
            if (pages[window] > self.pages[window]) if is_paged else (slots > self.slots):
                larger = _empty_cache(model, layer, pages[window], slots)
                for new, old in zip(larger, self.caches[index], strict=True):
                    new[: len(old)] = old
                self.caches[index] = larger
        self.pages, self.slots = dict(pages), slots
