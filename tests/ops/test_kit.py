"""The kit itself: it must pass a right op, and catch each planted fault."""

import dataclasses
import itertools
import json
import math
import re

import pytest
import torch
from proving import SAMPLES, named, run_python, tensors_of

from torch_ferrum import tuning
from torch_ferrum.cli import check as check_command
from torch_ferrum.cli import main
from torch_ferrum.launch import Candidates
from torch_ferrum.ops import backends
from torch_ferrum.ops.checks import FLOATS
from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing import CASES, Case, assert_passes, check, check_all

FAULTS = {}


def fault(symptom):
    def register(function):
        FAULTS[function] = symptom
        return function

    return register


def element(tensor, at):
    """Reaches outside the tensor, as a kernel can."""
    return tensor.as_strided((), (), tensor.storage_offset() + at)


def right(x, out):
    out.copy_(x.float().exp())


@fault("unwritten")
def skips_the_last_element(x, out):
    right(x.flatten()[:-1], out.view(-1)[:-1])


@fault("wrote after the output")
def writes_past_the_end(x, out):
    right(x, out)
    element(out, out.numel()).fill_(math.nan)


@fault("wrote before the output")
def writes_before_the_start(x, out):
    right(x, out)
    element(out, -1).zero_()


@fault("wrote after the output or workspace torch.int32 [4]")
def overruns_a_workspace(x, out):
    right(x, out)
    element(torch.zeros(4, dtype=torch.int32, device=x.device), 4).fill_(-1)


@fault("NaN")
def reads_past_the_input(x, out):
    right(x + 0 * element(x, x.numel()), out)


@fault("NaN")
def trusts_a_fresh_workspace(x, out):
    right(x + 0 * torch.empty_like(x), out)


@fault("changed the read-only argument x")
def uses_the_input_as_scratch(x, out):
    right(x, out)
    x.neg_()


@fault("NMSE")
def is_slightly_off_everywhere(x, out):
    out.copy_(x.float().exp() * (1 + max(2 * torch.finfo(x.dtype).eps, 1e-4)))


@fault("not close")
def is_off_in_one_element(x, out):
    right(x, out)
    element(out, 77).add_(max(20 * torch.finfo(x.dtype).eps, 3e-4))


@fault("NMSE")
def writes_zeros(x, out):
    out.zero_()


@fault("differs between two runs")
def is_not_repeatable(x, out, calls=itertools.count()):  # noqa: B008
    right(x, out)
    if next(calls) % 2:
        element(out.view(torch.uint8), 0).bitwise_xor_(1)


@fault("raised ZeroDivisionError")
def raises(x, out):
    return 1 / 0


KERNELS = {function.__name__: function for function in (right, *FAULTS)}


@torch.library.custom_op("ferrum_tests::exp", mutates_args=())
def users_op(x: torch.Tensor, kernel: str) -> torch.Tensor:
    out = torch.empty_like(x)
    KERNELS[kernel](x, out)
    return out


def users_case(kernel):
    def build(draw):
        return {"x": draw.normal(100, 99, std=0.2)}

    return Case("exp", kernel.__name__, lambda x: users_op(x, kernel.__name__), lambda x: x.exp(), build)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_right_op_passes(dtype, device):
    assert_passes(users_case(right), device.type, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kernel", FAULTS)
def test_a_planted_fault_is_caught(kernel, dtype, device):
    result = check(users_case(kernel), device.type, dtype)
    assert result.status == "failed"
    assert FAULTS[kernel] in result.reason


def like(op, function):
    return dataclasses.replace(SAMPLES[op], function=function)


def sums_in_the_narrow_dtype(x, weight):
    total = x.new_zeros(len(x), len(weight))
    for column in range(x.shape[1]):
        total += x[:, column, None] * weight[:, column]
    return total


def rounds_to_tf32(x, weight):
    return x.half().float() @ weight.half().float().T


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (sums_in_the_narrow_dtype, torch.float16),
        (sums_in_the_narrow_dtype, torch.bfloat16),
        (rounds_to_tf32, torch.float32),
    ],
)
def test_lost_precision_is_caught(function, dtype):
    case = dataclasses.replace(named("gemm", "16 x 256 x 512"), function=function)
    assert "NMSE" in check(case, "cpu", dtype).reason


@pytest.mark.parametrize(
    ("case", "symptom"),
    [
        (like("embedding_lookup", lambda table, ids: table[ids].nextafter(torch.tensor(9.0))), "differs in"),
        (like("argmax", lambda logits: logits.argmax(-1).int()), "is torch.int32 [3, 5], expected torch.int64"),
        (like("argmax", lambda logits: logits.argmax(-1, keepdim=True)), "is torch.int64 [3, 5, 1]"),
        (like("gelu", lambda x: None), "gave []"),
        (like("scale_inplace", lambda x, scale: None), "NMSE"),
        (
            like("scale_inplace", lambda x, scale: element(x.mul_(scale), x.numel()).zero_().tolist() or None),
            "outside x",
        ),
        (Case("f", "", lambda x: None, lambda x: None, lambda draw: {"x": draw.normal(3)}), "returned nothing"),
    ],
)
def test_a_wrong_result_is_described(case, symptom):
    with pytest.raises(AssertionError, match=re.escape(symptom)):
        assert_passes(case, "cpu", torch.float32)


@pytest.fixture
def wrong_gelu_candidate(monkeypatch):
    planners = backends.module(torch.device("cpu"), "activation")
    plan = planners.gelu

    def offer(*specs):
        return Candidates(
            "gelu", {"right": lambda: plan(*specs), "idle": lambda: lambda *tensors: None}, "right", "right"
        )

    monkeypatch.setattr(planners, "gelu", offer)
    tuning.forget_choices()
    yield
    tuning.forget_choices()


def test_a_wrong_candidate_inside_one_of_our_ops_is_caught(wrong_gelu_candidate):
    results = list(check_all([SAMPLES["gelu"]], ["cpu"], candidates=True))
    assert {(result.candidate, result.status) for result in results} == {(None, "passed"), ("idle", "failed")}
    assert all("unwritten" in result.reason for result in results if result.candidate)


def test_an_absent_back_end_is_not_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = check(SAMPLES["gelu"], "cuda", torch.float32)
    assert (result.status, result.reason) == ("not run", "torch sees no CUDA device")
    with pytest.raises(AssertionError, match="not run"):
        assert_passes(SAMPLES["gelu"], "cuda", torch.float32)
    assert main(["check", "--device", "cuda", "--op", "gelu"]) == 1


def test_every_op_has_cases_that_use_every_argument():
    assert SAMPLES.keys() == OPS.keys()
    assert len({str(case) for case in CASES}) == len(CASES)
    for name, op in OPS.items():
        used = {key for case in CASES if case.op.partition(".")[0] == op.name for key in case.arguments(torch.float16)}
        assert used >= set(op.names), name
        assert tensors_of(SAMPLES[name].arguments(torch.float16)).keys() == {op.names[at] for at in op.tensors}


def test_inputs_depend_only_on_the_seed():
    first, again, other = (SAMPLES["gelu"].arguments(torch.float32, seed)["x"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_command_prints_a_table(capsys):
    assert main(["check", "--device", "cpu", "--op", "rms_norm", "argmax", "--case", "odd width"]) == 0
    header, *rows, _, total = capsys.readouterr().out.splitlines()
    assert "NMSE" in header and len(rows) == 6
    assert total == "6 passed, 0 failed, 0 not run"


def test_the_command_reports_a_failure(capsys, monkeypatch):
    monkeypatch.setattr(check_command, "CASES", [like("gelu", lambda x: x.relu())])
    assert main(["check", "--device", "cpu", "--json"]) == 1
    assert [(each["op"], each["status"]) for each in json.loads(capsys.readouterr().out)] == [("gelu", "failed")] * 3


def test_the_command_starts_the_interpreter():
    code = "from torch_ferrum.cli import main; main('check --device interpreter --op gelu --case odd'.split())"
    printed = run_python(code, TRITON_INTERPRET="0")
    assert "2 passed, 0 failed, 1 not run" in printed and "computes bfloat16 wrongly" in printed
