import math

import pytest
import torch
import torch.nn.functional as F
from proving import (
    MANY,
    SAMPLES,
    assert_near,
    each_backend,
    each_case,
    needs_gpu,
    on,
    prove,
    run_with_bad_index,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases.attention import attended, halves, packed, with_sinks


@each_case("flash_attention", "flash_attention.lse", "varlen_attention", "varlen_attention.lse", "merge_attention")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@pytest.mark.parametrize(("batch", "heads"), [(MANY, 1), (1, MANY)])
def test_many_heads(batch, heads, device):
    prove(builtin("flash_attention", "many heads", attended, batch, heads, heads, 2, 3, 4), device.type)


@pytest.mark.parametrize("window", [None, 3])
def test_the_reference_agrees_with_torch(window):
    arguments = attended(Draw(torch.float64), 2, 4, 2, 5, 9, 8)
    visible = torch.ones(5, 9, dtype=torch.bool).tril(4).triu(5 - (window or 9))
    expected = F.scaled_dot_product_attention(*arguments.values(), attn_mask=visible, enable_gqa=True)
    torch.testing.assert_close(SAMPLES["flash_attention"].reference(**arguments, causal=True, window=window), expected)


def test_the_references_options_written_out():
    q, k, v, sinks = with_sinks(Draw(torch.float64), attended, 1, 2, 2, 3, 5, 8, value_size=4).values()
    bias = Draw(torch.float64).normal(1, 2, 3, 5)
    weights = (3 * (q @ k.mT * 0.7 / 3).tanh() + bias).exp()
    row_sums = weights.sum(-1) + sinks.exp()[:, None]
    actual = SAMPLES["flash_attention.lse"].reference(q=q, k=k, v=v, scale=0.7, mask=bias, sinks=sinks, softcap=3.0)
    torch.testing.assert_close(actual, (weights @ v / row_sums[..., None], row_sums.log()))


def test_merged_parts_are_the_whole(kernel_device):
    """The first queries see nothing of the second part."""
    q, k, v, sinks = on(kernel_device, with_sinks(Draw(torch.float16), attended, 2, 4, 2, 9, 30, 32)).values()
    causal = torch.ones(1, 1, 9, 30, dtype=torch.bool, device=kernel_device).tril(21)
    first = ferrum.flash_attention(q, k[:, :, :25], v[:, :, :25], mask=causal[..., :25], sinks=sinks, return_lse=True)
    second = ferrum.flash_attention(q, k[:, :, 25:], v[:, :, 25:], causal=True, return_lse=True)
    whole = ferrum.flash_attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    assert_near(ferrum.merge_attention(*first, *second), whole)


def test_the_op_without_an_overloads_name_returns_one_tensor():
    assert torch.is_tensor(torch.ops.ferrum.flash_attention(**attended(Draw(torch.float16), 1, 1, 1, 2, 2, 8)))


def test_many_packed_sequences_and_merged_rows(device):
    q, k, v = Draw(torch.float16).normal(3, MANY, 1, 16).to(device)
    starts = torch.arange(MANY + 1, device=device)
    out, lse = ferrum.varlen_attention(q, k, v, starts, starts, return_lse=True)
    assert_near((out, lse), (v, (q.float() * k).sum(-1) / 4))
    prove(builtin("merge_attention", "many rows", halves, MANY, 1, 4), device.type)


@each_backend
@pytest.mark.parametrize(
    ("entry", "bad", "rows"), [(0, -1, [0, 1]), (2, 13, [2, 3, 4]), (2, 3, [2, 3, 4]), (2, 2**32 + 12, [2, 3, 4])]
)
def test_bad_key_boundaries_spoil_only_their_sequence(entry, bad, rows, backend):
    case, arguments = (
        SAMPLES["varlen_attention"],
        packed(Draw(torch.float16), [(2, 5), (3, 7)], 2, 1, 16, index=torch.int64),
    )
    expected = case.reference(**arguments)
    expected[rows], arguments["cu_seqlens_k"][entry] = math.nan, bad
    if results := run_with_bad_index(case, backend, arguments):
        assert_near(results["output 0"], expected)


@each_backend
@pytest.mark.parametrize(("entry", "bad"), [(0, -5), (0, 1), (2, 0), (5, 27), (5, 2**31 - 1), (3, -(2**31))])
def test_bad_query_boundaries_stay_inside_the_tensors(entry, bad, backend):
    case = SAMPLES["varlen_attention"]
    arguments = case.arguments(torch.float16)
    arguments["cu_seqlens_q"][entry] = bad
    run_with_bad_index(case, backend, arguments)


@needs_gpu
def test_memory_is_linear_in_the_context():
    q = torch.randn(1, 2, 16_384, 64, dtype=torch.float16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ferrum.flash_attention(q, q, q, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= 16 * q.nbytes  # the scores would take 256 times q
