"""What the tests of the ops share."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import metal_emulator
import pytest
import torch

from torch_ferrum.csrc.repack import repack
from torch_ferrum.testing import BACKENDS, CASES, Draw, builtin, check
from torch_ferrum.testing.accuracy import differing
from torch_ferrum.testing.cases.conv import convolved
from torch_ferrum.testing.guards import GuardedArguments
from torch_ferrum.testing.runs import outcome

SAMPLES = {case.op: case for case in reversed(CASES)}
"""Each op's first case: small, and with every tensor argument."""
MUTATING = [op for op, case in SAMPLES.items() if case.mutates]
MANY = 66_000
"""More than CUDA allows on the second and third axis of a grid."""

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
each_op = pytest.mark.parametrize("op", SAMPLES)
_TRITON = "cuda" if torch.cuda.is_available() else "interpreter"
_BACKENDS = [BACKENDS["cpu"], BACKENDS[_TRITON], metal_emulator.BACKEND]
each_backend = pytest.mark.parametrize("backend", _BACKENDS, ids=lambda each: each.name)


def _dtypes(case, backend):
    """The slow interpreter runs each case in one dtype, and the samples in two.

    In CI, the Metal emulator runs the samples in every dtype, and the other cases take the dtypes in turn.
    """
    if backend.name == "interpreter":
        wanted = (torch.float16, torch.float32) if case is SAMPLES[case.op] else (torch.float16,)
        return [dtype for dtype in case.dtypes if dtype in wanted]
    if backend is metal_emulator.BACKEND and case is not SAMPLES[case.op] and os.environ.get("CI"):
        return [case.dtypes[CASES.index(case) % len(case.dtypes)]]
    return case.dtypes


def each_case(*ops):
    """Parametrizes over the kit's cases."""
    runs = [
        pytest.param(case, backend, dtype, id=f"{case.op}-{case.name}-{backend.name}-{str(dtype)[6:]}")
        for case in CASES
        if case.op in ops
        for backend in _BACKENDS
        for dtype in _dtypes(case, backend)
    ]
    return pytest.mark.parametrize(("case", "backend", "dtype"), runs)


def prove(case, backend, dtype=torch.float16):
    result = check(case, backend, dtype)
    if result.status == "not run":
        pytest.skip(result.reason)
    assert result.status == "passed", str(result)


def named(op, name):
    (case,) = (case for case in CASES if (case.op, case.name) == (op, name))
    return case


WITH_WORKSPACES = [
    named("gemm", "long K, 7 rows"),
    named("gemm", "norm and gate, 512 rows"),
    named("gemm.out", "into every other column"),
    named("gemm.out", "into x"),
    named("copy_slice", "overlap, large"),
    named("flash_attention", "decode, long context"),
    named("paged_attention", "decode, long context"),
    named("decode_attention", "long context"),
    named("mixture_of_experts", "one busy expert"),
    named("argmax", "one row of 128,256"),
    named("sample", "every setting among 50,257"),
]
"""Cases that need scratch memory on some back end."""

DEPTHWISE = [
    builtin(
        "conv", f"a filter for each of {shape[1]} channels", convolved, shape, shape[1], taps, groups=shape[1], **steps
    )
    for shape, taps, steps in [
        ((2, 152, 70), (4,), {"padding": [3], "activation": "silu"}),
        ((1, 83, 9, 6), (3, 5), {"stride": [2, 1], "padding": [4, 2], "dilation": [1, 2]}),
        ((2, 8, 4, 5, 6), (2, 3, 2), {"padding": [1], "dilation": [2, 1, 3]}),
    ]
]
"""The CPU has a kernel for these alone."""


def with_tensors(case, change):
    """The case with `change(name, tensor)` in place of each tensor."""

    def build(draw):
        return {name: change(name, x) if torch.is_tensor(x) else x for name, x in case.build(draw).items()}

    return dataclasses.replace(case, build=build)


def on(device, arguments):
    return GuardedArguments(arguments, device).values


def inputs(case, device, dtype=torch.float16, seed=0):
    """Ordinary tensors, with zeros in place of the NaN that marks unused memory."""
    plain = with_tensors(case, lambda name, tensor: tensor.nan_to_num().to(device))
    return plain.arguments(dtype, seed)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def run(case, arguments):
    return outcome(case, case.function(**arguments), arguments)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].shape == expected[name].shape, name
        assert not differing(actual[name].cpu(), expected[name].cpu()).any(), name


def assert_near(actual, expected, message=None):
    """For float16 results of two kernels that may sum in different orders."""
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3, equal_nan=True, check_device=False, msg=message)


def run_with_bad_index(case, backend, arguments):
    """The outcome, or None on the CPU, which must raise. Nothing outside the arguments may be written."""
    guarded, results = GuardedArguments(arguments, backend.device), None
    refusal = pytest.raises(IndexError, match=case.op) if backend.name == "cpu" else contextlib.nullcontext()
    with backend.active(), refusal:
        results = run(case, guarded.values)
    assert not list(guarded.damage([name for name in case.mutates if name in arguments]))
    return results


def assert_repacks(kind):
    """No byte is the top of a NaN scale, whose other bits torch's negation need not keep."""
    data = Draw(torch.float32).integers(37, 3 * kind.block_bytes, high=256, dtype=torch.uint8)
    data[data & 0x7C == 0x7C] ^= 4
    assert torch.equal(repack(kind, data), kind.read(data).pack())


def run_python(code, **environment):
    """Runs `code` in a new process that can import the package and the test modules. Returns what it printed."""
    support = Path(__file__).parent
    path = os.pathsep.join([str(support), str(support.parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
