"""The tuner's verdicts, on planted candidates."""

import itertools
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from tuning_support import gelu, rig, tune  # noqa: F401

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.launch import Spec
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.ops.kv_cache import kv_cache_append_reference
from torch_ferrum.tuning import trial

# ruff: noqa: F811

BOTH = {"trusted": gelu, "fast": gelu}


@pytest.mark.parametrize(
    ("reference", "candidate", "expected"),
    [
        ([1, -20, 0], [1.125, -20.125, 0.125], True),
        ([1, -20, 0], [1.5, -20, 0], False),
        ([1, -20, 0], [1, -20.25, 0], False),
        ([0.01, -0.02], [0, 0], False),
        ([0, 0], [0, 0], True),
        ([0, 0], [0, 0.001], False),
        ([1, 2], [[1, 2]], False),
        ([1, 2], [1, math.nan], False),
        ([1, math.inf], [1, math.inf], False),
        ([3e38, 3e38], [3e38, 3e38], True),
        ([], [], True),
    ],
)
def test_equivalent(reference, candidate, expected):
    pair = (torch.tensor(values, dtype=torch.bfloat16) for values in (reference, candidate))
    assert tuning.equivalent(*pair) is expected


def test_equivalent_sees_the_last_of_many_values():
    reference = torch.ones(2**20 + 3)
    assert not tuning.equivalent(reference, reference.index_fill(0, torch.tensor(2**20 + 2), 2))


def test_nothing_is_tuned_by_default(rig):
    rig.plant("gelu", BOTH)
    ferrum.gelu(rig.random(4, 8))
    assert rig.ran == ["trusted"]
    assert not tuning.results_file().exists()


def test_the_winner_runs_from_then_on(rig):
    rig.plant("gelu", BOTH)
    x = rig.random(4, 8)
    (result,) = tune(lambda: (ferrum.gelu(x), ferrum.gelu(x[:3])))
    assert result == ("gelu", "the problem", "trusted", "fast", {"trusted": 10, "fast": 1}, {})
    rig.ran.clear()
    torch.testing.assert_close(ferrum.gelu(x), F.gelu(x))
    assert not tune(lambda: ferrum.gelu(x))
    assert rig.ran == ["fast", "fast"]
    rig.costs["fast"] = 11
    assert [result.choice for result in tune(lambda: (ferrum.gelu(x), ferrum.gelu(x[:3])), retune=True)] == ["trusted"]


@pytest.mark.parametrize(
    ("default", "other", "choice"),
    [(10.1, 9.8, "trusted"), (10.1, 9.6, "other"), (5, 4.9, "default"), (5, 4.8, "other"), (9.9, 12, "default")],
)
def test_a_winner_beats_fallback_and_default_by_three_percent(rig, default, other, choice):
    launches = dict.fromkeys(["trusted", "default", "other"], gelu)
    rig.plant("gelu", launches, {"default": default, "other": other}, default="default")
    assert tune(lambda: ferrum.gelu(rig.random(4, 8)))[0].choice == choice


def test_a_lucky_streak_does_not_win(rig):
    rig.plant("gelu", BOTH, {"fast": itertools.chain([1] * 3, itertools.repeat(11)).__next__})
    assert tune(lambda: ferrum.gelu(rig.random(4, 8)))[0].choice == "trusted"


def test_a_busy_machine_does_not_unseat_the_default(rig):
    disturbed = itertools.chain([50] * 3, itertools.cycle([50, 50, 10]))
    rig.plant("gelu", BOTH, {"trusted": disturbed.__next__, "fast": 20})
    assert tune(lambda: ferrum.gelu(rig.random(4, 8)))[0].choice == "trusted"


def explode(*tensors):
    raise RuntimeError("does not compile")


def overrun(out, x):
    gelu(out, x)
    out.as_strided((out.numel() + 1,), (1,))[-1] = 0


WRONG = {
    "nan": lambda out, x: out.fill_(math.nan),
    "zeros": lambda out, x: out.zero_(),
    "half": lambda out, x: gelu(out[:2], x[:2]),
    "nothing": lambda out, x: None,
    "three percent off": lambda out, x: out.copy_(F.gelu(x) * 1.03),
    "rows swapped": lambda out, x: gelu(out, x.flip(0)),
    "overrun": overrun,
    "spoils its input": lambda out, x: (gelu(out, x), x.zero_()),
    "raises": explode,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WRONG)
def test_a_fast_wrong_candidate_is_dropped_and_never_saved(rig, caplog, name, dtype):
    rig.plant("gelu", {name: WRONG[name], "trusted": gelu, "right": gelu}, {"right": 5})
    x = torch.full((4, 8), 0.01, device=rig.device, dtype=dtype)  # small, and the same in every row
    with tuning.enabled() as results:
        out = ferrum.gelu(x)
    assert torch.equal(out, F.gelu(torch.full_like(x, 0.01)))
    assert (results[0].choice, list(results[0].dropped)) == ("right", [name])
    assert name not in rig.timed
    assert f"ferrum.gelu (the problem): dropped the candidate '{name}'" in caplog.text
    assert f'"{name}"' not in tuning.results_file().read_text()


def test_the_limit_suits_the_dtype(rig):
    rig.plant("gelu", {"trusted": gelu, "in half": lambda out, x: gelu(out, x.half())})
    assert "NMSE" in tune(lambda: ferrum.gelu(rig.random(4, 8)))[0].dropped["in half"]


def test_a_candidate_that_does_not_build_is_dropped(rig):
    rig.plant("gelu", {"trusted": gelu}, builders={"broken": explode})
    assert tune(lambda: ferrum.gelu(rig.random(4, 8)))[0].dropped == {"broken": "RuntimeError: does not compile"}


def test_a_wrong_default_loses_to_a_slower_fallback(rig):
    rig.plant("gelu", {"trusted": gelu, "zeros": WRONG["zeros"]}, default="zeros")
    assert tune(lambda: ferrum.gelu(rig.random(4, 8)))[0].choice == "trusted"


def test_integer_outputs_must_be_exact(rig):
    def shifted(by):
        return lambda out, x: out.copy_(x.argmax(-1) + by)

    rig.plant("argmax", {"trusted": shifted(0), "off by one": shifted(1), "nothing": WRONG["nothing"]})
    x = torch.eye(500, device=rig.device)[[1, 1]]  # 1 is also what a fresh scratch output holds
    assert set(tune(lambda: ferrum.argmax(x))[0].dropped) == {"off by one", "nothing"}


@pytest.mark.parametrize("name", ["nan", "half", "nothing", "raises"])
def test_a_broken_fallback_is_an_error(rig, name):
    rig.plant("gelu", {"trusted": WRONG[name], "fast": gelu})
    with pytest.raises(tuning.TuningError, match=r"gelu \(the problem\): the fallback 'trusted' fails its own check"):
        tune(lambda: ferrum.gelu(rig.random(4, 8)))
    assert not tuning.results_file().exists()


def test_a_missing_fallback_is_an_error(rig):
    rig.plant("gelu", {"fast": gelu}, default="fast")
    with pytest.raises(tuning.TuningError, match="the fallback 'trusted' is not a candidate"):
        ferrum.gelu(rig.random(4, 8))


def test_the_first_call_of_an_in_place_op_equals_the_second(rig):
    rig.plant("scale_inplace", {"trusted": lambda x: x.mul_(3), "fast": lambda x: x.mul_(3), "idle": lambda x: None})
    first, second = rig.random(4, 8), rig.random(4, 8)
    (result,) = tune(lambda: [ferrum.scale_inplace(x[:, ::2], 3) for x in (first, second)])
    assert (result.choice, list(result.dropped)) == ("fast", ["idle"])
    assert torch.equal(first, second)
    assert torch.equal(first, rig.random(4, 8) * torch.tensor([3, 1] * 4, device=rig.device))


@pytest.mark.parametrize("garbage", [math.nan, 0.0, 1.0])
def test_out_is_poisoned_whatever_it_holds(rig, garbage):
    def product(out, x, weight, *rest):
        out.copy_(x @ weight.T)

    rig.plant(
        "gemm", {"trusted": product, "fast": product, "skips zeros": lambda out, *a: product(out[:1], a[0][:1], a[1])}
    )
    x, weight = rig.random(2, 8) * torch.tensor([[1], [0]], device=rig.device), rig.random(4, 8)
    out = torch.full((2, 4), garbage, device=rig.device)
    (result,) = tune(lambda: ferrum.gemm(x, weight, out=out))
    assert (result.choice, list(result.dropped)) == ("fast", ["skips zeros"])
    torch.testing.assert_close(out, x @ weight.T)


@pytest.mark.parametrize("unused", [math.nan, 100.0])
def test_a_large_cache_neither_hides_an_error_nor_fakes_one(rig, unused):
    def stray(k, v, k_cache, v_cache, slots):
        kv_cache_append_reference(k, v, k_cache, v_cache, slots)
        v_cache[-1, -1, 0, 0] = 0

    def slightly_off(k, v, *rest):
        kv_cache_append_reference(k, v * 1.001, *rest)

    right = kv_cache_append_reference
    rig.plant("kv_cache_append", {"trusted": right, "fast": right, "stray": stray, "slightly off": slightly_off})
    k, caches = rig.random(1, 2, 8), [torch.full((64, 16, 2, 8), unused, device=rig.device) for _ in "kv"]
    (result,) = tune(lambda: ferrum.kv_cache_append(k, k, *caches, torch.tensor([5], device=rig.device)))
    assert (result.choice, set(result.dropped)) == ("fast", {"stray", "slightly off"})


def test_scratch_copies_lie_as_the_originals_do(rig):
    seen = []

    def add(x, y):
        seen.append((Spec.of(x), Spec.of(y), x.data_ptr() % 256, y.data_ptr() % 256))
        x.add_(y)

    rig.plant("add_inplace", {"trusted": add, "fast": add})
    x, y = rig.random(9, 16, dtype=torch.float16)[1:, 3::2].T, rig.random(9, dtype=torch.float16)[1:].expand(7, 8)
    assert tune(lambda: ferrum.add_inplace(x, y))[0].choice == "fast"
    assert set(seen) == {(Spec.of(x), Spec.of(y), x.data_ptr() % 256, y.data_ptr() % 256)}


def test_large_inputs_are_read_in_place_and_sparse_outputs_are_not_copied(rig, monkeypatch, caplog):
    monkeypatch.setattr(trial, "SMALL", 1024)
    sparse, addresses = rig.random(3, 4096)[:, :8], set()

    def noting(out, x):
        addresses.add(x.data_ptr())
        gelu(out, x)

    rig.plant("gelu", {"trusted": noting, "fast": noting})
    assert tune(lambda: ferrum.gelu(sparse))[0].choice == "fast"
    assert addresses == {sparse.data_ptr()}

    rig.plant("scale_inplace", dict.fromkeys(BOTH, lambda x: x.mul_(2)))
    assert not tune(lambda: ferrum.scale_inplace(sparse, 2))
    assert "sparse view" in caplog.text
    monkeypatch.setattr(rig.backend, "free_bytes", lambda device: 0)
    assert not tune(lambda: ferrum.scale_inplace(rig.random(4096), 2))
    assert "more than is free" in caplog.text


@pytest.mark.parametrize(("value", "reason"), [(math.nan, "not finite"), (math.inf, "not finite"), (0, "all zeros")])
def test_values_that_prove_nothing_put_tuning_off(rig, caplog, value, reason):
    rig.plant("gelu", {"trusted": gelu, "zeros": WRONG["zeros"], "fast": gelu}, {"fast": 5})
    x = torch.zeros(4, 8, device=rig.device)
    x[1, 2] = value
    with tuning.enabled() as results:
        for _ in range(2):
            torch.testing.assert_close(ferrum.gelu(x), F.gelu(x), equal_nan=True)
        assert not results
        ferrum.gelu(rig.random(4, 8))
    assert results[0].choice == "fast"
    assert caplog.text.count(reason) == 1


def test_overflow_is_no_fault_of_the_fallback(rig):
    rig.plant("scale_inplace", {"trusted": lambda x: x.mul_(1e4), "zeros": lambda x: x.zero_()})
    x = torch.full((8,), 100, dtype=torch.float16, device=rig.device)
    assert not tune(lambda: ferrum.scale_inplace(x, 1e4))
    assert x.isinf().all()


def test_a_bad_index_raises_as_it_does_untuned(rig):
    def refuse(*tensors):
        raise IndexError("id 9 is outside the table")

    rig.plant("embedding_lookup", dict.fromkeys(BOTH, refuse))
    with pytest.raises(IndexError, match="id 9"):
        tune(lambda: ferrum.embedding_lookup(rig.random(4, 8), torch.tensor([9], device=rig.device)))


@pytest.mark.parametrize("how", ["capture", "compile_ahead", "trace"])
def test_tuning_waits_for_a_plain_call(rig, how):
    rig.plant("gelu", BOTH)
    x = rig.random(4, 8)
    with tuning.enabled() as results:
        if how == "capture":
            torch.testing.assert_close(ferrum.capture(ferrum.gelu, x).replay(), F.gelu(x))
        elif how == "trace":
            make_fx(lambda x: ferrum.gelu(x))(x)
        else:
            with compile_ahead(rig.device):
                ferrum.gelu(x)
        assert rig.ran == ["trusted"]
        ferrum.gelu(x)
    assert results[0].choice == "fast"


def test_a_spent_budget_leaves_the_default(rig, caplog, monkeypatch):
    rig.plant("gelu", BOTH)
    monkeypatch.setattr("time.monotonic", lambda: len(rig.timed))
    assert not tune(lambda: ferrum.gelu(rig.random(4, 8)), budget=3)
    assert (len(rig.timed), rig.ran[-1]) == (3, "trusted")
    assert "the time budget is spent" in caplog.text
    with pytest.raises(ValueError, match="budget must be"):
        tune(None, budget=math.nan)


def test_tuning_leaves_grad_and_random_numbers_alone(rig):
    rig.plant("gelu", BOTH)
    x, state = rig.random(4, 8).requires_grad_(), torch.get_rng_state()
    assert tune(lambda: ferrum.gelu(x).sum().backward())
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.gelu(x).sum(), x)[0])


def test_two_threads_tune_a_problem_once(rig):
    rig.plant("gelu", BOTH)
    threads = [threading.Thread(target=ferrum.gelu, args=[rig.random(rows, 8)]) for rows in (3, 4)]
    assert len(tune(lambda: [[thread.start() for thread in threads], [thread.join() for thread in threads]])) == 1


@pytest.mark.parametrize("today", ["gone", "does not build", "does not launch"])
def test_a_saved_choice_that_cannot_run_gives_way_to_the_default(rig, today):
    rig.plant("gelu", BOTH)
    x = rig.random(4, 8)
    tune(lambda: ferrum.gelu(x))
    launches = {"trusted": gelu} | ({"fast": explode} if today == "does not launch" else {})
    rig.plant("gelu", launches, builders={"fast": explode} if today == "does not build" else None)
    torch.testing.assert_close(ferrum.gelu(x), F.gelu(x))
    rig.ran.clear()
    ferrum.gelu(x)
    assert rig.ran == ["trusted"]


def test_candidates_can_be_listed_and_forced(rig):
    rig.plant("gelu", BOTH)
    x = rig.random(4, 8)
    assert [list(offer.options) for offer in tuning.offered(lambda: ferrum.gelu(x))] == [["trusted", "fast"]]
    with tuning.forced(lambda op, candidates: "fast"):
        ferrum.gelu(x)
    ferrum.gelu(x)
    assert rig.ran == ["trusted", "fast", "trusted"]
    with tuning.forced(lambda op, candidates: "slow"), pytest.raises(tuning.TuningError, match="'slow' is not a"):
        ferrum.gelu(x)


def test_under_batch_invariance_only_equal_bits_count_and_results_are_kept_apart(rig):
    def nearly(out, x):
        gelu(out, x)
        out.mul_(1 + 2**-22)

    rig.plant("gelu", {"trusted": gelu, "nearly": nearly, "equal": gelu}, {"equal": 2})
    x = rig.random(4, 8)
    (ordinary,) = tune(lambda: ferrum.gelu(x))
    with ferrum.batch_invariant():
        (invariant,) = tune(lambda: ferrum.gelu(x))
    assert (ordinary.choice, invariant.choice) == ("nearly", "equal")
    assert "bits differ" in invariant.dropped["nearly"]
