"""Describes a step in the integer arrays that the kernels read, padded to a shape that can be captured."""

import numpy
from numpy import int32, ndarray
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.launch import ALIGNMENT, bucket
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, pages_for
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Step

NARROWEST_CONTEXT = 256


def table_width(longest: int) -> int:
    """Attention splits its work by the table's width, so that stays near the longest sequence."""
    return bucket(pages_for(max(longest, NARROWEST_CONTEXT)))


def block_table(requests: list[Request], rows: int, width: int) -> ndarray:
    table = numpy.zeros((rows, width), int32)
    for row, request in zip(table, requests, strict=False):
        row[: len(request.pages)] = request.pages[:width]
    return table


def state_slots(requests: list[Request], rows: int) -> ndarray:
    return numpy.array([request.slot for request in requests] + [0] * (rows - len(requests)), int32)


def decode_arrays(requests: list[Request], rows: int, width: int, decode_steps: int) -> list[ndarray]:
    """The block table, the state slots, the lengths in each of the next `decode_steps`, and their growth per step."""
    columns = rows + -rows % (ALIGNMENT // 4)  # keeps each pass's lengths aligned
    lengths, growth = numpy.zeros((decode_steps, columns), int32), numpy.zeros(columns, int32)
    lengths[:, : len(requests)] = numpy.add.outer(range(decode_steps), [request.length for request in requests])
    growth[: len(requests)] = 1
    return [block_table(requests, rows, width), state_slots(requests, rows), lengths, growth]


def prefill_arrays(step: Step, tokens: int, rows: int, width: int) -> list[ndarray]:
    """The ids, each request's last row among them, and the arguments of `prefill_batch`.

    The id of a request that decodes is left for the device to fill in.
    """
    requests, counts = step
    table = block_table(requests, rows, width)
    starts = numpy.array([request.cached for request in requests])
    cu_seqlens = numpy.cumsum([0, *counts] + [0] * (rows - len(counts)), dtype=int32)
    lengths = numpy.zeros(rows, int32)
    lengths[: len(counts)] = starts + counts

    ids, positions, slots = numpy.zeros(tokens, int32), numpy.zeros(tokens, int32), numpy.full(tokens, -1, int32)
    for request, first, count in zip(requests, cu_seqlens, counts, strict=False):
        if request.row is None:
            ids[first : first + count] = request.tokens[request.cached : request.cached + count]
    owners = numpy.repeat(range(len(counts)), counts)
    places = numpy.arange(len(owners)) - cu_seqlens[owners] + starts[owners]
    positions[: len(owners)] = places
    slots[: len(owners)] = table[owners, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
    return [ids, cu_seqlens[1:] - 1, table, state_slots(requests, rows), lengths, cu_seqlens, positions, slots]


def prefill_batch(cos_sin: Tensor, table: Tensor, slots: Tensor, lengths: Tensor, *queries: Tensor) -> nn.PagedBatch:
    return nn.PagedBatch(cos_sin, table, lengths, nn.Queries(*queries), slots)
