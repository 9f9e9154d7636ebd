"""Attention that skips the keys of padding. Every query, of padding too, gets the result that the mask would give."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.nn.acceleration.calls import attempt, wins
from torch_ferrum.ops import backends
from torch_ferrum.torch_internals import is_watched


class Sequences(NamedTuple):
    """Where each starts, among the queries and the keys of the whole batch."""

    query_bounds: Tensor
    key_bounds: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor | None:
        """From `[B, H, T, D]` to `[B, T, H, D]`."""
        packed = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
        attended = attempt("varlen_attention", *packed, *self, False, scale)
        return None if attended is None else attended.unflatten(0, (len(query), -1))


def key_ranges(mask: Any) -> "KeyRanges | Sequences | None":
    """Starts to read a mask `[B, 1, T, T]` that is large enough to repay it."""
    if type(mask) is Sequences:
        return mask
    if mask.shape[1:3] != (1, mask.shape[3]) or not wins("key_ranges", mask) or is_watched() or is_batch_invariant():
        return None
    return None if backends.module(mask.device, "runtime.device").is_capturing() else KeyRanges(mask)


class _Runs:
    """For each sequence, the run of keys that its first query sees, if it is one run."""

    def __init__(self, mask: Tensor) -> None:
        first_row = mask[:, 0, 0]
        self._starts = first_row.max(dim=1, keepdim=True).indices
        self._counts = first_row.sum(dim=1, keepdim=True).clamp(min=1)  # a query without keys is left to torch
        offsets = torch.arange(mask.shape[3], device=mask.device) - self._starts
        self.seen = (offsets >= 0) & (offsets < self._counts)

    @functools.cached_property
    def padded(self) -> Sequences:
        """Each run of padding is a sequence of its own, without queries."""
        batch, length = self.seen.shape
        queries = torch.arange(2 * batch + 1, device=self.seen.device) // 2 * length
        starts = self._starts + queries[1::2, None]
        return Sequences(queries, F.pad(torch.cat([starts, starts + self._counts], dim=1).flatten(), (1, 0)))

    @functools.cached_property
    def packed(self) -> tuple[Tensor, Sequences]:
        """The places of the tokens that are not padding, and their sequences once they are gathered."""
        bounds = F.pad(self._counts.flatten().cumsum(0), (1, 0))
        return self.seen.flatten().nonzero().flatten(), Sequences(bounds, bounds)


_earlier_runs = WeakIdKeyDictionary()
"""Of each mask that has proved regular, with the stream that they were made on. The next layer gets the same mask."""


class KeyRanges:
    """Finds out whether all queries of a sequence see the same run of keys.

    The host needs the answer, so this starts before the layer's projections, which then keep the device busy.
    """

    def __init__(self, mask: Tensor) -> None:
        self._mask, self._stream = mask, None if mask.is_cpu else torch.accelerator.current_stream(mask.device)
        runs, stream = _earlier_runs.get(mask, (None, None))
        self.is_expected = runs is not None and stream == self._stream and runs.seen.shape == mask.shape[::3]
        """Whether the runs are an earlier call's. The mask may have changed since, so they are checked all the same."""
        self.runs: _Runs = runs if self.is_expected else _Runs(mask)
        is_irregular = (in_words(mask) != in_words(self.runs.seen[:, None, None])).any()
        self._is_irregular = is_irregular.to("cpu", non_blocking=True)
        self._is_known = None if self._stream is None else self._stream.record_event()

    def is_regular(self) -> bool:
        if self._is_known is not None:
            self._is_known.synchronize()
        if self._is_irregular:
            _earlier_runs.pop(self._mask, None)
            return False
        _earlier_runs[self._mask] = self.runs, self._stream
        return True

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor | None:
        """None if the mask is of another kind."""
        if not query.shape[::2] == key.shape[::2] == self.runs.seen.shape:
            return None
        sequences = self.runs.padded
        return sequences.attend(query, key, value, scale) if self.is_regular() else None


def in_words(x: Tensor) -> Tensor:
    """As int64 where its rows allow, since torch takes as long for a narrow element as for a wide one."""
    per_word = torch.int64.itemsize // x.itemsize
    if x.shape[-1] % per_word:
        return x
    is_aligned = x.stride(-1) == 1 and not any(each % per_word for each in (*x.stride()[:-1], x.storage_offset()))
    return (x if is_aligned else x.clone(memory_format=torch.contiguous_format)).view(torch.int64)
