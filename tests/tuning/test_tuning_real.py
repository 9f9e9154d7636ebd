"""The tuner and its command on the back ends' own candidates."""

import itertools
import re

import pytest
import torch

import torch_ferrum as ferrum
from benchmarks.shapes import SHAPES
from torch_ferrum import cli, tuning
from torch_ferrum.launch import Candidates, skip
from torch_ferrum.ops import backends
from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing import CASES


@pytest.fixture(autouse=True)
def _own_file_and_no_flush(device, monkeypatch, tmp_path):
    monkeypatch.setenv("FERRUM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends.module(device, "runtime.device"), "cache_bytes", lambda device: 64)
    yield
    tuning.forget_choices()


@pytest.mark.parametrize(("rows", "dtype"), [(3, torch.bfloat16), (150, torch.float16), (20, torch.float32)])
def test_every_gemm_candidate_is_proved(device, rows, dtype):
    torch.manual_seed(0)
    x, weight, norm = (torch.randn(shape).to(device, dtype) for shape in [(rows, 256), (128, 256), (256,)])

    def call():
        return ferrum.gemm(x, weight / 32, activation="silu", gated=True, norm_weight=norm)

    untuned, (offer,) = call(), tuning.offered(call)
    with tuning.enabled() as results:
        first = call()
    assert [(result.dropped, set(result.seconds)) for result in results] == [({}, set(offer.options))]
    assert torch.equal(first, call())
    assert tuning.equivalent(untuned, first)


def test_the_command_tunes_a_model_once(device, monkeypatch, capsys, caplog):
    llm = ferrum.LLM.from_config(SHAPES["tiny"].config(), device, torch.float32, max_batch=1, chunk_tokens=2)
    before = llm.generate([[5, 9, 2]], 6, ignore_eos=True)[0].token_ids
    monkeypatch.setattr("torch_ferrum.cli.tune.load_model", lambda args: llm)
    assert cli.main(["tune"]) == 0
    assert re.search(r"before us.*\n(?s:.*)Tuned ([1-9]\d*) of \1 problems", capsys.readouterr().out)
    assert not caplog.text
    assert cli.main(["tune"]) == 0
    assert "Tuned 0 of" in capsys.readouterr().out
    assert llm.generate([[5, 9, 2]], 6, ignore_eos=True)[0].token_ids == before


@pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_on_every_op_a_right_kernel_passes_and_an_idle_one_does_not(device, monkeypatch, op):
    family, name = backends.module(device, OPS[op].family), OPS[op].name
    planner, problems = getattr(family, name, OPS[op].composite), itertools.count()

    def offering(*specs):
        plan = planner(*specs)
        launch = plan.options[plan.default]() if isinstance(plan, Candidates) else plan
        options = {"trusted": lambda: launch, "same": lambda: launch, "idle": lambda: skip}
        return Candidates(str(next(problems)), options, "trusted", "trusted")

    monkeypatch.setattr(family, name, offering, raising=False)
    monkeypatch.setattr("torch_ferrum.tuning.search.MAX_ROUNDS", 1)
    with tuning.enabled() as results:
        for case in CASES:
            if case.op == op:
                case.function(**case.arguments(case.dtypes[-1]))
    assert results
    assert {tuple(result.dropped) for result in results} == {("idle",)}
