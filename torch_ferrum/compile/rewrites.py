"""The pass that Inductor runs on each aten graph, before its own."""

import collections
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph

from torch_ferrum.compile import attention, conv, gemm, lookalikes, norm
from torch_ferrum.compile.judge import Judge
from torch_ferrum.inductor_internals import CustomGraphPass, hash_of_files, is_erased
from torch_ferrum.ops.inductor import protect_writes

applied: collections.Counter[str] = collections.Counter()
"""Rewrites made in this process, by kind. A graph from Inductor's cache adds none."""


@functools.cache
def _sources_digest() -> bytes:
    package = Path(__file__).parent.parent
    files = (file for pattern in ("compile/*.py", "ops/**/*.py", "*/advantage.py") for file in package.glob(pattern))
    return hash_of_files(tuple(sorted(map(str, files))))


class Rewrites(CustomGraphPass):
    def __init__(self, judge: Judge, earlier: Sequence[Callable[[Graph], object]]) -> None:
        """`earlier` are the user's own passes."""
        self._judge, self._earlier = judge, earlier

    def __call__(self, graph: Graph) -> None:
        for other in self._earlier:
            other(graph)
        for kind in (attention, conv, gemm, norm):
            # Going backwards meets the last node of a norm first.
            for node in list(reversed(graph.nodes) if kind is norm else graph.nodes):
                if not is_erased(node) and kind.rewrite(node, self._judge):
                    applied[kind.__name__.rpartition(".")[2]] += 1
        lookalikes.hide(graph)
        gemm.promise_constant_weights(graph)
        protect_writes(graph)

    def uuid(self) -> Any:
        """Part of Inductor's cache key. None turns the cache off."""
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._earlier]
        return None if None in others else (_sources_digest(), self._judge.always, *others)
