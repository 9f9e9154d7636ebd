"""Under `batch_invariant`, every op gives a row the same bits in any batch, and the kit catches one that does not."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import metal_emulator
import pytest
import torch
from proving import SAMPLES, named, needs_gpu, run_python

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.cli import main
from torch_ferrum.csrc.runtime import native
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.ops.invariant import INVARIANT_OPS
from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing import CASES, Case, batching, builtin, by_rows, check_all_invariance, check_invariance
from torch_ferrum.testing.batching import BATCHINGS
from torch_ferrum.testing.cases import experts, gemm, paged, recurrent

ONLY_MOVE_VALUES = {"copy_slice", "embedding_lookup", "kv_cache_append", "quantized_embedding_lookup"}
CHECKED = [op for op in SAMPLES if OPS[op].name in BATCHINGS]
WHERE_KERNELS_DIFFER = [
    named("gemm", "norm and gate, 48 rows"),
    named("gemm", "transposed weight, 6 rows"),
    named("gemm", "long odd K, 100 rows"),
    named("quantized_gemm", "long K, 7 rows"),
    named("mixture_of_experts", "8 of 32, 9 tokens"),
    named("paged_attention.lse", "sinks, mixed and long"),
    named("paged_attention", "few queries after a long context"),
    named("decode_attention", "long context"),
    named("decode_attention", "int8, padded heads of 128"),
    named("gated_delta_rule", "mixed, odd sizes"),
    named("logsumexp", "padded rows"),
    builtin("gemm", "split-K", gemm.product, 70, 256, 2048, "residual", constant_weight=True),
    next(case for case in CASES if case.op == "paged_attention" and "int8" in case.name and "window" in case.name),
]


def assert_invariant(case, backend, dtype, **options):
    result = check_invariance(case, backend, dtype, **options)
    assert result.status == "passed", str(result)


def with_rows(op):
    """The op's first case that has some."""
    cases = (case for case in CASES if case.op == op)
    return next(case for case in cases if check_invariance(case, "cpu", case.dtypes[0]).status != "not run")


def test_each_op_that_takes_the_mode_is_checked():
    assert BATCHINGS.keys() | ONLY_MOVE_VALUES | {"penalize"} == INVARIANT_OPS  # elementwise, and no op of the kit


@pytest.mark.parametrize("op", CHECKED)
def test_every_op_on_the_cpu(op):
    case = with_rows(op)
    assert_invariant(case, "cpu", case.dtypes[-1])


@pytest.mark.parametrize("op", [op for op in CHECKED if "." not in op and "state" not in SAMPLES[op].mutates])
def test_every_stateless_op_on_metal(op, monkeypatch):
    monkeypatch.setattr(batching, "_MOST_ELEMENTS", 3000)
    assert_invariant(SAMPLES[op], metal_emulator.BACKEND, SAMPLES[op].dtypes[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", WHERE_KERNELS_DIFFER, ids=str)
def test_where_the_cpu_has_several_kernels(case, dtype):
    assert_invariant(case, "cpu", dtype)


def test_avx2_too():
    if "avx2" not in native.supported_instruction_sets():
        pytest.skip("no AVX2")
    code = """
import torch
from test_invariance import WHERE_KERNELS_DIFFER, assert_invariant
for case in WHERE_KERNELS_DIFFER:
    assert_invariant(case, "cpu", torch.float32)
"""
    run_python(f"import sys; sys.path.insert(0, {__file__.rpartition('/')[0]!r}){code}", FERRUM_ISA="avx2")


def test_no_kernel_that_shares_k_among_threads_is_offered_on_hopper():
    code = """
import torch, torch_ferrum, triton_offline
from torch_ferrum import tuning
from torch_ferrum.testing.cases import experts, gemm, paged, quantized
from torch_ferrum.testing import Draw
draw, ops = Draw(torch.bfloat16), torch.ops.ferrum
calls = [(ops.decode_attention, paged.decoded(draw, [length], 4, 2, 64)) for length in (20, 300)]
for rows in (1, 40, 100, 1500):
    calls.append((ops.gemm, gemm.product(draw, rows, 256, 2048, "norm_weight")))
    calls.append((ops.quantized_gemm, quantized.product(draw, "int4-g32-f16", rows, 64, 1024)))
    calls.append((ops.mixture_of_experts, experts.packed_gate_up(draw, "int4-g32-f16", rows)))
with triton_offline.asked_for(90) as variants, torch_ferrum.batch_invariant():
    for op, arguments in calls:
        for name in tuning.offered(lambda: op(**arguments))[0].options:
            with tuning.forced(lambda *_: name):
                op(**arguments)
assert not any(dict(variant.options).get("enable_fp_fusion", True) for variant in variants)
print(*{variant.function.fn.__module__.removeprefix("torch_ferrum.triton.") for variant in variants})
"""
    kernels = set(run_python(code, TRITON_INTERPRET="0").split())
    assert {"gemm.tiled", "quantized.tiled", "experts.tiled"} <= kernels
    assert not [name for name in kernels if name.endswith(("vector", "narrow", "by_pair", "persistent"))]


def test_products_with_an_int8_cache_take_k_in_order():
    code = """
import re, torch, torch_ferrum, triton_offline
from proving import named
case = named("paged_attention", "int8, decode")
with triton_offline.asked_for(80) as variants, torch_ferrum.batch_invariant():
    case.function(**case.arguments(torch.bfloat16))
print(*{width for variant in variants for width in re.findall(r"kWidth = (.)", variant.compile().asm["ttgir"])})
"""
    assert run_python(code, TRITON_INTERPRET="0").split() == ["2"]


@needs_gpu
def test_on_a_gpu_with_every_candidate():
    cases = [
        dataclasses.replace(case, dtypes=case.dtypes[-1:]) for case in (*map(with_rows, CHECKED), *WHERE_KERNELS_DIFFER)
    ]
    results = check_all_invariance(cases, ["cuda"], candidates=True)
    assert not [str(result) for result in results if result.status != "passed"]


@pytest.mark.parametrize(
    ("case", "names"),
    [
        (builtin("gemm", "normed", gemm.product, 3, 16, 96, "norm_weight"), ("x",)),
        (SAMPLES["quantized_gemm"], ("x", "residual")),
        (builtin("mixture_of_experts", "few", experts.mixture, 2, 2, 4, 64, 16), ("x", "ids", "weights")),
        (builtin("paged_attention", "split", paged.paged, [(1, 300), (9, 20)], 2, 1, 16), None),
        (SAMPLES["decode_attention"], None),
        (builtin("causal_conv1d", "chunks", recurrent.convolution, [(9, 9), (3, 7)], 24), None),
        (builtin("gated_delta_rule", "chunks", recurrent.delta, [(9, 9), (3, 7)], 1, 2, 16, 8), None),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_where_metal_has_several_kernels(case, names):
    case = dataclasses.replace(case, batching=by_rows(*names, sizes=(1, 20))) if names else case
    assert_invariant(case, metal_emulator.BACKEND, torch.float32, candidates=True)


def in_order(x):
    return sum(x.unbind(1))[:, None]


def splits_few_rows(x):
    return in_order(x) if len(x) > 2 else sum(map(in_order, x.chunk(2, 1)))


def turns_round_for_many_rows(x):
    return in_order(x if len(x) < 128 else x.flip(1))


def starts_at_the_rows_place(x):
    return in_order(torch.stack([row.roll(at) for at, row in enumerate(x)]))


def shifts_by_the_batch(x):
    return in_order(x - x.mean()) + x.shape[1] * x.mean()


def row_sums(function):
    build = lambda draw: {"x": draw.normal(40, 32)}  # noqa: E731
    return Case("sum", "rows", function, in_order, build, batching=by_rows("x"))


def test_the_kit_passes_a_fixed_order():
    assert_invariant(row_sums(in_order), "cpu", torch.float32)


@pytest.mark.parametrize(
    ("function", "symptom"),
    [
        (splits_few_rows, "differs in a batch of [12],"),
        (turns_round_for_many_rows, "failed. output 0 differs in a batch of 200,"),
        (starts_at_the_rows_place, "differs in a batch of 50,"),
        (shifts_by_the_batch, "differs in a batch of 50,"),
    ],
)
def test_the_kit_catches_an_order_that_follows_the_batch(function, symptom):
    with pytest.raises(AssertionError, match=symptom):
        assert_invariant(row_sums(function), "cpu", torch.float32)


@pytest.mark.parametrize(
    ("op", "name", "symptom"),
    [
        ("gemm", "200 x 256 x 512", "differs in a batch of 1,"),
        ("paged_attention", "mixed and long", "differs when decoded,"),
    ],
)
def test_the_kit_catches_our_own_kernels_outside_the_mode(op, name, symptom):
    case = named(op, name)

    def ordinary(**arguments):
        with ferrum.batch_invariant(False):
            return case.function(**arguments)

    assert symptom in check_invariance(dataclasses.replace(case, function=ordinary), "cpu", torch.float32).reason


def test_the_kit_catches_a_state_that_rounds_between_calls():
    case = named("gated_delta_rule", "mixed, odd sizes")

    def rounding(state, **arguments):
        out = case.function(state=state, **arguments)
        state.view(torch.int32).bitwise_and_(-2)
        return out

    result = check_invariance(dataclasses.replace(case, function=rounding), "cpu", torch.bfloat16)
    assert "state differs in chunks" in result.reason


def test_the_command(capsys):
    assert main(["check", "--batch-invariant", "--device", "cpu", "--op", "rms_norm", "--case", "odd width"]) == 0
    assert "3 passed, 0 failed" in capsys.readouterr().out


def test_a_plan_of_one_mode_never_serves_the_other():
    x, weight = torch.randn(40, 64), torch.randn(8, 64)
    offers = tuning.offered(lambda: (ferrum.gemm(x, weight), ferrum.gemm(x[:1], weight)))
    assert offers[0].default != offers[1].default
    ferrum.gemm(x, weight)
    with ferrum.batch_invariant():
        assert torch.equal(ferrum.gemm(x, weight), torch.cat([ferrum.gemm(row, weight) for row in x.split(1)]))


def test_an_op_that_may_vary_refuses():
    arguments = SAMPLES["conv"].arguments(torch.float32)
    SAMPLES["conv"].function(**arguments)
    with ferrum.batch_invariant(), pytest.raises(NotImplementedError, match="conv cannot run under batch_invariant"):
        SAMPLES["conv"].function(**arguments)


def test_the_mode_nests_and_belongs_to_its_thread_and_task():
    async def in_block(enabled):
        with ferrum.batch_invariant(enabled):
            await asyncio.sleep(0)
            return is_batch_invariant()

    async def both():
        return await asyncio.gather(in_block(True), in_block(False))

    assert asyncio.run(both()) == [True, False]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.raises(KeyError), ferrum.batch_invariant():
            with ferrum.batch_invariant(False):
                assert not is_batch_invariant()
            assert is_batch_invariant()
            assert not pool.submit(is_batch_invariant).result()
            raise KeyError
    assert not is_batch_invariant()
