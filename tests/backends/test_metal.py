"""The Metal back end's own plumbing. Its kernels are tested with the other back ends', on the emulator."""

import functools
import subprocess
import types
from pathlib import Path

import metal_emulator
import pytest
import torch
from proving import SAMPLES, assert_same_bits, inputs, run

import torch_ferrum as ferrum
from benchmarks.__main__ import main as benchmarks_main
from torch_ferrum import cli
from torch_ferrum.csrc import build
from torch_ferrum.launch import Spec, share_addresses
from torch_ferrum.mps import gemm, norm, settings
from torch_ferrum.mps.runtime import capture, shaders
from torch_ferrum.mps.runtime.launcher import Grid, Shader
from torch_ferrum.ops import backends
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.ops.registry import OPS

MPS = torch.device("mps")


@pytest.mark.parametrize("op", OPS)
def test_every_op_is_registered_for_mps(op):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"ferrum::{op}", "MPS")


@pytest.mark.parametrize("name", ["advantage", "runtime.capture", "runtime.device"])
def test_metal_offers_what_both_other_back_ends_do(name):
    pytest.importorskip("triton")

    def offered(kind):
        members = vars(backends.module(torch.device(kind), name)).items()
        return {key for key, value in members if key.isupper() or (key.islower() and callable(value))}

    assert {key for key in offered("cpu") & offered("cuda") if key[0] != "_"} <= offered("mps")


def test_planning_for_mps_needs_no_device_and_compiles_nothing():
    x = Spec.dense((3, 64), torch.bfloat16, MPS)
    assert x.allocator().keywords["device"] == MPS
    offer = gemm.gemm(x._replace(shape=(3, 3), strides=(3, 1)), x, x, None, "none", None, False, None, 1e-6, False)
    assert offer.default.startswith("vector") and offer.fallback.startswith("tile")
    assert all(callable(plan()) for plan in offer.options.values())


def test_addresses_in_different_metal_buffers_are_not_compared():
    def on_mps(tensor):
        return types.SimpleNamespace(is_mps=True, untyped_storage=tensor.untyped_storage)

    first, second = torch.zeros(8), torch.zeros(8)
    assert share_addresses(first, second)
    assert share_addresses(on_mps(first), on_mps(first[3:]))
    assert not share_addresses(on_mps(first), on_mps(second))


def test_a_header_is_pasted_once():
    source = shaders.source("attention.metal")
    assert source.count("#include") == source.count("using namespace metal;") == 1


def test_settings_are_laid_out_as_in_the_shader():
    values = {"width": 2**32 + 5, "x_stride": -1, "up_stride": 3, "activation": 4}
    values |= {"gated": False, "has_up": False, "aligned": True, "clamping": {"alpha": 1.0, "limit": 2.0}}
    words = [5, 1, -1, -1, 3, 0, 4, 0x3F800000, 0x40000000, 2**16]
    assert settings.pack("activation.metal", "activate_rows", values) == words
    with pytest.raises(TypeError, match=r"activate_rows has the fields .*'gated'"):
        settings.pack("activation.metal", "activate_rows", {"width": 1})


def test_sizes_beyond_a_kernels_reach_are_refused():
    unused = dict.fromkeys(("heads", "has_lse", "has_sinks", "float_sinks"), 0)
    with pytest.raises(ValueError, match=r"size must be below 2 \*\* 31, got 2147483648"):
        Shader("attention.merge_splits", (torch.float32,), Grid.of_threads(1), size=2**31, splits=1, **unused)
    tall = Spec.dense((2**32, 1), torch.float16, MPS)
    with pytest.raises(ValueError, match=r"softmax_rows must have under 2 \*\* 32 threads"):
        norm.softmax(tall, tall)


def test_metal_emulator_refuses_more_than_16_strided_dimensions(emulated_metal):
    with pytest.raises(ValueError, match="at most 16 dimensions"):
        ferrum.add_inplace(torch.zeros([2] * 17), torch.zeros([2, 1] * 8 + [2]))


def test_metal_emulator_compiles_on_the_first_launch_and_only_then(emulated_metal, monkeypatch):
    sources = []
    monkeypatch.setattr(shaders, "compiled", functools.cache(shaders.compiled.__wrapped__))
    monkeypatch.setattr(
        torch._C, "_mps_compileShader", lambda text: sources.append(text) or metal_emulator.Library(text)
    )
    with compile_ahead(emulated_metal):
        ferrum.gelu(torch.ones(3))
    assert len(sources) == 1 and sources[0].count("host_name") == 1
    ferrum.gated_activation(torch.ones(5, 64))
    assert len(sources) == 1


@pytest.mark.parametrize("op", ["rms_norm", "gemm", "flash_attention", "decode_attention"])
def test_metal_emulator_notices_a_dropped_barrier(op, emulated_metal, monkeypatch):
    case = SAMPLES[op]
    arguments = inputs(case, emulated_metal) if op != "rms_norm" else {"x": torch.randn(2, 4096).half(), "weight": None}
    expected, source = run(case, arguments), shaders.source
    monkeypatch.setattr(shaders, "compiled", functools.cache(shaders.compiled.__wrapped__))
    monkeypatch.setattr(
        shaders, "source", lambda file: source(file).replace("threadgroup_barrier", "simdgroup_barrier")
    )
    with pytest.raises(AssertionError):
        assert_same_bits(run(case, arguments), expected)


def test_metal_emulator_launches_can_be_watched(emulated_metal):
    names = []
    with capture.watching(lambda name, tensors: names.append(name)):
        assert ferrum.argmax(ferrum.gelu(torch.arange(5.0))) == 4
    assert names == ["activate_rows", "find_best"]


@pytest.mark.skipif(torch.mps.is_available(), reason="has a Metal GPU")
def test_without_a_mac_the_device_is_refused_by_name(capsys):
    assert cli.main(["check", "--device", "mps", "--op", "gelu"]) == 1
    assert "not run on mps: torch sees no MPS device" in capsys.readouterr().out
    with pytest.raises(ValueError, match="no MPS device"):
        ferrum.memory.cached_bytes("mps")


def test_clang_accepts_the_cpu_kernels_for_arm(emulated_metal):
    """A Mac builds them with clang."""
    if not Path("/usr/aarch64-linux-gnu/include/c++").exists():
        pytest.skip("needs the headers of g++-aarch64-linux-gnu")
    flags = [*build._FLAGS.split(), build.EXTENSIONS["neon"][1], "-DFERRUM_ISA=neon"]
    command = [
        metal_emulator.compiler.CLANG,
        "--target=aarch64-linux-gnu",
        *flags,
        f"-I{build.SOURCES}",
        "-fsyntax-only",
    ]
    done = subprocess.run([*command, *build.SOURCES.rglob("*.cpp")], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["kernels", "models", "quantized", "compiled", "startup", "ceilings"])
def test_the_benchmarks_have_rows_for_mps(command, monkeypatch, capsys):
    monkeypatch.setenv("FERRUM_CACHE_DIR", "")  # restores it afterwards
    monkeypatch.setattr("sys.argv", ["benchmarks", command, "--device", "mps", "--list"])
    assert benchmarks_main() == 0
    assert capsys.readouterr().out
