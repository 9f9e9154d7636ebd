"""The emulator itself: it must refuse what a Mac would, and run shaders that are known to work on one."""

import struct
from pathlib import Path

import metal_emulator
import pytest
import torch
import torch.nn.functional as F
from torch.utils._cpp_embed_headers import _embed_headers

from torch_ferrum.testing import Draw

HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"

pytestmark = pytest.mark.usefixtures("emulated_metal")


def compiled(body, before="", parameter="constant long& n"):
    inputs = "uint i [[thread_position_in_grid]], uint size [[threads_per_threadgroup]]"
    return torch.mps.compile_shader(
        f"{HEADER}{before}\nkernel void k(device float* o, {parameter}, {inputs}) {{{body}}}"
    ).k


def output(kernel, argument=3, **launch):
    kernel(out := torch.zeros(64), argument, **launch)
    return out.tolist()


REFUSED = {
    "double": ("'double' is reserved", "double d = 1; o[i] = d;"),
    "reserved word": ("'vertex' is reserved", "int vertex = 1;"),
    "not ASCII": ("must be ASCII", "o[i] = 1; /* \N{GREEK SMALL LETTER PI} */"),
    "device to thread": ("cannot initialize", "thread float* p = o;"),
    "device to threadgroup": ("no matching function", "f(o);", "void f(threadgroup float*) {}"),
    "cast to thread": ("changes the address space", "o[i] = *(thread float*)o;"),
    "cast to no space": ("changes the address space", "o[i] = ((float4*)o)->x;"),
    "reinterpret_cast": ("not allowed", "o[i] = reinterpret_cast<thread float4*>(o)->x;"),
    "bare pointer": ("'p' is a pointer", "float a = 1; float* p = &a; o[i] = *p;"),
    "bare reference": ("'x' is a pointer or a reference", "", "template <typename T> void f(T& x) {}"),
    "bare member": ("'p' is a pointer", "", "struct S { const float* p; };"),
    "write to constant": ("cannot assign", "n = 1;"),
    "global": ("'kOne' is global", "o[i] = kOne;", "constexpr int kOne = 1;"),
    "static": ("'calls' is global or static", "static int calls; o[i] = calls++;"),
    "float to bfloat": ("must be explicit", "bfloat b = o[i]; o[i] = b;"),
    "half to bfloat": ("must be explicit|cannot initialize", "half h = o[i]; bfloat b = h; o[i] = b;"),
    "literal to bfloat": ("must be explicit", "bfloat b = 1.0f; o[i] = b;"),
    "to bfloat in a template": ("must be explicit", "f<bfloat>();", "template <typename T> T f() { return 0.5f; }"),
    "simd_sum of bfloat": ("no matching function", "o[i] = simd_sum(bfloat(1));"),
    "simd_max of long": ("no matching function", "o[i] = simd_max(n);"),
    "max of int and uint": ("ambiguous", "o[i] = max(1, i);"),
    "erf": ("undeclared identifier 'erf'", "o[i] = erf(o[i]);"),
    "if constexpr": ("C\\+\\+17 extension", "if constexpr (true) o[i] = 1;"),
    "lambda": ("lambdas need", "o[i] = [] { return 1; }();"),
    "recursion": (
        "recursion",
        "o[i] = f(3);",
        "int g(int); int f(int x) { return g(x); } int g(int x) { return f(x); }",
    ),
    "threadgroup in a helper": ("only in kernel functions", "f();", "void f() { threadgroup float a[4]; a[0] = 1; }"),
    "array of unknown size": ("variable length array", "float a[n];"),
    "vector cast": ("reinterpret the bits", "o[i] = ((float4)int4(3)).x;"),
    "implicit vector conversion": ("cannot initialize", "float4 v = int4(3);"),
    "short constructor": ("no matching vector constructor", "o[i] = float4(1, 2).x;"),
    "mixed positions": ("same number of components", "", "", "uint2 g [[threadgroup_position_in_grid]]"),
    "buffer index": ("buffer index 31", "", "", "constant long& n [[buffer(31)]]"),
    "argument by value": ("needs an attribute", "", "", "long n"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_the_compiler_refuses(fault):
    message, *source = REFUSED[fault]
    with pytest.raises(SyntaxError, match=message):
        compiled(*source)


STOPPED = {
    "write past the end": ("outside every bound tensor", "o[i + 1] = 1;"),
    "read before the start": ("outside every bound tensor", "o[i] = o[int(i) - 1];"),
    "misaligned vector": ("misaligned", "if (i == 0) *(device float4*)(o + 1) = float4(1.0f);"),
    "threadgroup overrun": (
        "outside every threadgroup",
        "threadgroup float a[60]; threadgroup float* p = a; p[i] = 1;",
    ),
    "thread overrun": ("outside an array", "float a[4] = {}; o[i] = a[i];"),
    "32-bit offset": ("signed overflow", "o[i] = int(n) * INT_MAX;"),
    "33 KB": ("exceeds 32768 bytes", "threadgroup float a[8000]; threadgroup float b[200];"),
    "barrier after a return": ("not all threads reach", f"if (i < 3) return; {BARRIER}"),
    "two barriers": ("not all threads reach", f"if (i < 32) {BARRIER}\n else {BARRIER}"),
    "divergent lanes": ("different simdgroup functions", "o[i] = i % 2 ? simd_sum(1) : simd_max(1);"),
    "inactive lane": ("inactive lane", "if (i % 2) o[i] = simd_shuffle_xor(1, 1);"),
    "partial matrix": ("all 32 lanes", "simdgroup_float8x8 m; if (i) simdgroup_multiply_accumulate(m, m, m, m);"),
}


@pytest.mark.parametrize("fault", STOPPED)
def test_the_runtime_stops(fault):
    message, body = STOPPED[fault]
    with pytest.raises(RuntimeError, match=message):
        output(compiled(body))


def test_arguments_bind_as_in_torch():
    kernel = compiled("o[i] = n + size;", parameter="constant uint& n")
    assert output(kernel, arg_casts="int32", group_size=48) == [3 + 48] * 48 + [3 + 16] * 16
    kernel((out := torch.zeros(8))[2::2], 1, arg_casts={1: "int32"})
    assert out.tolist() == [0, 0, 4, 4, 4, 0, 0, 0], "the offset counts, and the strides do not"
    with pytest.raises(RuntimeError, match="argument 1 has 8 bytes, the kernel reads 4"):
        output(kernel)
    with pytest.raises(RuntimeError, match="unsupported type NoneType"):
        output(kernel, None)
    with pytest.raises(RuntimeError, match="do not bind its buffers"):
        kernel(out)
    with pytest.raises(RuntimeError, match="cannot dispatch"):
        output(kernel, arg_casts="int32", threads=0)
    with pytest.raises(ValueError, match="exceeds 1024"):
        output(kernel, arg_casts="int32", group_size=2048)
    with pytest.raises(RuntimeError, match="function state object for: absent"):
        torch.mps.compile_shader(HEADER).absent  # noqa: B018


def test_arithmetic_is_metals():
    body = """threadgroup float unwritten[1];
        half big = o[0] + 300;
        const float values[] = {sizeof(1.0), big * big / big, float4(half4(3.0h)).w, vec<float, 4>(int4(5)).x,
                                (o[0] + 1e-30f) * 1e-10f, float(bfloat(o[0] + 257)), unwritten[0]};
        for (int at = 0; at < 7; ++at) o[at] = values[at];"""
    assert str(output(compiled(body), threads=1)[:7]) == "[4.0, inf, 3.0, 5.0, 0.0, 256.0, nan]"


@pytest.mark.parametrize("writer", [0, 63])
@pytest.mark.parametrize("barrier", [BARRIER, "simdgroup_barrier(mem_flags::mem_threadgroup);", ""])
def test_a_missing_barrier_shows_in_one_of_two_calls(barrier, writer):
    kernel = compiled(f"threadgroup float shared; if (i == n) shared = 7; {barrier} o[i] = shared;")
    right = [output(kernel, writer) == [7] * 64 for _ in range(2)]
    assert sum(right) == (2 if barrier == BARRIER else 1)


def test_without_clang_the_tests_skip_but_fail_in_ci(monkeypatch):
    monkeypatch.setattr(metal_emulator.compiler, "CLANG", None)
    for ci, outcome in (("", pytest.skip.Exception), ("true", pytest.fail.Exception)):
        monkeypatch.setenv("CI", ci)
        with pytest.raises(outcome, match="needs clang"), metal_emulator.emulating():
            pass


def torch_kernel(header, name):
    """One of the attention shaders that torch itself runs on a Mac, from the wheel. Its comments are not all ASCII."""
    if torch.__version__.split(".")[:2] != ["2", "13"]:
        pytest.skip("the names and arguments are those of torch 2.13's shaders")
    include = Path(torch.__file__).parent / "include"
    lines = ["#include <c10/metal/utils.h>\n", HEADER, f"#include <ATen/native/mps/kernels/{header}>\n"]
    source = _embed_headers(lines, [include], set()).encode("ascii", "ignore").decode()
    return getattr(torch.mps.compile_shader(source), name)


def assert_attends(launch, dtype, queries, causal):
    q, k, v = (Draw(dtype, seed).normal(2, *shape, 64) for seed, shape in enumerate([(4, queries), (2, 77), (2, 77)]))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True)
    tolerance = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    for _ in ("forwards", "backwards"):
        launch(q, k, v, out := torch.full_like(q, torch.nan))
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["float", "half", "bfloat"])
def test_torchs_decode_attention(name):
    kernel = torch_kernel("DecodeAttention.h", f"sdpa_vector_{name}_64_64_masknone")

    def launch(q, k, v, out):
        batch, head, token = ([x.stride(axis) for x in (q, k, v)] for axis in range(3))
        settings = (2, 77, [*head, 0], [*token, 0], 0.125, q, [0] * 4, [*batch, 4])
        casts = dict.fromkeys((4, 5, 6, 7, 10, 11), "int32")
        kernel(q, k, v, out, *settings, arg_casts=casts, threads=(8 * 1024, 2), group_size=(1024, 1))

    assert_attends(launch, torch.bfloat16 if name == "bfloat" else getattr(torch, name), 2, causal=False)


@pytest.mark.parametrize(("name", "causal"), [("float32", True), ("float16", False), ("bfloat16", True)])
def test_torchs_prefill_attention(name, causal):
    variant = f"{name}_bq32_bk32_bd64_wm4_wn1_hm0_dc{causal:d}_mask{name}"
    kernel = torch_kernel("PrefillAttention.h", f"prefill_attention_{variant}")

    def launch(*tensors):
        strides = [stride for tensor in tensors for stride in tensor.stride()[:3]]
        packed = bytearray(struct.pack("6i2f12i", 2, 4, 64, 45, 77, 2, 0.125, 1.0, *strides))
        settings = torch.frombuffer(packed, dtype=torch.uint8)
        kernel(*tensors, settings, settings, settings, threads=(64, 16, 2), group_size=(32, 4, 1))

    assert_attends(launch, getattr(torch, name), 45, causal)
