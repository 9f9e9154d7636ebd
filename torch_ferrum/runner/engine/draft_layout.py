"""Describes a step that verifies drafts, before the host knows how many tokens the step before it accepted.

Each small kernel that the device spends on this counts, so the host lists each row's next positions, and the device
only picks among them.
"""

import functools
from typing import NamedTuple

import numpy
from numpy import int32, ndarray
from torch import Tensor

from torch_ferrum.runner.engine import metadata
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE
from torch_ferrum.runner.engine.metadata import Batch
from torch_ferrum.runner.engine.request import Request

ROW_TOKENS = 16
"""The most tokens that a step verifies for one request: its last, and the draft tokens after it."""
REACH = 2 * ROW_TOKENS
"""The positions that this step and the one before may fill."""


class Drafts(NamedTuple):
    counts: list[int]
    """The draft tokens to verify for each request. With a draft model, they are all the same."""
    forecasts: list[list[int]]
    """Without a draft model, the tokens expected after each request's `length`, enough for two steps."""


class DraftLayout(NamedTuple):
    block_tables: Tensor
    state_slots: Tensor
    seq_lens: Tensor
    """As if the step before had accepted nothing, like `columns`."""
    ahead: Tensor
    """`[2 + pools, (rows + 1) * REACH]`: forecasts, positions and slots. The extra row is for idle tokens."""
    cu_seqlens: Tensor
    cu_tokens: Tensor
    """`cu_seqlens` if each token were a sequence."""
    is_real: Tensor
    """`[tokens]`: 1, or 0 if it is idle."""
    columns: Tensor
    """Each token's in `ahead`, and idle ones up to an aligned length."""
    owners: Tensor
    """The row of each of those."""
    offsets: Tensor
    """`[tokens]`: how many of the row's tokens come before."""
    is_first: Tensor
    """`[tokens]`: where that is none."""
    places: Tensor
    """`[ROW_TOKENS, rows]`: the row's tokens, with its last repeated to the end."""
    ordinals: Tensor
    """`[ROW_TOKENS, rows]`: from 1 on, or 0 in an idle row."""
    counts: Tensor
    """`[rows]`: its tokens."""
    before: Tensor
    """`[rows]`: one less than its first place, or 0 in an idle row."""

    def shifted(self, shifts: Tensor) -> tuple[Tensor, Batch]:
        """The forecast for each token, and the batch, once each row has moved on by its shift."""
        picked = self.ahead.index_select(1, self.columns + shifts.index_select(0, self.owners))
        forecasts, positions = picked[:2, : len(self.offsets)]
        tables = self.block_tables, self.state_slots
        return forecasts, Batch(*tables, self.seq_lens + shifts, self.cu_seqlens, positions, picked[2:])

    def by_token(self, batch: Batch) -> Batch:
        """The same work with a sequence for each token, which attention takes as a batch that decodes."""
        assert batch.positions is not None
        tables = batch.block_tables.index_select(1, self.owners[: len(self.offsets)])
        return batch._replace(block_tables=tables, seq_lens=batch.positions + self.is_real, cu_seqlens=self.cu_tokens)


def prepare_layout(requests: list[Request], drafts: Drafts, tokens: int, rows: int, width: int) -> list[ndarray]:
    """The fields of a `DraftLayout`."""
    tables, lengths = metadata.block_tables(requests, rows, width), numpy.zeros(rows, int32)
    ahead = numpy.zeros((2 + len(tables), rows + 1, REACH), int32)
    ahead[2:, len(requests) :] = -1
    for row, (request, count) in enumerate(zip(requests, drafts.counts, strict=True)):
        lengths[row] = request.cached + count + 1
        ahead[1, row] = positions = numpy.arange(request.cached, request.cached + REACH)
        pages, places = divmod(positions, PAGE_SIZE)
        ahead[2:, row] = tables[:, row].take(pages, 1, mode="clip") * PAGE_SIZE + places
    for known, forecast in zip(ahead[0], drafts.forecasts, strict=False):
        known[1 : 1 + len(forecast)] = forecast[: REACH - 1]
    sequences = [tables, metadata.state_slots(requests, rows), lengths, ahead.reshape(len(ahead), -1)]
    return sequences + _arrangement(tuple(drafts.counts), tokens, rows)


@functools.lru_cache(1024)
def _arrangement(drafts: tuple[int, ...], tokens: int, rows: int) -> list[ndarray]:
    """The fields from `cu_seqlens` on."""
    counts = numpy.array([count + 1 for count in drafts] + [0] * (rows - len(drafts)), int32)
    cu_seqlens, steps = numpy.cumsum([0, *counts], dtype=int32), numpy.arange(ROW_TOKENS)
    cu_tokens = numpy.arange(tokens + 1, dtype=int32).clip(max=(used := cu_seqlens[-1]))
    owners, offsets = numpy.zeros((2, metadata.aligned(tokens)), numpy.int64)
    owners[:used], offsets[:used] = (steps < counts[:, None]).nonzero()
    columns = owners * REACH + offsets
    columns[used:] = rows * REACH
    has_tokens, before = counts > 0, cu_seqlens[:-1].astype(numpy.int64) - 1
    ordinals = ((steps + 1)[:, None] * has_tokens).astype(int32)
    by_token = [cu_tokens, numpy.diff(cu_tokens), columns, owners, offsets[:tokens], offsets[:tokens] == 0]
    return [cu_seqlens, *by_token, before + numpy.minimum(ordinals, counts), ordinals, counts, before * has_tokens]
