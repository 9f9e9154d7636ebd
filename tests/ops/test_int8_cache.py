"""The kit's cases for int8 caches run with those of their ops."""

import math

import pytest
import torch
from proving import assert_near, inputs, named

import torch_ferrum as ferrum
from torch_ferrum.quant.heads import pack_heads, unpack_heads
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases import paged
from torch_ferrum.testing.cases.int8_cache import in_int8


def test_each_head_is_within_half_of_its_own_step():
    draw = Draw(torch.float32)
    heads = draw.normal(7, 3, 64) * draw.normal(7, 3, 1, std=8).exp()
    step = heads.abs().amax(-1, keepdim=True) / 127
    assert ((unpack_heads(pack_heads(heads)) - heads).abs() <= 0.5001 * step).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_head_that_is_not_finite_stays_so_and_spoils_no_other(bad, kernel_device):
    heads, slots = torch.ones(2, 3, 16, device=kernel_device), torch.arange(2, device=kernel_device)
    heads[1, 2, 9] = bad
    caches = [torch.zeros(1, 2, 3, 20, dtype=torch.int8, device=kernel_device) for _ in "kv"]
    ferrum.kv_cache_append(heads, heads, *caches, slots)
    for packed in (caches[0][0], caches[1][0], pack_heads(heads)):
        assert torch.equal(unpack_heads(packed).isnan(), ~heads.isfinite().all(-1, keepdim=True).expand_as(heads))


def test_decoding_is_its_three_steps(kernel_device):
    case = builtin("decode_attention", "", in_int8, paged.decoded, [3, 20], 4, 2, 32, "q_norm", "k_norm")
    fused, apart = inputs(case, kernel_device), inputs(case, kernel_device)
    caches, table, lengths = (apart["k_cache"], apart["v_cache"]), apart["block_table"], apart["seq_lens"]
    q, k, v = ferrum.qk_norm_rope(apart["qkv"], lengths - 1, apart["cos_sin"], 2, apart["q_norm"], apart["k_norm"])
    ferrum.kv_cache_append(k, v, *caches, table[[0, 1], [0, 1]] * 16 + (lengths - 1) % 16)
    expected = ferrum.paged_attention(q, *caches, table, torch.arange(3, device=kernel_device), lengths)
    assert_near(ferrum.decode_attention(**fused), expected)
    assert torch.equal(fused["k_cache"], caches[0]) and torch.equal(fused["v_cache"], caches[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_cache": torch.zeros(4, 5, 3, 44).char()}, r"k_cache must have shape \[blocks, block_size, 3, 48\]"),
        ({"v_cache": torch.zeros(4, 5, 3, 48).half()}, "v_cache must have dtype torch.int8"),
        (dict.fromkeys("kv", torch.zeros(13, 3, 46).half()), "head size must be a multiple of 4 for int8, got 46"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ferrum.kv_cache_append(**inputs(named("kv_cache_append", "int8, head size 44"), "cpu") | changes)
