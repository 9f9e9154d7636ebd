"""Starts the engines. One takes minutes to load, so all that fit on the device load at once."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.engines import ours
from benchmarks.engines.remote import Remote
from benchmarks.engines.workloads import Requests
from benchmarks.isolation import attempt
from benchmarks.random_safetensors import DTYPE, Checkpoint
from benchmarks.report import OURS, Row

CACHE_TOKENS = 100_000
STATE_SLOTS = 280
"""For recurrent layers: a full batch, and the padding of vLLM's pages."""
ENGINE_BYTES = 4 * 10**9
"""An engine's context, graphs and activations."""
SPARE_BYTES = 12 * 10**9
"""For the logits that check a long prompt."""


class Fleet:
    """The models must be asked for in the order in which they were added. Those before are then closed."""

    def __init__(self, device: torch.device, folder: Path, settings: dict[str, Any], timeout: float) -> None:
        self.device, self.settings = device, settings
        self._folder, self._timeout = folder, timeout
        self._contenders: dict[Checkpoint, dict[str, object]] = {}
        self._running: dict[Checkpoint, dict[str, Remote]] = {}
        self._loading: dict[Checkpoint, Row] = {}

    def add(self, checkpoint: Checkpoint, peers: Mapping[str, object]) -> None:
        self._contenders[checkpoint] = {OURS: ours.Engine(self.device, self.settings), **peers}

    def engines(self, checkpoint: Checkpoint) -> dict[str, Remote]:
        """Those that could load the model."""
        order = list(self._contenders)
        for earlier in order[: order.index(checkpoint)]:
            for engine in self._running.pop(earlier, {}).values():
                engine.close()
        if checkpoint not in self._running:
            self._load(self._as_many_as_fit(order[order.index(checkpoint) :]))
        return self._running[checkpoint]

    def report_loading(self, checkpoint: Checkpoint, row: Row) -> None:
        self.engines(checkpoint)
        loading = self._loading[checkpoint]
        row.unit, row.figures, row.notes = "s to the first token", loading.figures, loading.notes
        row.errors |= loading.errors

    def _as_many_as_fit(self, waiting: list[Checkpoint]) -> list[Checkpoint]:
        # Not the free memory, which the driver is slow to get back from closed engines.
        room = torch.cuda.mem_get_info(self.device)[1] - SPARE_BYTES if self.device.type == "cuda" else math.inf
        for count, checkpoint in enumerate(waiting):
            each = checkpoint.weight_bytes + _cache_bytes(checkpoint) + ENGINE_BYTES
            room -= len(self._contenders[checkpoint]) * each
            if room < 0:
                return waiting[: max(count, 1)]
        return waiting

    def _load(self, wave: list[Checkpoint]) -> None:
        """The engines import their libraries while the files are written."""
        self._folder.mkdir(parents=True, exist_ok=True)
        started, writers = {}, {}
        for checkpoint in wave:
            self._loading[checkpoint] = Row(checkpoint.name, notes=[f"models loading at once: {len(wave)}"])
            writers[checkpoint] = self._start(checkpoint, checkpoint, "writer")
            writers[checkpoint].send("write", self._folder / checkpoint.stem, self.device)
            for who, contender in self._contenders[checkpoint].items():
                started[checkpoint, who] = self._start(contender, checkpoint, who)
                started[checkpoint, who].send("import_library")
        for checkpoint, writer in writers.items():
            with attempt(self._loading[checkpoint], "writer"), contextlib.closing(writer):
                writer.receive()
            for who in self._contenders[checkpoint]:
                started[checkpoint, who].send(
                    "load", self._folder / checkpoint.stem, CACHE_TOKENS, _cache_bytes(checkpoint)
                )
                started[checkpoint, who].send("generate", Requests([[10] * 40], [1], 0))
        self._running = {checkpoint: {} for checkpoint in wave}
        for (checkpoint, who), engine in started.items():
            with attempt(row := self._loading[checkpoint], who):
                row.figures[who] = sum(engine.receive()[1] for _ in ("import_library", "load", "generate"))
                self._running[checkpoint][who] = engine
            if who in row.errors:
                engine.close()

    def _start(self, subject: object, checkpoint: Checkpoint, who: str) -> Remote:
        return Remote(subject, self._folder / f"{checkpoint.stem}.{who}.log", self._timeout)


def _cache_bytes(checkpoint: Checkpoint) -> int:
    states = STATE_SLOTS * checkpoint.shape.state_bytes
    return CACHE_TOKENS * checkpoint.shape.cached_per_token * DTYPE.itemsize + states
