"""Prepares the rows in several processes at once, then times them one at a time, each where it was prepared."""

import collections
import functools
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import wait

import torch

from benchmarks import ceilings
from benchmarks.isolation import Job, Worker, attempt
from benchmarks.report import Row
from benchmarks.sweep.entry import Entry


class Crew:
    def __init__(self, entries: Sequence[Entry], device: torch.device, size: int) -> None:
        groups = collections.defaultdict(list)
        for entry in sorted(entries, key=lambda entry: not entry.is_slow_to_build):
            groups[entry.group].append(entry)
        self.machine = ceilings.machine_job(device)
        self._preparations = [Job(group, functools.partial(_prepare, members)) for group, members in groups.items()]
        jobs = [self.machine, *self._preparations, *(entry.job for entry in entries)]
        self._workers = [Worker(jobs, device) for _ in range(size)]
        self.prepared: dict[str, Worker] = {}
        """By group."""

    def prepare(self, seconds: float) -> Row:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker would start a pool of its own
        start, waiting, idle = time.monotonic(), collections.deque(self._preparations), list(self._workers)
        busy: list[Worker] = []
        while (waiting or busy) and (left := start + seconds - time.monotonic()) > 0:
            while waiting and idle:
                busy.append(idle.pop())
                busy[-1].begin(waiting.popleft())
            ready = wait([worker.pipe for worker in busy], left)
            for worker in [worker for worker in busy if worker.pipe in ready]:
                self.prepared[worker.finish(0).name] = worker
                busy.remove(worker)
                idle.append(worker)
        for worker in busy:  # it would disturb the timings
            worker.close()
        late = [f"unfinished: {job.name}" for job in self._preparations if job.name not in self.prepared]
        return Row("preparation", "s", {"all": time.monotonic() - start}, notes=late)

    def run(self, job: Job, timeout: float, group: str = "") -> Row:
        worker = self.prepared.get(group, self._workers[0])
        worker.begin(job)
        return worker.finish(timeout)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _prepare(entries: Sequence[Entry], row: Row) -> None:
    for entry in entries:
        with attempt(row, entry.name):  # the entry's own row will tell
            entry.prepare()
