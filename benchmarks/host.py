"""The host's time per eager call on a tiny tensor, under `inference_mode`."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import torch_ferrum
from benchmarks import timing
from benchmarks.cases.case import close_to, random
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.report import OURS, Ratio, Row

CALLS = 500

# Each op, torch's own, and the shapes of the inputs.
_OPS: dict[str, tuple[Callable, list[tuple[int, ...]]]] = {
    "rms_norm": (lambda x, weight: F.rms_norm(x, (64,), weight, 1e-6), [(1, 64), (64,)]),
    "gelu": (F.gelu, [(1, 64)]),
    "gemm": (F.linear, [(1, 64), (16, 64)]),
}


def jobs(options: Options) -> list[Job]:
    return [Job(f"host-time/{op}", functools.partial(_measure, op, options)) for op in _OPS]


@torch.inference_mode()
def _measure(op: str, options: Options, row: Row) -> None:
    device, ours, (aten, shapes) = options.device, getattr(torch_ferrum, op), _OPS[op]
    inputs = [random(device, torch.bfloat16, *shape) for shape in shapes]
    close_to(aten)(*inputs)(ours(*inputs))
    calls = {
        OURS: functools.partial(ours, *inputs),
        "aten": functools.partial(aten, *inputs),
        "torch.mul": functools.partial(torch.mul, inputs[0], inputs[0]),
    }

    def microseconds(call: timing.Run) -> float:
        def loop() -> None:
            for _ in range(CALLS):
                call()

        return timing.wall_seconds(loop, device) / CALLS * 1e6

    clocks = {who: functools.partial(microseconds, call) for who, call in calls.items()}
    row.unit, row.figures = "us", timing.in_turn(clocks, options.rounds)
    yardstick, limit = ("aten", 1.7) if device.type == "cuda" else ("torch.mul", 5)
    row.ratios.append(
        Ratio(f"time over {yardstick}'s", row.figures[OURS] / row.figures[yardstick], limit, at_most=True)
    )
