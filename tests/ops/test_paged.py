import math

import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    assert_near,
    each_backend,
    each_case,
    inputs,
    on,
    prove,
    run_with_bad_index,
)

import torch_ferrum as ferrum
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases.paged import decoded
from torch_ferrum.testing.cases.rope import cos_sin

OPS = ("paged_attention", "decode_attention")
# In both samples, this sequence has one query, in this row, and 40 tokens on three blocks.
SEQUENCE = {"paged_attention": 0, "decode_attention": 3}


@each_case(*OPS, "paged_attention.lse")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def assert_only_row_is_nan(op, backend, spoil):
    case, row = SAMPLES[op], SEQUENCE[op]
    arguments = case.arguments(torch.float16)
    expected = case.reference(**case.arguments(torch.float16))
    expected[row] = math.nan
    spoil(arguments, row)
    if results := run_with_bad_index(case, backend, arguments):
        torch.testing.assert_close(results["output 0"], expected, rtol=1e-2, atol=1e-2, equal_nan=True)


@each_backend
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("entry", "bad"), [(0, -1), (1, "blocks"), (2, "blocks"), (2, 2**31 - 1)])
def test_bad_block(op, entry, bad, backend):
    def spoil(arguments, row):
        arguments["block_table"][row, entry] = len(arguments["k_cache"]) if bad == "blocks" else bad

    assert_only_row_is_nan(op, backend, spoil)


@each_backend
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("bad", [-1, 65, 2**31 - 1])
def test_bad_length(op, bad, backend):
    def spoil(arguments, row):
        arguments["seq_lens"][row] = bad

    assert_only_row_is_nan(op, backend, spoil)


@each_backend
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", ["block_table", "seq_lens"])
def test_int64_index_is_not_truncated(op, name, backend):
    def spoil(arguments, row):
        arguments[name] = arguments[name].long()
        arguments[name][row] += 2**32

    assert_only_row_is_nan(op, backend, spoil)


@each_backend
def test_position_outside_the_rope_table(backend):
    def spoil(arguments, row):
        arguments["cos_sin"] = arguments["cos_sin"][:39].clone()

    assert_only_row_is_nan("decode_attention", backend, spoil)


@each_backend
@pytest.mark.parametrize(("entry", "bad"), [(0, -5), (0, 1), (2, 0), (5, 27), (5, 2**31 - 1), (3, -(2**31))])
def test_bad_query_offsets_stay_inside_the_tensors(entry, bad, backend):
    case = SAMPLES["paged_attention"]
    arguments = case.arguments(torch.float16)
    arguments["cu_seqlens_q"][entry] = bad
    run_with_bad_index(case, backend, arguments)


@each_backend
@pytest.mark.parametrize("op", OPS)
def test_blocks_behind_the_window_may_be_gone(op, backend):
    def build(draw):
        arguments = SAMPLES[op].build(draw) | {"window": 6}
        table = arguments["block_table"][SEQUENCE[op]]
        for cache in ("k_cache", "v_cache"):
            arguments[cache][table[2], :2] = math.nan
        table[:2] = -1
        return arguments

    prove(builtin(op, "freed blocks", build), backend)


@pytest.mark.parametrize("op", OPS)
def test_garbage_in_unused_slots_changes_no_bit(op, kernel_device):
    case = SAMPLES[op]
    with_nan = case.function(**on(kernel_device, case.arguments(torch.float16)))
    assert torch.equal(with_nan, case.function(**inputs(case, kernel_device)))


def test_decode_attention_is_the_three_ops_in_turn(kernel_device):
    fused, apart = (on(kernel_device, decoded(Draw(torch.float16), [1, 16, 40], 4, 2, 32)) for _ in range(2))
    caches, table, lengths = (apart["k_cache"], apart["v_cache"]), apart["block_table"], apart["seq_lens"]
    positions, rows = lengths - 1, torch.arange(4, device=kernel_device)
    q, k, v = ferrum.qk_norm_rope(apart["qkv"], positions, apart["cos_sin"], 2)
    ferrum.kv_cache_append(k, v, *caches, table[rows[:3], positions // 16] * 16 + positions % 16)
    assert_near(ferrum.decode_attention(**fused), ferrum.paged_attention(q, *caches, table, rows, lengths))
    assert_near((fused["k_cache"], fused["v_cache"]), caches)


def test_many_sequences(device):
    draw = Draw(torch.float16)
    qkv, k_cache, v_cache = (draw.normal(MANY, *shape, 16).to(device) for shape in ([3], [2, 1], [2, 1]))
    rows = torch.arange(MANY + 1, device=device)
    table, lengths = rows[:-1, None], torch.full((MANY,), 2, device=device)
    no_turn = cos_sin(1, 16).repeat(2, 1).to(device)
    fused = ferrum.decode_attention(qkv, no_turn, k_cache, v_cache, table, lengths)
    assert torch.equal(torch.cat([k_cache[:, 1], v_cache[:, 1]], dim=1), qkv[:, 1:])
    weights = (qkv[:, :1].float() @ k_cache[:, :, 0].float().mT / 4).softmax(-1)
    expected = (weights @ v_cache[:, :, 0].float()).half()
    assert_near(fused, expected)
    assert_near(ferrum.paged_attention(qkv[:, :1], k_cache, v_cache, table, rows, lengths), expected)


def test_one_block_of_many_millions_of_tokens(kernel_device):
    """As a cache without pages is. 256 such blocks would hold more than 2 ** 31."""
    q, row = (Draw(torch.float16).normal(*shape, 1, 16).to(kernel_device) for shape in ([2], [1, 1]))
    cache, bounds = row.expand(1, 2**24, 1, 16), torch.tensor([0, 2, -1], device=kernel_device)
    assert_near(ferrum.paged_attention(q, cache, cache, bounds[None, :1], bounds[:2], bounds[1:2]), row[0].expand_as(q))
