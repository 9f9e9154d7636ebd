"""Find and save the fastest right kernels for a model on this machine."""

import argparse
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from torch_ferrum import tuning
from torch_ferrum.cli.model import add_model_arguments, load_model
from torch_ferrum.launch import Candidates
from torch_ferrum.ops.capture import compile_ahead

if TYPE_CHECKING:
    from torch_ferrum.runner import LLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--budget",
        type=_seconds,
        default=tuning.DEFAULT_BUDGET,
        metavar="SECONDS",
        help="stop tuning after this long; the next run carries on (default: %(default)g)",
    )
    parser.add_argument("--retune", action="store_true", help="also tune the problems that have a saved result")


def run(args: argparse.Namespace) -> int:
    llm = load_model(args)
    total = _count_problems(llm)
    if not total:
        print(f"Nothing to tune: on {llm.device}, each op of this model has one way to run.")
        return 0
    with (
        tqdm(total=total, unit="problem", leave=False, disable=None) as bar,
        logging_redirect_tqdm(),
        tuning.enabled(args.budget, args.retune, lambda result: bar.update()) as results,
    ):
        try:
            llm.warm_up()
        finally:  # each result is saved as it comes, so it is worth showing after Ctrl-C too
            bar.close()
            _print_table(results)
    print(f"Tuned {len(results)} of {total} problems. Results are kept in {tuning.results_file()}.")
    if len(results) < total:
        print("The others have a saved result (see --retune), or a warning above says why they were left.")
    return 0


def _count_problems(llm: "LLM") -> int:
    """Runs no kernel, but compiles the default ones side by side."""
    problems = set()

    def note(op: str, candidates: Candidates) -> str:
        if len(candidates.options) > 1:
            problems.add((op, candidates.problem))
        return candidates.default

    with tuning.forced(note), compile_ahead(llm.device):
        llm.warm_up()
    return len(problems)


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text}")
    return float(text)


def _print_table(results: Sequence[tuning.TunedProblem]) -> None:
    if not results:
        return
    rows, gains = [("op", "problem", "default", "before us", "choice", "after us", "gain")], []
    for op, problem, default, choice, seconds, _ in results:
        before, gain = "dropped", "-"
        if default in seconds:
            gains.append(seconds[default] / seconds[choice])
            before, gain = f"{seconds[default] * 1e6:.1f}", f"{gains[-1]:.2f}x"
        rows.append((op, problem, default, before, choice, f"{seconds[choice] * 1e6:.1f}", gain))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<><>>", widths, strict=True)))
    if gains:
        print(f"Geometric mean gain: {statistics.geometric_mean(gains):.2f}x")
