"""Runs the op-diff kit's cases with every launch sent to a build under AddressSanitizer and UBSan: `make sanitize`.

The kernels run in a program of their own, so they may be built for another architecture and run under qemu.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
import platform
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from packed_on_cpu import LARGEST_SUMS, PACKED_PRODUCTS, assert_rows_keep_their_bits
from proving import DEPTHWISE, assert_repacks

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.csrc import build
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import ALIGNMENT, Spec
from torch_ferrum.quant import ggml
from torch_ferrum.testing import CASES, Backend, check_all

HERE = Path(__file__).parent
FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
TARGETS = {"neon": "aarch64", "baseline": "x86_64", "avx2": "x86_64", "avx512": "x86_64"}
LARGE = 100_000
"""Elements in a case's arguments."""


def numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def sized(data):
    return numbers(len(data)) + data


def regions_of(tensors):
    """The address ranges that the tensors span, with overlapping ones merged."""
    regions = []
    for start, end in sorted((x.data_ptr(), x.data_ptr() + Spec.of(x).span * x.itemsize) for x in tensors):
        if regions and start < regions[-1].stop:
            start, end = regions[-1].start, max(regions.pop().stop, end)
        regions.append(range(start, end))
    return regions


class Driver:
    def __init__(self, isa, process):
        self.isa, self.process, self.launches = isa, process, 0
        self.is_emulated = len(process.args) > 1

    def receive(self):
        header = self.process.stdout.read(8)
        assert header, "the driver stopped: see its report on standard error"
        return self.process.stdout.read(*struct.unpack("q", header))

    def launch(self, plan, tensors):
        tensors = [x if x is not None and x.numel() else None for x in tensors[:-1]]  # it has its own workspace
        regions = regions_of(x for x in tensors if x is not None)
        request = [sized(f"ferrum_{self.isa}_{plan.kernel}".encode()), sized(plan.encoded), numbers(len(regions))]
        request += [
            numbers(each.start % ALIGNMENT) + sized(ctypes.string_at(each.start, len(each))) for each in regions
        ]
        request.append(numbers(len(tensors)))
        for address in (0 if x is None else x.data_ptr() for x in tensors):
            places = (numbers(at, address - each.start) for at, each in enumerate(regions) if address in each)
            request.append(next(places, numbers(-1, 0)))
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        self.launches += 1
        error = self.receive()
        for region in regions:
            ctypes.memmove(region.start, self.receive(), len(region))
        if error:
            raise IndexError(error.decode())


def started(command, asan_options):
    # The leak check needs ptrace, which neither qemu nor every container has. The kernels allocate nothing.
    environment = os.environ | {"ASAN_OPTIONS": f"detect_leaks=0:{asan_options}"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


@pytest.fixture(scope="module", params=[pytest.param(isa, marks=pytest.mark.xdist_group(isa)) for isa in TARGETS])
def driver(request):
    isa, architecture = request.param, TARGETS[request.param]
    if architecture == platform.machine().replace("arm64", "aarch64"):
        if isa not in native.supported_instruction_sets():
            pytest.skip(f"this processor does not run {isa}")
        compiler, emulator = os.environ.get("CXX", "c++"), []
    elif isa == "neon":
        compiler, emulator = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    else:
        pytest.skip(f"{isa} needs an x86-64 processor")
    folder, sets = HERE.parents[1] / "build" / f"sanitized-{isa}", {isa: build.INSTRUCTION_SETS[architecture][isa]}
    program = build.build(folder, compiler, FLAGS, sets, [HERE / "driver.cpp"], "-rdynamic -pthread -ldl")
    with started([*emulator, program], "quarantine_size_mb=16") as process:
        yield Driver(isa, process)
    assert process.returncode == 0


@pytest.fixture(autouse=True)
def without_extension(monkeypatch):
    """The planners ask this processor, which need not be the driver's."""
    monkeypatch.setattr(native, "uses_extension", lambda: False)
    tuning.forget_choices()


def trimmed(case):
    """A large case is there for its loops and tiles, so one dtype will do where all dtypes share them."""
    elements = sum(x.numel() for x in case.arguments(case.dtypes[-1]).values() if torch.is_tensor(x))
    return dataclasses.replace(case, dtypes=case.dtypes[-1:]) if elements > LARGE else case


def assert_pass(driver, cases, candidates=False):
    backend = Backend(driver.isa, torch.device("cpu"), active=functools.partial(native.diverted, driver.launch))
    before, results = driver.launches, check_all(cases, [backend], candidates=candidates)
    assert [str(result) for result in results if result.status != "passed"] == []
    assert driver.launches > before


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_cases_pass(driver, op):
    cases = [case for case in (*CASES, *DEPTHWISE, *LARGEST_SUMS) if case.op == op]
    # Only avx512 has a format of its own for bfloat16.
    cases = cases if driver.isa == "avx512" else list(map(trimmed, cases))
    assert_pass(driver, cases, candidates=op == "conv")  # by default, large ones go to torch


def test_the_extension(driver, monkeypatch):
    """Its loops do not depend on the dtype."""
    extension, _ = build.EXTENSIONS.get(driver.isa, (None, None))
    if not (extension and (driver.is_emulated or extension in native.supported_instruction_sets())):
        pytest.skip(f"{driver.isa} has no extension here")
    monkeypatch.setattr(native, "uses_extension", lambda: True)
    assert_pass(driver, [dataclasses.replace(case, dtypes=case.dtypes[:1]) for case in PACKED_PRODUCTS])
    with native.diverted(driver.launch):
        assert_rows_keep_their_bits("uint2-g256-f16-s16")


def test_products_under_batch_invariance(driver):
    """K has several panels and a partial vector, and each number of rows takes another kernel."""
    x, weight = torch.randn(35, 1100).bfloat16(), torch.randn(19, 1100).bfloat16()
    with ferrum.batch_invariant(), native.diverted(driver.launch):
        whole = ferrum.gemm(x, weight)
        assert all(torch.equal(ferrum.gemm(x[:rows], weight), whole[:rows]) for rows in (1, 3, 9))
    torch.testing.assert_close(whole, (x.float() @ weight.float().T).bfloat16())


def test_repacking(driver):
    before = driver.launches
    with native.diverted(driver.launch):
        for kind in ggml.TYPES.values():
            assert_repacks(kind)
    assert driver.launches == before + len(ggml.TYPES)


def test_a_bad_index_is_not_followed(driver):
    with native.diverted(driver.launch), pytest.raises(IndexError, match="ids must hold values from 0 to 3, got 4"):
        ferrum.embedding_lookup(torch.ones(4, 8), torch.tensor([4]))


def test_an_overrun_is_caught(driver, capfd):
    """A launch that is told of one element more than there is."""
    launch = native.launch("scale_inplace", Spec.dense((20,), torch.float32, torch.device("cpu")), 2.0)
    with (
        started(driver.process.args, "symbolize=0") as process,
        native.diverted(Driver(driver.isa, process).launch),
        contextlib.suppress(AssertionError),
    ):
        launch(torch.ones(19))
    assert process.returncode != 0
    assert "AddressSanitizer" in capfd.readouterr().err
