"""Runs jobs in a worker process, so that a crash, a hang or a broken GPU context costs one row and no more.

The worker is forked, which spares a second import of torch. So the parent must never compute or start CUDA.
"""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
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


def run(jobs: Sequence[Job], device: torch.device, timeout: float) -> Iterator[Row]:
    """Yields one row for each job."""
    if device.type == "mps":  # macOS does not let a forked process use its frameworks
        yield from (_row(job, device) for job in jobs)
        return
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(jobs[done:], device, sender))
        worker.start()
        sender.close()
        try:
            healthy = True
            while healthy and done < len(jobs):
                row, healthy = _receive(receiver, jobs[done].name, timeout)
                done += 1
                yield row
        finally:
            worker.kill()
            worker.join()


def _receive(receiver: Connection, name: str, timeout: float) -> tuple[Row, bool]:
    if not receiver.poll(timeout):
        return Row(name, errors={"row": f"no result within {timeout:g} s"}), False
    try:
        return receiver.recv()
    except EOFError:
        return Row(name, errors={"row": "the process died"}), False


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


def _work(jobs: Sequence[Job], device: torch.device, sender: Connection) -> None:
    for job in jobs:
        row, healthy = _row(job, device), False
        with attempt(row, "device"):
            healthy = not row.errors or bool(torch.rand(1, device=device) < 1)
        sender.send((row, healthy))
        if not healthy:
            return
