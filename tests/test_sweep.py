"""The sweep covers what it says, and refuses wrong outputs. Nothing here judges a time."""

import dataclasses
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import sweep
from benchmarks.cases.case import WrongOutput, calling
from benchmarks.options import Options
from benchmarks.report import OURS, Row
from benchmarks.sweep import calls, ops
from benchmarks.sweep.variants import Variant, variants
from torch_ferrum.ops.registry import OPS

CPU = torch.device("cpu")


@pytest.mark.parametrize("strength", [1, 2, 3])
def test_variants_hold_every_combination(strength):
    for seed, traits in itertools.product(range(9), itertools.combinations(("dtype", "size", "layout"), strength)):
        found = {tuple(getattr(variant, trait) for trait in traits) for variant in variants(CPU, seed, strength)}
        assert len(found) == 3**strength


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_op_has_rows_with_distinct_names(kind, tmp_path):
    names = [entry.name for entry in sweep.entries(Options(torch.device(kind)), 0, True, tmp_path)]
    assert len(set(names)) == len(names)
    swept = {name.split("/")[1].partition("-")[0] for name in names if name.startswith("ops/")}
    assert swept == {op.name for op in OPS.values()}


@pytest.mark.parametrize(("layout", "strides"), [("dense", (3, 1)), ("transposed", (1, 2)), ("sliced", (19, 1))])
def test_a_layout_keeps_the_values(layout, strides):
    x = torch.randn(2, 3)
    laid_out = Variant(CPU, 0, x.dtype, "tiny", layout).lay_out(x)
    assert torch.equal(laid_out, x)
    assert laid_out.stride() == strides


@torch.no_grad()
def test_each_call_agrees_with_its_peer():
    entries = [entry for entry in calls.entries(Options(CPU), 0, True) if entry.name.endswith("fp32-tiny-transposed")]
    assert {len(entry.build()) for entry in entries} == {2}


def test_a_wrong_output_is_never_timed():
    variant = Variant(CPU, 0, torch.float32, "tiny", "dense")
    gelu = next(case for case in ops.cases(variant) if case.name == "gelu")
    with pytest.raises(WrongOutput, match=OURS):
        calls._build(dataclasses.replace(gelu, ours=calling(torch.relu)), variant, captured=True)


def test_the_ratio_is_that_of_the_best_times_and_the_overhead_raises_its_bound():
    entry = next(calls.entries(Options(CPU), 0, False))
    row = entry.judge(Row("", figures={OURS: 30, "torch": 40}), earlier=Row("", figures={OURS: 90, "torch": 10}))
    assert (row.ratios[0].value, row.ratios[0].target) == (3, 1.5)


def test_the_command_with_several_workers(tmp_path):
    arguments = f"sweep --device=cpu --seed=1 --rounds=1 --workers=2 --json={tmp_path}/rows --only /gelu/.*tiny"
    command = [sys.executable, "-m", "benchmarks", *arguments.split()]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The worst of 6 rows, with seed 1" in done.stdout
    rows = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert len({row["name"] for row in rows if row["ratios"]}) == 6
