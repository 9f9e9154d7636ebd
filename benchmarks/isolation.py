"""Runs jobs in a worker process, so that a crash, a hang or a broken GPU context costs one row and no more.

The worker is forked, which spares a second import of torch. So the parent must never compute or start CUDA.
"""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.report import Row


class Job(NamedTuple):
    name: str
    run: Callable[[Row], None]
    """Fills in the row. What it has entered is kept if it raises."""


@contextlib.contextmanager
def attempt(row: Row, who: str) -> Iterator[None]:
    """Enters an exception in the row, and goes on."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())
        message = message if len(message) <= 500 else f"{message[:250]} ... {message[-250:]}"
        row.errors[who] = f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


class Worker:
    """A process that runs the jobs it is asked for, one at a time. After a failure, a new one takes its place."""

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        self._jobs, self._device = jobs, device
        self._process: BaseProcess | None = None

    def begin(self, job: Job) -> None:
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self.pipe, other_end = context.Pipe()
            self._process = context.Process(target=_work, args=(self._jobs, self._device, other_end))
            self._process.start()
            other_end.close()
        self._name = job.name
        self.pipe.send(self._jobs.index(job))

    def finish(self, timeout: float) -> Row:
        row, healthy = Row(self._name, errors={"row": f"no result within {timeout:.3g} s"}), False
        try:
            if self.pipe.poll(timeout):
                row, healthy = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            row.errors["row"] = "the process died"
        if not healthy:
            self.close()
        return row

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None


def run(jobs: Sequence[Job], device: torch.device, timeout: float) -> Iterator[Row]:
    """Yields one row for each job."""
    if device.type == "mps":  # macOS does not let a forked process use its frameworks
        yield from (_row(job, device) for job in jobs)
        return
    with contextlib.closing(Worker(jobs, device)) as worker:
        for job in jobs:
            worker.begin(job)
            yield worker.finish(timeout)


@torch.no_grad()
def _row(job: Job, device: torch.device) -> Row:
    row = Row(job.name)
    torch.manual_seed(0)
    with attempt(row, "row"):
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.empty_cache()  # a capture cannot reclaim what earlier rows left cached
        job.run(row)
    return row


def _work(jobs: Sequence[Job], device: torch.device, pipe: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    while parent.sentinel not in wait([pipe, parent.sentinel]):
        row, healthy = _row(jobs[pipe.recv()], device), False
        with attempt(row, "device"):
            healthy = not row.errors or bool(torch.rand(1, device=device) < 1)
        pipe.send((row, healthy))
