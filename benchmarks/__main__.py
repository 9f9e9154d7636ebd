"""Times torch_ferrum beside its peers and the machine's ceilings, and says which targets are met."""

import argparse
import json
import math
import os
import random
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks import (
    accelerated,
    ceilings,
    chart,
    compiled,
    engines,
    features,
    growth,
    host,
    hybrids,
    invariance,
    isolation,
    kernels,
    latency,
    models,
    quantized,
    random_gguf,
    random_safetensors,
    rounding,
    scaling,
    server,
    shortcuts,
    startup,
    sweep,
)
from benchmarks.cases import gemm
from benchmarks.engines.fleet import Fleet
from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.peers.llama_cpp import LlamaBench
from benchmarks.report import Report
from benchmarks.shapes import SHAPES

_MODEL_HELP = f"a Hub name, a folder, or random weights in the shape of {', '.join(SHAPES)}"
_GGUF_HELP = f"a GGUF file, or SHAPE:TYPE for random weights of type {', '.join(random_gguf.TYPES)}"


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--device", type=torch.device, help="cpu, cuda or mps (default: cuda if present, else cpu)")
    add("--only", nargs="+", default=[], type=re.compile, metavar="REGEX", help="the rows whose names have a match")
    add("--skip", nargs="+", default=[], type=re.compile, metavar="REGEX", help="the rows to leave out")
    add("--peers", nargs="*", type=re.compile, metavar="REGEX", help="full matches of PEER or PEER@ROW (default: all)")
    add("--rounds", type=int, help="the most timings of each contender (default: 7; 3 for whole models and scaling)")
    add("--prepare", action="store_true", help="only fill the compilers' caches on disk and save checkpoints")
    add("--tuned", action="store_true", help="use saved tuning results (default: the built-in choices)")
    add("--timeout", type=float, default=900, help="seconds after which a row is given up (default: 900)")
    add("--json", type=Path, metavar="FILE", help="also append each row to this file, as a line of JSON")
    add("--list", action="store_true", help="print the names of the rows and run nothing")

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {}
    whole_models = (models, quantized, rounding, engines, latency, features, server, shortcuts, hybrids, invariance)
    for module in (ceilings, kernels, *whole_models, compiled, accelerated, startup, scaling, growth, sweep):
        name, summary = module.__name__.rpartition(".")[2], str(module.__doc__).partition("\n")[0]
        parsers[name] = commands.add_parser(name, parents=[shared], help=summary, description=module.__doc__)
    commands.add_parser("chart", help=chart.__doc__, description=chart.__doc__)
    parsers["kernels"].add_argument("--candidates", action="store_true", help="also time each of an op's candidates")
    for name, model_help in (("models", _MODEL_HELP), ("quantized", _GGUF_HELP)):
        add = parsers[name].add_argument
        add("--model", nargs="+", default=[], help=model_help)
        add("--tokens", nargs=2, type=int, default=(128, 128), metavar=("PROMPT", "NEW"), help="default: 128 128")
        add(
            "--llama-bench",
            type=Path,
            help="of llama.cpp, beside its other programs, or of ik_llama.cpp",
        )
    parsers["models"].add_argument("--gguf", type=Path, help="the same model with 16-bit weights, for llama.cpp")
    parsers["quantized"].add_argument("--text", type=Path, help="2,048 tokens or more, on which to measure divergence")
    add = parsers["rounding"].add_argument
    add("--model", default=shortcuts.MODEL, help="a trained model in floats (default: %(default)s)")
    add("--files", nargs="+", default=[], type=Path, help="the same model, as llama-quantize wrote it")
    add("--text", type=Path, required=True, help="1,024 tokens or more")
    add = parsers["engines"].add_argument
    add(
        "--model",
        nargs="+",
        default=[],
        help=f"{random_safetensors.NAMING} (default: {' '.join(engines.GPU_MODELS)})",
    )
    add("--batch-invariant", action="store_true", help="also time each engine in its batch-invariant mode")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="further arguments of ferrum's LLM")
    for name in ("latency", "features", "server"):
        parsers[name].add_argument("--model", nargs="+", default=[], choices=SHAPES, help="shapes, with random weights")
    add = parsers["features"].add_argument
    add("--tokenizer", default=shortcuts.MODEL, help="a byte-level BPE, resized to the model (default: %(default)s)")
    add = parsers["shortcuts"].add_argument
    add("--model", default=shortcuts.MODEL, help="a trained chat model (default: %(default)s)")
    add("--draft-model", help="draft with this model (default: by prompt lookup)")
    add("--shape", choices=SHAPES, help="of the forced rows (default: llama-8b on a GPU, else smollm2-360m)")
    add = parsers["invariance"].add_argument
    add("--model", default=invariance.MODEL, help="a trained chat model (default: %(default)s)")
    add("--samples", type=int, default=1000, help="of the one prompt (default: 1000)")
    add("--shape", choices=SHAPES, help="whose layer is profiled (default: llama-8b on a GPU, else smollm2-360m)")
    add = parsers["hybrids"].add_argument
    add("--model", nargs="+", default=[], choices=hybrids.MODELS, help="default: qwen3.5-27b on a GPU")
    add("--layers", type=int, help="fewer than the shape has, in fours")
    add = parsers["compiled"].add_argument
    add("--dtype", choices=ceilings.DTYPES, default="bfloat16", help="default: bfloat16")
    add("--batch", type=int, default=1, help="default: 1")
    parsers["startup"].add_argument("--model", help=_MODEL_HELP)
    for name in ("engines", "startup"):
        parsers[name].add_argument("--checkpoints", type=Path, help="a folder that keeps the random checkpoints")
    add = parsers["sweep"].add_argument
    add(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        help="picks values, sizes and variants (default: a new one)",
    )
    add("--full", action="store_true", help="more combinations of dtype, size and layout: for an op, all of them")
    add("--seconds", type=float, default=math.inf, help="leave out the rows that do not fit in this time")
    add("--workers", type=int, help="processes that compile side by side (default: one per core for a GPU, else 1)")
    return parser


def _jobs(args: argparse.Namespace, options: Options, scratch: Path) -> Iterable[Job]:
    if args.command == "kernels":
        found = kernels.jobs(options, args.candidates)  # it applies the filters itself, to compile only what is wanted
        return found + [job for job in host.jobs(options) if options.wants(job.name) and not options.prepare]
    if args.command == "engines":  # an engine that hangs is given up before the row is, which spares the others
        fleet = Fleet(options.device, args.checkpoints or scratch, args.settings, args.timeout / 2)
        return engines.jobs(options, args.model, fleet, args.batch_invariant)
    every: Iterable[Job]
    if args.command == "models":
        every = models.jobs(options, args.model, args.tokens, args.gguf and LlamaBench(args.llama_bench, args.gguf))
    elif args.command == "compiled":
        every = compiled.jobs(options, ceilings.DTYPES[args.dtype], args.batch)
    elif args.command == "accelerated":
        every = accelerated.jobs(options)
    elif args.command == "quantized":
        every = quantized.jobs(options, args.model, args.tokens, args.llama_bench, args.text, scratch)
    elif args.command == "rounding":
        every = rounding.jobs(options, args.model, args.files, args.text)
    elif args.command == "shortcuts":
        every = shortcuts.jobs(options, args.model, args.draft_model, args.shape)
    elif args.command == "invariance":
        every = invariance.jobs(options, args.model, args.samples, args.shape)
    elif args.command == "hybrids":
        every = hybrids.jobs(options, args.model, args.layers)
    elif args.command == "server":
        every = server.jobs(options, args.model)
    elif args.command == "latency":
        every = latency.jobs(options, args.model)
    elif args.command == "features":
        every = features.jobs(options, args.model, args.tokenizer)
    elif args.command == "growth":
        every = growth.jobs(options)
    elif args.command == "startup":
        every = startup.jobs(options, args.model, args.checkpoints or scratch, scratch)
    else:
        every = scaling.jobs(options) if args.command == "scaling" else ceilings.jobs(options.device)
    return [job for job in every if options.wants(job.name) or job.name == "startup/checkpoint"]


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.command == "chart":
        chart.draw()
        return 0
    if "gguf" in args and (bool(args.llama_bench) != bool(args.gguf) or (args.gguf and len(args.model) != 1)):
        parser.error("--llama-bench and --gguf go together, with exactly one --model")
    if "tokens" in args and (args.tokens[0] < 1 or args.tokens[1] < 2):
        parser.error("--tokens needs at least 1 prompt token and 2 new ones")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # Unlike `is_available`, counting devices does not start CUDA, which a forked worker could not then use.
    device = args.device or torch.device("cuda" if args.command != "scaling" and torch.cuda.device_count() else "cpu")
    if args.command == "scaling" and device.type != "cpu":
        parser.error("scaling is for the CPU")
    if args.command == "sweep" and (device.type == "mps" or args.prepare or args.peers is not None):
        parser.error("sweep is for the CPU and CUDA, and takes neither --prepare nor --peers")
    if args.command == "engines" and device.type == "mps":
        parser.error("engines is for the CPU and CUDA")
    device = torch.device("cuda", device.index or 0) if device.type == "cuda" else device
    rounds = args.rounds or (3 if args.command in ("models", "quantized", "engines", "server", "scaling") else 7)
    options = Options(device, rounds, args.only, args.skip, args.peers, args.prepare)

    with tempfile.TemporaryDirectory() as scratch:
        if not args.tuned:
            os.environ["FERRUM_CACHE_DIR"] = scratch
        entries = sweep.entries(options, args.seed, args.full, Path(scratch)) if args.command == "sweep" else None
        try:
            jobs = list(_jobs(args, options, Path(scratch)) if entries is None else (entry.job for entry in entries))
        except ValueError as error:
            parser.error(str(error))
        if not jobs:
            parser.error("no row matches; --list without filters shows them all")
        if args.list:
            print(*(job.name for job in jobs), sep="\n")
            return 0
        if device.type == "mps" and not torch.mps.is_available():
            parser.error("torch sees no MPS device")
        report = Report(args.json)
        if entries:
            return sweep.run(entries, report, args.workers, args.seconds, args.timeout)
        for row in isolation.run([ceilings.machine_job(device), *jobs], device, args.timeout):
            report.add(row.without_targets() if device.type == "mps" else row)
    return report.finish(gemm.MEAN_TARGETS.get(device.type, {}))


if __name__ == "__main__":
    sys.exit(main())
