"""Import time, time to the first token, and peak memory, each in a fresh process."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.report import OURS, Ratio, Row
from benchmarks.shapes import SHAPES

DEFAULT_MODEL = {"cuda": "llama-8b", "cpu": "smollm2-360m", "mps": "llama-1b"}
_SECONDS_FOR_8B = {"empty": 20, "warm": 8}
_ROOT = Path(__file__).parent.parent


def jobs(options: Options, model: str | None, folder: Path, scratch: Path) -> list[Job]:
    """A checkpoint of random weights is written under `folder` once, and kept."""
    device, model = options.device, model or DEFAULT_MODEL[options.device.type]
    checkpoint = str(folder.absolute() / model) if model in SHAPES else model
    found = [Job("startup/checkpoint", functools.partial(_save, model, Path(checkpoint), device))] * (model in SHAPES)
    if options.prepare:
        return found
    if sys.platform == "linux":  # it counts threads in /proc
        found.append(Job("startup/import", _import))
    for cache in ("empty", "warm") if device.type == "cuda" else ("warm",):
        limit = _SECONDS_FOR_8B[cache] if device.type == "cuda" and model == "llama-8b" else None
        run = functools.partial(_first_token, checkpoint, device, scratch / "triton", limit)
        found.append(Job(f"startup/{cache}-cache", run))
    return found


def read_through(file: Path) -> None:
    with file.open("rb", buffering=0) as stream:
        buffer = bytearray(16 << 20)
        while stream.readinto(buffer):
            pass


def _save(model: str, path: Path, device: torch.device, row: Row) -> None:
    if not path.exists():
        from transformers import AutoModelForCausalLM

        with device:
            weights = AutoModelForCausalLM.from_config(SHAPES[model].config(), dtype=torch.bfloat16)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as draft:
            weights.save_pretrained(Path(draft, model), max_shard_size="5GB")
            Path(draft, model).rename(path)
    for file in path.iterdir():  # into the page cache
        read_through(file)
    row.notes.append(str(path))


def _child(*args: object, **environment: str) -> Any:
    command = [sys.executable, "-m", "benchmarks.first_token", *map(str, args)]
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command, env={**os.environ, **environment, "PYTHONPATH": path}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-480:])
    return json.loads(done.stdout.splitlines()[-1])


def _import(row: Row) -> None:
    seen = _child()
    row.ratios = [
        Ratio("seconds beyond torch's", seen["seconds"], 0.2, at_most=True),
        Ratio("threads started", seen["threads"], 0, at_most=True),
        Ratio("CUDA contexts started", int(seen["contexts"]), 0, at_most=True),
    ]


def _first_token(checkpoint: str, device: torch.device, cache: Path, limit: float | None, row: Row) -> None:
    start = time.time()
    seen = _child(checkpoint, device, TRITON_CACHE_DIR=str(cache))
    row.unit, row.figures = "s after the process began", {step: at - start for step, at in seen["times"].items()}
    row.notes = [f"{seen['kernels']} kernels", f"{OURS} peaks at {seen['peak'] / 2**20:,.0f} MiB", *seen["later"]]
    row.ratios = [
        Ratio("seconds to the first token", row.figures["first token"], limit, at_most=True),
        Ratio("peak memory over the allowance", seen["peak"] / seen["allowance"], 1, at_most=True),
        Ratio("kernels compiled for new lengths and batches", len(seen["later"]), 0, at_most=True),
    ]
