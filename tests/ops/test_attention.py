import pytest
import torch
import torch.nn.functional as F
from proving import (
    MANY,
    SAMPLES,
    each_case,
    needs_gpu,
    prove,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases.attention import attended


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


@needs_gpu
def test_memory_is_linear_in_the_context():
    q = torch.randn(1, 2, 16_384, 64, dtype=torch.float16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ferrum.flash_attention(q, q, q, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= 16 * q.nbytes  # the scores would take 256 times q
