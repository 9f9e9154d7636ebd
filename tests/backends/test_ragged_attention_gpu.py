"""Attention for ragged batches, at sizes that only a GPU can run."""

import dataclasses
import random

import pytest
import torch
from proving import named, needs_gpu, on

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.quant.heads import pack_heads
from torch_ferrum.testing import Draw, check_all
from torch_ferrum.testing.cases.paged import decoded, paged

pytestmark = needs_gpu


def mix(draw, count):
    queries = [draw.choice([0, 1, 1, 1, 1, 5, 17, draw.randrange(300)]) for _ in range(count)]
    return [(each, each + int(2 ** draw.uniform(0, 12))) for each in queries]


def assert_right(result, arguments, op="paged_attention"):
    """Each row is judged alone, so that a wrong one cannot hide among thousands."""
    exact = {name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in arguments.items()}
    expected = named(op, "long context" if op == "decode_attention" else "mixed").reference(**exact)
    assert ((result - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "options"),
    [
        (32, 8, 128, {}),
        (28, 4, 128, {"window": 500}),
        (6, 6, 64, {"block_size": 48}),
        (8, 2, 256, {}),
        (8, 2, 128, {"int8": True}),
        (8, 2, 36, {"value_size": 20}),
        (8, 2, 36, {"value_size": 20, "int8": True}),
        (16, 1, 576, {"value_size": 512}),
    ],
)
def test_random_mixes(heads, kv_heads, size, options):
    draw, options = random.Random(size), dict(options)
    is_int8 = options.pop("int8", False)
    for count in (1, 3, 9, 60, 110):
        arguments = on("cuda", paged(Draw(torch.bfloat16), mix(draw, count), heads, kv_heads, size, 70, **options))
        if is_int8:
            arguments |= {name: pack_heads(arguments[name]) for name in ("k_cache", "v_cache")}
        first = ferrum.paged_attention(**arguments)
        assert_right(first, arguments)
        assert all(torch.equal(first, ferrum.paged_attention(**arguments)) for _ in range(20))


def test_more_sequences_than_the_schedule_orders():
    arguments = on("cuda", paged(Draw(torch.bfloat16), [(n % 4, n % 37 + 3) for n in range(2100)], 4, 1, 64))
    assert_right(ferrum.paged_attention(**arguments), arguments)


def test_decoding_a_lopsided_batch():
    arguments = on("cuda", decoded(Draw(torch.bfloat16), [40, 30_000, 0, 1, 129, 700, 17, 2049], 8, 2, 128))
    offered = []
    with tuning.forced(lambda op, offer: offered.append(offer.default) or offer.default):
        result = ferrum.decode_attention(**arguments)
    assert offered[0].split("-")[5] == "0"  # its splits are scheduled
    assert_right(result, arguments, "decode_attention")


def test_a_captured_call_serves_any_batch_from_the_kernel_just_before():
    """The schedule is worked out before the wait for that kernel, and must notice that its bounds have changed."""
    arguments = on("cuda", paged(Draw(torch.bfloat16), [(100, 3000)] * 4, 32, 8, 128))
    for name in ("k_cache", "v_cache"):
        arguments[name].nan_to_num_()
    ballast = torch.ones(1 << 24, device="cuda")
    new = {name: arguments[name].clone() for name in ("cu_seqlens_q", "seq_lens")}

    def step():
        ferrum.scale_inplace(ballast, -1.0)
        for name, bounds in new.items():
            ferrum.copy_slice(bounds, 0, arguments[name], 0, len(bounds))
        return ferrum.paged_attention(**arguments)

    captured = ferrum.capture(step, device="cuda")
    for starts, lengths in [
        ([0, 1, 2, 3, 400], [3000, 5, 900, 397]),
        ([0, 6, 6, 6, 6], [2999, 0, 0, 0]),
        ([0, 100, 200, 300, 400], [100, 200, 3000, 100]),
    ]:
        new["cu_seqlens_q"].copy_(torch.tensor(starts))
        new["seq_lens"].copy_(torch.tensor(lengths))
        assert_right(captured.replay(), arguments)


@pytest.mark.parametrize("name", ["mixed and long", "few queries after a long context", "prompts among many decodes"])
def test_every_candidate_passes_the_kit(name):
    case = dataclasses.replace(named("paged_attention", name), dtypes=(torch.bfloat16,))
    results = list(check_all([case], ["cuda"], candidates=True))
    assert len(results) > 2
    assert [str(result) for result in results if result.status != "passed"] == []
