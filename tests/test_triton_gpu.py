"""What only a GPU can show: the candidates that are not the default, and kernels that start early."""

import dataclasses

import pytest
import torch
from proving import inputs, named, needs_gpu

import torch_ferrum as ferrum
from torch_ferrum.testing import check_all

pytestmark = needs_gpu


@pytest.mark.parametrize(
    "case",
    [
        named("gemm", "norm and gate, 8 rows"),
        named("gemm", "long K, 7 rows"),
        named("gemm", "residual, 1 rows"),
        named("gemm", "residual, 640 rows"),
        named("conv", "3-D"),
        named("conv", "channels last in x"),
        named("mixture_of_experts", "8 of 32, 9 tokens"),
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


@pytest.mark.parametrize("changing", ["block_table", "seq_lens", "k_cache"])
def test_attention_on_a_batch_from_the_kernel_just_before(changing):
    """The kernel guesses its first pages early, and must notice a wrong guess."""
    case = named("paged_attention", "decode, long context")
    arguments, ballast = inputs(case, "cuda"), torch.ones(1 << 22, device="cuda")
    target = arguments[changing] = arguments[changing].contiguous()
    blocks = len(arguments["k_cache"])
    other = {"block_table": (target + 1) % blocks, "seq_lens": target // 2 + 1, "k_cache": -target}[changing]
    versions = [target.clone(), other]

    def chain(between):
        outputs = []
        for version in versions * 3:
            ferrum.scale_inplace(ballast, -1.0)
            ferrum.copy_slice(version, 0, target, 0, target.numel())
            between()
            outputs.append(case.function(**arguments))
        return torch.stack(outputs)

    expected = chain(torch.cuda.synchronize)
    assert not torch.equal(expected[0], expected[1])
    captured = ferrum.capture(lambda: chain(lambda: None), device="cuda")
    for _ in range(5):
        assert torch.equal(captured.replay(), expected)
