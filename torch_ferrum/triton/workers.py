"""Fills Triton's cache from several processes. Threads gain little, as most of a compilation holds Python's lock.

A fresh interpreter forks the workers. Forking this process, which has threads and a CUDA context, could deadlock.
"""

import importlib
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import triton
from triton.experimental import gluon


def _find(module: str, name: str, is_gluon: bool) -> Any:
    found = getattr(importlib.import_module(module), name)
    return found if isinstance(found, triton.JITFunction) else (gluon.jit if is_gluon else triton.jit)(found)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction):
            return _find, (value.fn.__module__, value.fn.__name__, value.is_gluon())
        return NotImplemented


def compile_elsewhere(variants: Sequence[Any], processes: int) -> None:
    """Whatever fails there is still missing afterwards, and fails again where it is needed."""
    _Pickler(work := io.BytesIO()).dump((variants, processes))
    command = [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, input=work.getvalue(), env=environment, capture_output=True, check=False)


_variants: list[Any] = []


def _compile(index: int) -> None:
    _variants[index].compile()


def serve() -> None:
    _variants[:], processes = pickle.load(sys.stdin.buffer)
    _variants[0].is_cached()  # hashes Triton's own files once for all workers
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for index in range(len(_variants)):
            pool.submit(_compile, index)
