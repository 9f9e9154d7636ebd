"""The memory behind the KV cache's pages and the recurrent layers' slots.

Layers that see the same window share a pool: one page number stands for a page in each of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.ops import backends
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


def holds_states(*models: Decoder) -> bool:
    return not all(layer.cache_spec.is_paged for model in models for layer in model.blocks)


def _empty_cache(model: Decoder, layer: Layer, pages: int, slots: int) -> Cache:
    return layer.empty_cache(pages if layer.cache_spec.is_paged else slots, PAGE_SIZE, model.cache_dtype)


def _count(layer: Layer, pages: Mapping[Window, int], slots: int) -> int:
    return pages[layer.cache_spec.window] if layer.cache_spec.is_paged else slots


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

    moves = True
    """Whether growing changes the addresses, which captured steps hold."""

    def __init__(self, model: Decoder, windows: Iterable[Window]) -> None:
        self.model = model
        self.pages = dict.fromkeys(windows, 0)
        self.slots = 0
        self.caches = [_empty_cache(model, layer, 0, 0) for layer in model.blocks]
        self.cos_sin: list[Tensor] = []
        self._slot_bytes: dict[int, list[Tensor]] = {}

    @property
    def states(self) -> list[Tensor]:
        """Every tensor that has a row for each slot."""
        layers = zip(self.model.blocks, self.caches, strict=True)
        return [part for layer, cache in layers if not layer.cache_spec.is_paged for part in cache]

    def bytes_of_slot(self, slot: int) -> list[Tensor]:
        if slot not in self._slot_bytes:
            self._slot_bytes[slot] = [state[slot].view(-1).view(torch.uint8) for state in self.states]
        return self._slot_bytes[slot]

    def grow(self, pages: Mapping[Window, int], slots: int) -> None:
        """Moves one layer at a time, so that there is never a second copy of the whole."""
        self._slot_bytes.clear()
        self.cos_sin = [rope.table(self._positions(pages), self.model.device) for rope in self.model.shape.ropes]
        for index, layer in enumerate(self.model.blocks):
            if _count(layer, pages, slots) > _count(layer, self.pages, self.slots):
                larger = _empty_cache(self.model, layer, pages[layer.cache_spec.window], slots)
                for new, old in zip(larger, self.caches[index], strict=True):
                    new[: len(old)] = old
                self.caches[index] = larger
        self.pages, self.slots = dict(pages), slots

    def _positions(self, pages: Mapping[Window, int]) -> int:
        context = self.model.shape.context
        if switch := self.model.shape.rope_switch:
            return switch.first_long_row + switch.short_context
        return min(pages[None] * PAGE_SIZE, context) if None in pages else context


class ReservedMemory(PagedMemory):
    """Has addresses for its limits from the start, and takes memory for them as it grows."""

    moves = False

    def __init__(self, model: Decoder, page_limits: Mapping[Window, int], slot_limit: int, reserve: Any) -> None:
        super().__init__(model, page_limits)
        self._page_limits, self._slot_limit, self._reserve = page_limits, slot_limit, reserve
        self._layers: list[list[_Rows]] = []
        self._tables: list[_Rows] = []

    def grow(self, pages: Mapping[Window, int], slots: int) -> None:
        if not self._layers:
            self._reserve_all()
        for layer, parts in zip(self.model.blocks, self._layers, strict=True):
            for part in parts:
                part.commit(_count(layer, pages, slots))
        positions = self._positions(pages)
        if not any(self.pages.values()) or positions > self._positions(self.pages):
            for table, rope in zip(self._tables, self.model.shape.ropes, strict=True):
                table.commit(positions)
                table.tensor[:positions] = rope.table(positions, self.model.device)
        self.pages, self.slots = dict(pages), slots

    def _reserve_all(self) -> None:
        model, positions = self.model, self._positions(self._page_limits)
        self._tables = [_Rows(rope.table(1, model.device), positions, self._reserve) for rope in model.shape.ropes]
        self.cos_sin = [table.tensor for table in self._tables]
        for index, layer in enumerate(model.blocks):
            first, limit = _empty_cache(model, layer, 1, 1), _count(layer, self._page_limits, self._slot_limit)
            self._layers.append([_Rows(part, limit, self._reserve) for part in first])
            self.caches[index] = type(first)(*(part.tensor for part in self._layers[-1]))


class _Rows:
    """A tensor with the layout of the one row `first`, but `limit` rows, of which only the committed may be touched."""

    def __init__(self, first: Tensor, limit: int, reserve: Any) -> None:
        self._row_bytes = first.untyped_storage().nbytes()
        self._reservation = reserve(limit * self._row_bytes, first.device)
        self.commit(1)
        strides = (self._row_bytes // first.itemsize, *first.stride()[1:])
        self.tensor = self._reservation.tensor().view(first.dtype).as_strided((limit, *first.shape[1:]), strides)

    def commit(self, rows: int) -> None:
        self._reservation.commit(rows * self._row_bytes)


def growing_memory(model: Decoder, page_limits: Mapping[Window, int], slot_limit: int) -> PagedMemory:
    """In place if the device can, so that captured steps outlive a growth and nothing is copied."""
    reserve = backends.module(model.device, "runtime.device").reserver(model.device)
    return ReservedMemory(model, page_limits, slot_limit, reserve) if reserve else PagedMemory(model, page_limits)
