"""What is particular to the C++ kernels: instruction sets, threads, indices and number formats."""

import contextlib
import math
import os
import subprocess
import sys

import pytest
import torch
from packed_on_cpu import LARGEST_SUMS, PACKED_PRODUCTS, assert_rows_keep_their_bits

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Spec
from torch_ferrum.testing import CASES, Draw, check_all
from torch_ferrum.testing.cases import attention, experts, recurrent
from torch_ferrum.testing.cases.quantized import LAYOUTS

HALVES = [torch.float16, torch.bfloat16]


@contextlib.contextmanager
def chosen(name):
    """As if the process had started with this FERRUM_ISA."""

    def forget():
        native.instruction_set.cache_clear()
        tuning.forget_choices()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FERRUM_ISA", name)
            forget()
            yield
    finally:
        forget()


@pytest.fixture(params=["baseline", "avx2", "avxvnni", "avx512", "neon", "i8mm"])
def isa(request):
    if request.param not in native.supported_instruction_sets():
        pytest.skip(f"this processor does not run {request.param}")
    with chosen(request.param):
        yield request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_each_instruction_set_passes_the_kit(isa):
    if isa == native.supported_instruction_sets()[-1]:  # the default, which every other test runs
        cases = LARGEST_SUMS
    else:
        cases = PACKED_PRODUCTS if native.uses_extension() else [*CASES, *LARGEST_SUMS]
    assert [str(result) for result in check_all(cases, ["cpu"]) if result.status != "passed"] == []


def test_the_number_of_rows_changes_no_bit_of_a_packed_product(isa):
    for layout in LAYOUTS:
        assert_rows_keep_their_bits(layout)


def test_an_unknown_or_unsupported_instruction_set_is_named():
    for name in ("sse9", "avx2" if "neon" in native.supported_instruction_sets() else "neon"):
        with chosen(name), pytest.raises(RuntimeError, match=f"FERRUM_ISA must be one of baseline.*got '{name}'"):
            ferrum.gelu(torch.ones(3))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_converts_and_rounds_as_in_torch(isa, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for scale in (1.0, 1.5, 0.3, 2.0**-9, 1 + 2.0**-8, 1 + 2.0**-11):
        ferrum.scale_inplace(actual := values.clone(), scale)
        torch.testing.assert_close(actual, (values.float() * scale).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activations_keep_their_digits_in_the_tails(isa, activation):
    x = torch.linspace(-9, 30, 20001)
    wide = x.double()
    gate = {"silu": wide, "gelu_tanh": math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)}
    expected = wide * (gate[activation].sigmoid() if activation in gate else torch.erfc(-wide / math.sqrt(2)) / 2)
    actual = ferrum.gated_activation(torch.cat([x, torch.ones_like(x)]), activation)
    torch.testing.assert_close(actual.double(), expected, rtol=2e-5, atol=0)


def large_calls(dtype):
    """Each is large enough to be shared among threads."""
    generator = torch.Generator().manual_seed(0)
    x, weight, q, k, logits = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in [(131, 1100), (422, 1100), (1, 6, 70, 64), (1, 2, 1500, 64), (37, 5003)]
    )
    draw = Draw(dtype)
    mixtures = [experts.mixture(draw, tokens, 3, 5, 300, 200, "norm_weight") for tokens in (1, 9, 70)]
    mixtures += [experts.packed_down(draw, "int4-g32-f16", tokens) for tokens in (1, 40)]
    delta = recurrent.delta(draw, [(40, 50), (1, 7)], 1, 2, 128, 100)
    return [
        *(ferrum.mixture_of_experts(**arguments) for arguments in mixtures),
        ferrum.gated_delta_rule(**delta),
        delta["state"],
        ferrum.causal_conv1d(**recurrent.convolution(draw, [(2, 5)] * 70, 600)),
        *(ferrum.gemm(x[:rows], weight, None, "silu", None, True, x[0]) for rows in (1, 7, 16, 131)),
        ferrum.gemm(x[:3], weight.T.contiguous().T),
        *(ferrum.flash_attention(q[:, :, :queries], k, k, causal=True) for queries in (1, 70)),
        ferrum.varlen_attention(**attention.packed(draw, [(1, 3000), (1, 9), (40, 700)], 4, 1, 32), causal=True),
        ferrum.softmax(logits),
        ferrum.gelu(logits),
        ferrum.layer_norm(logits, None, None),
        ferrum.sample(logits, torch.arange(37), top_k=torch.full((37,), 50), top_p=torch.full((37,), 0.9)),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_the_number_of_threads_changes_no_bit(threads, dtype):
    threads(1)
    expected = large_calls(dtype)
    for count in (2, 5, 19):
        threads(count)
        torch.testing.assert_close(large_calls(dtype), expected, rtol=0, atol=0)


FORK = """
import os, torch, torch_ferrum
x = torch.randn(256, 1024)
expected = torch_ferrum.gemm(x, x)
if os.fork() == 0:
    torch.set_num_threads(1)  # as a DataLoader worker does
    os._exit(not torch.equal(torch_ferrum.gemm(x, x), expected))
assert os.wait()[1] == 0 and torch.equal(torch_ferrum.gemm(x, x), expected)
"""

SMALL_STACK = """
import threading, torch, torch_ferrum
x, heads = torch.randn(300, 600), torch.randn(1, 2, 200, 512)
def calls():
    torch_ferrum.gemm(x, x), torch_ferrum.gemm(x[:3], x.T.contiguous().T)
    torch_ferrum.flash_attention(heads, heads, heads)
    k, v = torch.zeros(1, 99, 1, 580, dtype=torch.int8), torch.zeros(1, 99, 1, 516, dtype=torch.int8)
    starts = torch.tensor([0, 99])
    torch_ferrum.paged_attention(x[:99, None, :576], k, v, starts[None, :1], starts, starts[1:])
    torch_ferrum.mixture_of_experts(x, torch.zeros(300, 1).int(), x[:, :1], x[None], x.T[None, :, :150])
calls()
threading.stack_size(512 * 1024)  # the default for a thread on macOS
threading.Thread(target=calls).start()
"""

ONE_CORE = """
import os, torch, torch_ferrum
from concurrent.futures import ThreadPoolExecutor
x = torch.randn(256, 256)
step = torch_ferrum.capture(lambda x: torch_ferrum.gemm(torch_ferrum.gelu(x), x), x)
expected, threads = step(x).clone(), os.listdir("/proc/self/task")
for thread in threads:  # torch's now wait for each other's turn, as when another program takes a core
    os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
def check():
    for _ in range(20):
        assert torch.equal(step(x), expected) and torch.equal(torch_ferrum.gemm(torch_ferrum.gelu(x), x), expected)
while len(os.listdir("/proc/self/task")) == len(threads):  # until ours takes over
    check()
if os.fork() == 0:
    torch.set_num_threads(1)
    os._exit(not torch.equal(step(x), expected))
assert os.wait()[1] == 0
other = ThreadPoolExecutor().submit(lambda: [torch_ferrum.gemm(x, x) for _ in range(20)])
check()
assert all(torch.equal(each, torch_ferrum.gemm(x, x)) for each in other.result())
"""


def run_with_two_threads(script, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "2"} | environment
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=environment)


@pytest.mark.parametrize("script", [FORK, SMALL_STACK], ids=["fork after a parallel op", "small stack"])
def test_in_a_process_of_its_own(script):
    run_with_two_threads(script)


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
def test_threads_of_our_own_take_over_from_torchs_when_those_lack_cores():
    run_with_two_threads(ONE_CORE, OMP_WAIT_POLICY="active")


def test_a_planner_that_disagrees_with_its_kernel_is_refused():
    x = Spec.dense((3,), torch.float32, torch.device("cpu"))
    for arguments in [(x,), (x, 2), (x, x), (x, 2.0, 2.0)]:
        with pytest.raises(TypeError, match="scale_inplace_float32 does not take"):
            native.launch("scale_inplace", *arguments)


@pytest.mark.parametrize(
    ("argument", "blocks", "length"), [("block_table", [2, 4], 5), ("seq_lens", [2, 3], 9), ("seq_lens", [2, 3], -1)]
)
def test_a_bad_index_in_a_later_row_stops_every_write(argument, blocks, length):
    k_cache, v_cache = torch.zeros(4, 4, 1, 8), torch.zeros(4, 4, 1, 8)
    table, lengths = torch.tensor([[0, 1], blocks]), torch.tensor([3, length])
    with pytest.raises(IndexError, match=f"ferrum.decode_attention: {argument} must hold values from 0"):
        ferrum.decode_attention(torch.ones(2, 3, 8), torch.ones(16, 8), k_cache, v_cache, table, lengths)
    assert not k_cache.any() and not v_cache.any()
