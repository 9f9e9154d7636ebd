"""What only a GPU can show: the candidates that are not the default, and kernels that start early."""

import dataclasses

import pytest
import torch
from proving import inputs, named, needs_gpu, prove

import torch_ferrum as ferrum
from torch_ferrum.testing import check_all
from torch_ferrum.testing.case import builtin
from torch_ferrum.testing.cases import quantized
from torch_ferrum.testing.cases.gemm import product

pytestmark = needs_gpu


def _in_waves(rows, n, k, **options):
    """More tiles than a card has SMs, with ragged ends. The CPU would take too long over these."""
    return builtin("gemm", f"{rows} x {n} x {k}", product, rows, n, k, "bias", "residual", "norm_weight", **options)


def _in_clusters(rows, n):
    return builtin("gemm", f"{rows} x {n}, split", product, rows, n, 4_872, "bias", "residual", gated=True)


@pytest.mark.parametrize(
    "case",
    [
        named("gemm", "norm and gate, 8 rows"),
        named("quantized_gemm", "fp8 norm and gate, 100 rows"),
        *(named("gemm", f"ragged tiles, {rows} x 70 x {k}") for rows, k in ((1, 9_224), (2, 4_616), (3, 4_616))),
        named("gemm", "long K, 7 rows"),
        named("gemm", "1 x 67 x 83"),
        named("gemm", "residual, 1 rows"),
        builtin("gemm", "one column, residual", product, 9, 1, 64, "residual"),
        named("gemm", "residual, 640 rows"),
        *(_in_waves(rows, 2 * 9_004, 1_096, gated=True, constant_weight=True) for rows in (3, 16, 50)),
        _in_waves(9, 9_001, 2_056),
        *(_in_clusters(rows, n) for rows in (5, 23, 64) for n in (2 * 450, 2 * 1_604)),
        named("conv", "3-D"),
        named("conv", "channels last in x"),
        named("mixture_of_experts", "8 of 32, 9 tokens"),
        named("mixture_of_experts", "gate_up in int4-g32-f16, 23 tokens"),
        named("mixture_of_experts", "down in uint4-g256-f16-s32, 23 tokens"),
        named("mixture_of_experts", "both packed"),
        named("mixture_of_experts", "packed down, many rows for each expert"),
        named("flash_attention", "decode, long context"),
        named("paged_attention", "decode, long context"),
        named("decode_attention", "long context"),
    ],
    ids=lambda case: f"{case.op}-{case.name}",
)
def test_every_candidate_passes_the_kit(case):
    results = list(check_all([dataclasses.replace(case, dtypes=(torch.bfloat16,))], ["cuda"], candidates=True))
    assert len(results) > 2
    assert [str(result) for result in results if result.status != "passed"] == []


@pytest.mark.parametrize("rows", [13, 29, 61, 120, 250, 600])
@pytest.mark.parametrize("layout", quantized.LAYOUTS)
def test_each_layout_at_each_height_of_tile(layout, rows):
    """A fault of the assembler may strike one variant of a kernel alone."""
    case = builtin("quantized_gemm", layout, quantized.product, layout, rows, 192, 1_024, constant_weight=True)
    prove(case, "cuda", torch.bfloat16)


@pytest.mark.parametrize("changing", ["block_table", "seq_lens", "k_cache"])
@pytest.mark.parametrize(
    "case",
    [named("paged_attention", "decode, long context"), named("decode_attention", "long context")],
    ids=lambda case: case.op,
)
def test_attention_on_a_batch_from_the_kernel_just_before(case, changing):
    """The kernel guesses its first pages and the new token's position early, and must notice a wrong guess."""
    arguments, ballast = inputs(case, "cuda"), torch.ones(1 << 22, device="cuda")
    target = arguments[changing] = arguments[changing].contiguous()
    blocks = len(arguments["k_cache"])
    other = {"block_table": (target + 1) % blocks, "seq_lens": (target + 1) // 2, "k_cache": -target}[changing]
    versions = [target.clone(), other]

    def chain(between):
        outputs = []
        for version in versions * 3:
            ferrum.scale_inplace(ballast, -1.0)
            ferrum.copy_slice(version, 0, target, 0, target.numel())
            between()
            outputs.append(case.function(**arguments))
        return torch.stack(outputs)

    chain(torch.cuda.synchronize)  # after this, appending changes the cache no further
    expected = chain(torch.cuda.synchronize)
    assert not torch.equal(expected[0], expected[1])
    captured = ferrum.capture(lambda: chain(lambda: None), device="cuda")
    for _ in range(5):
        assert torch.equal(captured.replay(), expected)
