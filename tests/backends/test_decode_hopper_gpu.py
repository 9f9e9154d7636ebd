"""Hopper's persistent kernel for decoding, which the kit's small batches get only if it is asked for."""

import math
import random

import pytest
import torch

pytest.importorskip("triton")

from proving import named, on

import torch_ferrum as ferrum
from torch_ferrum.same_batch import same_batch
from torch_ferrum.testing import Draw, builtin, check
from torch_ferrum.testing.cases.paged import decoded, paged
from torch_ferrum.testing.runs import forcing
from torch_ferrum.triton.attention.choices import SCHEDULED_STAGES

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = pytest.mark.skipif(not IS_HOPPER, reason="needs Hopper")

CASES = {
    "decode_attention": [
        "long context",
        "large batch",
        "window in a long context",
        "window of 1",
        "padding rows, int64",
        "partial, head size 80",
        "71 heads over 1",
        "sinks and softcap",
        "extreme sinks, split context",
        "huge logits",
        "values from keys, normed",
        "only queries, which grow",
    ],
    "paged_attention": ["as many tokens as sequences", "nothing visible", "decode, window in a long context"],
    "paged_attention.lse": ["sinks, decode, long context"],
}


def log_normal_lengths(count):
    draw = random.Random(count)
    return [9000, 0, *(int(draw.lognormvariate(5.8, 1)) for _ in range(count - 2))]


def assert_passes(case, dtype=torch.bfloat16, candidate=SCHEDULED_STAGES.name):
    result = check(case, "cuda", dtype, candidate=candidate)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op, names in CASES.items() for name in names])
def test_case(op, name):
    assert_passes(named(op, name))


@pytest.mark.parametrize("count", [3, 40, 200])
def test_programs_take_many_items_and_merge_their_splits(count):
    assert_passes(builtin("decode_attention", "lopsided", decoded, log_normal_lengths(count), 32, 8, 128))


def test_pages_of_several_runs_in_float16():
    case = builtin("decode_attention", "pages of 48", decoded, log_normal_lengths(9), 7, 1, 128, block_size=48)
    assert_passes(case, torch.float16)


def test_more_sequences_than_the_schedule_orders():
    assert_passes(builtin("decode_attention", "many", decoded, [n % 37 for n in range(2100)], 4, 2, 64))


@pytest.mark.parametrize("prompts", [[], [(300, 300), (40, 2000)]])
def test_layers_that_share_a_schedule_find_its_counts_reset(prompts):
    sequences = [(1, length) for length in log_normal_lengths(100)] + prompts
    arguments = on("cuda", paged(Draw(torch.bfloat16), sequences, 32, 8, 128))
    layers = [arguments | {"q": arguments["q"].roll(shift, 0)} for shift in range(3)]
    expected = [ferrum.paged_attention(**each) for each in layers]
    with same_batch():
        results = [ferrum.paged_attention(**each) for each in layers * 10]
    assert all(map(torch.equal, results, expected * 10))


@pytest.mark.parametrize(("name", "at"), [("block_table", (0, 0)), ("block_table", (0, 300)), ("seq_lens", 0)])
@pytest.mark.parametrize("bad", [-1, 2**31 - 1])
def test_a_bad_index_spoils_only_its_sequence(name, at, bad):
    arguments = on("cuda", decoded(Draw(torch.bfloat16), log_normal_lengths(40), 32, 8, 128))
    with forcing(SCHEDULED_STAGES.name):
        expected = ferrum.decode_attention(**arguments)
        expected[0], arguments[name][at] = math.nan, bad
        torch.testing.assert_close(ferrum.decode_attention(**arguments), expected, rtol=1e-2, atol=1e-2, equal_nan=True)
