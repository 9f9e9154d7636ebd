"""Prove the ops on this machine against their float64 references."""

import argparse
import dataclasses
import itertools
import json
import os
from collections import Counter

from tqdm import tqdm

from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing import BACKENDS, CASES, Result, check_all, check_all_invariance
from torch_ferrum.testing.backend import DEVICES

_ROW = "{:<20}{:<13}{:<10}{:>7}{:>8}{:>9}{:>12}{:>10}{:>11}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", nargs="+", choices=BACKENDS, default=DEVICES, help=f"default: {' '.join(DEVICES)}")
    parser.add_argument("--op", nargs="+", choices=OPS, metavar="OP", help=f"default: all of {', '.join(OPS)}")
    parser.add_argument("--case", default="", metavar="TEXT", help="only the cases with this text in their name")
    parser.add_argument("--candidates", action="store_true", help="also every kernel that the tuner may pick")
    parser.add_argument(
        "--batch-invariant", action="store_true", help="in that mode, and that a row has the same bits in any batch"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the inputs (default: 0)")
    parser.add_argument("--json", action="store_true", help="print every result as JSON")


def run(args: argparse.Namespace) -> int:
    if "interpreter" in args.device:
        os.environ["TRITON_INTERPRET"] = "1"
    cases = [case for case in CASES if case.op in (args.op or OPS) and args.case in case.name]
    total = None if args.candidates else len(args.device) * sum(len(case.dtypes) for case in cases)
    checks = (check_all_invariance if args.batch_invariant else check_all)(
        cases, args.device, args.seed, args.candidates
    )
    results = list(tqdm(checks, total=total, unit="case", leave=False, disable=None))
    counts = Counter(result.status for result in results)
    if args.json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        _print_table(results)
        _print_reasons(results)
        print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not run")
    return 0 if counts["passed"] and not counts["failed"] else 1


def _print_table(results: list[Result]) -> None:
    def row_of(result: Result) -> tuple[str, str, str]:
        return result.backend, result.op, result.dtype

    print(_ROW.format("op", "back end", "dtype", "passed", "failed", "not run", "worst NMSE", "its limit", "max error"))
    present = {result.backend for result in results if result.status != "not run"}
    shown = sorted((result for result in results if result.backend in present), key=row_of)
    for (backend, op, dtype), group in itertools.groupby(shown, row_of):
        row = list(group)
        counts = Counter(result.status for result in row)
        worst = max(row, key=lambda result: -1 if result.nmse is None else result.nmse / (result.nmse_limit or 1))
        largest = max((result.max_error for result in row if result.max_error is not None), default=None)
        figures = ("-" if value is None else f"{value:.1e}" for value in (worst.nmse, worst.nmse_limit, largest))
        print(_ROW.format(op, backend, dtype, counts["passed"], counts["failed"], counts["not run"], *figures))


def _print_reasons(results: list[Result]) -> None:
    skipped = Counter((result.backend, result.reason) for result in results if result.status == "not run")
    lines = [f"{count} not run on {backend}: {reason}" for (backend, reason), count in skipped.items()]
    lines += [str(result) for result in results if result.status == "failed"]
    if lines:
        print("", *lines, sep="\n")
