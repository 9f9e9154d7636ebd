"""The indexer of block-sparse attention."""

from typing import Any

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def indexer_append(*arguments: Any) -> Launch:
    *tensors, eps = arguments
    return native.launch("indexer_append", *tensors, float(eps))


def indexer_select(picked: Spec, lengths: Spec, q: Spec, *others: Any) -> Launch:
    return native.launch("indexer_select", picked, lengths, q, *others, dtype=q.dtype)
