"""Describes a step that verifies drafts, before the host knows how many tokens the step before it accepted.

Each small kernel that the device spends on this counts, so the host lists each row's next positions, and the device
only picks among them.
"""

from typing import NamedTuple

import numpy
from numpy import int32, ndarray
from torch import Tensor

from torch_ferrum.launch import ALIGNMENT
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
    cu_seqlens: Tensor
    ahead: Tensor
    """`[2 + pools, (rows + 1) * REACH]`: forecasts, positions and slots. The extra row is for idle tokens."""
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


def prepare_layout(requests: list[Request], drafts: Drafts, tokens: int, rows: int, width: int) -> list[ndarray]:
    """The fields of a `DraftLayout`."""
    tables, state_slots, *_ = metadata.prepare_decode(requests, rows, width, 1)
    real = len(requests)
    counts, cached, cu_seqlens = *numpy.zeros((2, rows), int32), numpy.zeros(rows + 1, int32)
    counts[:real], cached[:real] = [count + 1 for count in drafts.counts], [each.cached for each in requests]
    cu_seqlens[1:] = counts.cumsum()

    ahead = numpy.zeros((2 + len(tables), rows + 1, REACH), int32)
    for row, forecast in zip(ahead[0], drafts.forecasts, strict=False):
        row[1 : 1 + len(forecast)] = forecast[: REACH - 1]
    ahead[1, :real] = positions = cached[:real, None] + numpy.arange(REACH)
    pages = tables[:, numpy.arange(real)[:, None], numpy.minimum(positions // PAGE_SIZE, width - 1)]
    ahead[2:, :real], ahead[2:, real:] = pages * PAGE_SIZE + positions % PAGE_SIZE, -1

    steps, used = numpy.arange(ROW_TOKENS), cu_seqlens[-1]
    owners, offsets = numpy.zeros((2, tokens + -tokens % (ALIGNMENT // 4)), numpy.int64)
    owners[:used], offsets[:used] = (steps < counts[:, None]).nonzero()
    columns = owners * REACH + offsets
    columns[used:] = rows * REACH
    is_real, before = counts > 0, cu_seqlens[:-1].astype(numpy.int64) - 1
    ordinals = ((steps + 1)[:, None] * is_real).astype(int32)
    batch = [tables, state_slots, cached + counts, cu_seqlens, ahead.reshape(len(ahead), -1)]
    by_token = [columns, owners, offsets[:tokens], offsets[:tokens] == 0]
    return [*batch, *by_token, before + numpy.minimum(ordinals, counts), ordinals, counts, before * is_real]
