"""Describes a step in the integer arrays that the kernels read, padded to a shape that can be captured."""

from typing import Any, NamedTuple

import numpy
from numpy import int32, ndarray
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.launch import ALIGNMENT, bucket
from torch_ferrum.nn.attention import Advance, take_every_token
from torch_ferrum.runner.engine.cascade import Group
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, PagedMemory, pages_for
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Step

NARROWEST_CONTEXT = 256


class Batch(NamedTuple):
    """The sequences of a pass, on the device. Without `cu_seqlens`, each has one new token."""

    block_tables: Tensor
    """`[pools, rows, width]`."""
    state_slots: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor | None = None
    positions: Tensor | None = None
    slots: Tensor | None = None
    """`[pools, tokens or more]`."""
    group_cu_seqlens: Tensor | None = None
    """With the next three, `nn.SharedPrefixes` for the pool without a window."""
    prefix_lens: Tensor | None = None
    own_block_table: Tensor | None = None
    own_lens: Tensor | None = None
    expanded: Any = None
    """`nn.ExpandedPrompts` or None. Unlike the other fields, it does not come through the mailbox."""

    def for_layers(self, memory: PagedMemory, advance: Advance = take_every_token) -> list[nn.PagedBatch]:
        by_kind, shared = {}, (self.group_cu_seqlens, self.prefix_lens, self.own_block_table, self.own_lens)
        prefixes = None if self.own_lens is None else nn.SharedPrefixes._make(shared)
        for pool, window in enumerate(memory.pages):
            queries = None
            if self.cu_seqlens is not None and self.positions is not None and self.slots is not None:
                queries = nn.Queries(self.cu_seqlens, self.positions, self.slots[pool, : len(self.positions)])
            sequences = (self.block_tables[pool], self.seq_lens, queries, self.state_slots, prefixes, advance)
            for rope, cos_sin in enumerate(memory.cos_sin):
                by_kind[window, rope] = nn.PagedBatch(cos_sin, *sequences, self.expanded)
        return [by_kind[layer.cache_spec.window, layer.rope] for layer in memory.model.blocks]


def table_width(longest: int) -> int:
    """Attention splits its work by the table's width, so that stays near the longest sequence."""
    return bucket(pages_for(max(longest, NARROWEST_CONTEXT)))


def prepare_decode(requests: list[Request], rows: int, width: int, decode_steps: int) -> list[ndarray]:
    """The block tables, the state slots, the lengths in each of the next `decode_steps`, and their growth per step."""
    lengths, growth = numpy.zeros((decode_steps, aligned(rows)), int32), numpy.zeros(aligned(rows), int32)
    lengths[:, : len(requests)] = numpy.add.outer(range(decode_steps), [request.length for request in requests])
    growth[: len(requests)] = 1
    return [block_tables(requests, rows, width), state_slots(requests, rows), lengths, growth]


def prepare_prefill(step: Step, tokens: int, rows: int, width: int) -> list[ndarray]:
    """The ids, each request's last row among them, and the fields of a `Batch`.

    The ids of a request that decodes are left for the device to fill in.
    """
    requests, counts = step
    tables = block_tables(requests, rows, width)
    starts = numpy.array([request.cached for request in requests])
    cu_seqlens = numpy.cumsum([0, *counts] + [0] * (rows - len(counts)), dtype=int32)
    lengths = numpy.zeros(rows, int32)
    lengths[: len(counts)] = starts + counts

    ids, positions = numpy.zeros(tokens, int32), numpy.zeros(tokens, int32)
    for request, first, count in zip(requests, cu_seqlens.tolist(), counts, strict=False):
        if request.row is None:
            ids[first : first + count] = request.tokens[request.cached : request.cached + count]
    owners = numpy.repeat(numpy.arange(len(counts)), counts)
    places = numpy.arange(len(owners)) - cu_seqlens[owners] + starts[owners]
    positions[: len(owners)] = places
    if switch := requests[0].rope_switch:
        is_long = numpy.array([request.is_long for request in requests])[owners]
        positions[: len(owners)] += switch.first_long_row * (is_long & (places < switch.short_context))
    slots = numpy.full((len(tables), aligned(tokens)), -1, int32)
    slots[:, : len(owners)] = tables[:, owners, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
    return [ids, cu_seqlens[1:] - 1, tables, state_slots(requests, rows), lengths, cu_seqlens, positions, slots]


def prepare_cascade(step: Step, groups: list[Group], pool: int, tokens: int, rows: int, width: int) -> list[ndarray]:
    """As `prepare_prefill`, with each group's members next to each other, and with the fields for shared prefixes.

    The last rows stay in the step's order, so only the forward pass sees another.
    """
    order = [member for group in groups for member in group.members]
    grouped = Step([step.requests[row] for row in order], [step.counts[row] for row in order])
    arrays = prepare_prefill(grouped, tokens, rows, width)
    _, last, tables, _, lengths, cu_seqlens, *_ = arrays
    last[order] = last[: len(order)].copy()

    group_starts, shared = numpy.full(rows + 1, cu_seqlens[-1], int32), numpy.zeros(rows, int32)
    prefix_lengths, first = numpy.zeros(rows, int32), 0
    for members, pages in groups:
        end = first + len(members)
        group_starts[first], group_starts[first + 1 : end] = cu_seqlens[first], cu_seqlens[end]
        shared[first:end], prefix_lengths[first : min(first + 1, end)] = pages, pages * PAGE_SIZE
        first = end
    own_lengths = lengths - shared * PAGE_SIZE
    # Only decoding goes by the table's width. Elsewhere another width would be one more capture.
    own_width = table_width(int(own_lengths.max())) if step.only_decodes else width
    columns = numpy.minimum(shared[:, None] + numpy.arange(own_width), width - 1)
    return [*arrays, group_starts, prefix_lengths, numpy.take_along_axis(tables[pool], columns, 1), own_lengths]


def aligned(columns: int) -> int:
    """Keeps every row of an int32 matrix aligned."""
    return columns + -columns % (ALIGNMENT // 4)


def block_tables(requests: list[Request], rows: int, width: int) -> ndarray:
    tables = numpy.zeros((len(requests[0].tables), rows, width), int32)
    for row, request in enumerate(requests):
        for pool, table in enumerate(request.tables):
            pages = table.pages[table.first : width]
            tables[pool, row, table.first : table.first + len(pages)] = pages
    return tables


def state_slots(requests: list[Request], rows: int) -> ndarray:
    return numpy.array([request.slot for request in requests] + [0] * (rows - len(requests)), int32)
