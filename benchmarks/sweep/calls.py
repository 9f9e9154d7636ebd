"""The rows for single calls: ops, eager and captured, and `nn` modules."""

import functools
from collections.abc import Iterator

import torch_ferrum
from benchmarks import timing
from benchmarks.cases.case import Case, WrongOutput
from benchmarks.options import Options
from benchmarks.report import OURS
from benchmarks.sweep import modules, ops
from benchmarks.sweep.entry import Calls, Entry
from benchmarks.sweep.variants import Variant, variants


def entries(options: Options, seed: int, full: bool) -> Iterator[Entry]:
    for variant in variants(options.device, seed, strength=2 + full):
        for interface, source in (("ops", ops), ("capture", ops), ("nn", modules)):
            for case in source.cases(variant):
                build = functools.partial(_build, case, variant, captured=interface == "capture")
                eager_ops = 0 if interface == "capture" else 2 if case.name == "GatedMLP" else 1
                group = f"{case.name} {variant.dtype}"
                yield Entry(f"{interface}/{case.name}", variant, build, options.rounds, group, eager_ops)


def _build(case: Case, variant: Variant, captured: bool) -> Calls:
    inputs, device, calls = case.make(), variant.device, {}
    check = case.checker(*inputs)
    for who, contender in {OURS: case.ours, **case.peers}.items():
        call = contender(*map(variant.lay_out, inputs))
        try:
            check(torch_ferrum.capture(call, device=device).replay() if captured and who == OURS else call())
        except WrongOutput as error:
            raise WrongOutput(f"{who}: {error}") from None
        # Plain PyTorch has graphs only on a GPU.
        calls[who] = _repeated(call, variant, who == OURS or device.type == "cuda") if captured else call
    return calls


def _repeated(call: timing.Run, variant: Variant, recorded: bool) -> timing.Run:
    """Short calls are timed eight at once, which spreads the cost of starting a replay."""
    count = 1 if variant.size == "tenfold" else variant.pick(8, 1, 8)

    def call_all() -> None:
        for _ in range(count):
            call()

    graph = torch_ferrum.capture(call_all, device=variant.device) if recorded else None
    # Naming `call_all` here also keeps alive the tensors that the graph reads.
    return lambda: graph.replay() if graph else call_all()
