import math

import pytest
import torch
from proving import (
    MANY,
    SAMPLES,
    each_backend,
    each_case,
    inputs,
    on,
    prove,
)

import torch_ferrum as ferrum
from torch_ferrum.ops.sampling import SEED_STEP, penalize
from torch_ferrum.testing import Draw, builtin
from torch_ferrum.testing.cases.sampling import ALL, logits, sampled


@each_case("argmax", "sample")
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


def test_many_rows(device):
    prove(builtin("argmax", "many rows", logits, MANY, 5), device.type)
    prove(builtin("sample", "many rows", sampled, MANY, 5, "temperature", "top_k"), device.type)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 8, 2, 4, 1]),
        ({"temperature": 0.5}, [1, 64, 4, 16, 1]),
        ({"top_k": 4}, [1, 8, 2, 4, 0]),
        ({"top_p": 0.7}, [0, 8, 0, 4, 0]),
        ({"min_p": 0.2}, [0, 8, 2, 4, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 8, 0, 0, 0]),
    ],
    ids=str,
)
def test_frequencies(settings, weights, device):
    draws = 20_000
    scores = torch.tensor([1.0, 8, 2, 4, 1], device=device).log().expand(draws, -1)
    settings = {name: torch.full((draws,), value, device=device) for name, value in settings.items()}
    counts = ferrum.sample(scores, torch.arange(draws, device=device), **settings).bincount(minlength=5).cpu()
    share = torch.tensor(weights) / sum(weights)
    assert ((counts - draws * share).abs() <= 4 * (draws * share * (1 - share)).sqrt()).all()


def test_top_k_of_one_is_argmax(device):
    arguments = on(device, sampled(Draw(torch.float16), 8, 50_257, levels=9_000))
    top_k = torch.ones(8, dtype=torch.int64, device=device)
    assert torch.equal(ferrum.sample(**arguments, top_k=top_k), ferrum.argmax(arguments["logits"]))


def test_a_row_depends_only_on_its_own_seed(device):
    together, apart = (inputs(SAMPLES["sample"], device) for _ in range(2))
    alone = [ferrum.sample(**{name: x[row].clone() for name, x in apart.items()}) for row in range(12)]
    assert torch.equal(ferrum.sample(**together), torch.stack(alone))


@pytest.mark.parametrize("seeded", [True, False])
def test_draws_advance_in_a_capture(seeded, device):
    flat, seeds = torch.zeros(2, 1000, device=device), torch.arange(2, device=device) if seeded else None
    captured = ferrum.capture(lambda: ferrum.sample(flat, seeds), device=device)
    drawn = torch.stack([captured.replay().clone() for _ in range(100)])
    assert min(len(column.unique()) for column in drawn.T) > 70
    assert not torch.equal(*drawn.T)


def test_torchs_generator_supplies_missing_seeds(device):
    def draw(seed):
        torch.manual_seed(seed)
        return ferrum.sample(torch.zeros(2, 1000, device=device)).tolist()

    assert draw(1) == draw(1) != draw(2)


def _undo_mix(bits, width, steps, last_shift):
    def undo_shift(value, shift):
        undone = value
        for _ in range(width // shift):
            undone = value ^ (undone >> shift)
        return undone

    bits = undo_shift(bits, last_shift)
    for shift, factor in reversed(steps):
        bits = undo_shift(bits * pow(factor, -1, 2**width) % 2**width, shift)
    return bits


def seed_for(bits, token):
    """A seed whose next draw gives `token` these 32 random bits."""
    for _ in range(2):
        bits = _undo_mix(bits, 32, [(16, 0x85EBCA6B), (13, 0xC2B2AE35)], 16)
    seed = _undo_mix(bits ^ token, 64, [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], 31)
    return (seed - SEED_STEP + 2**63) % 2**64 - 2**63


def test_the_most_extreme_draws(kernel_device):
    """All zeros give the largest noise, 22.9, and all ones the smallest, -2.8. Neither may be infinite."""
    rows = [(0, -10.0, 1), (0, -100.0, 0), (0, -math.inf, 0), (2**32 - 1, 50.0, 1)]
    scores = torch.tensor([[0, logit] for _, logit, _ in rows], device=kernel_device)
    seeds = torch.tensor([seed_for(bits, token=1) for bits, _, _ in rows], device=kernel_device)
    assert ferrum.sample(scores, seeds).tolist() == [token for _, _, token in rows]


@each_backend
@pytest.mark.parametrize("value", [math.nan, -1.0, 0.0, 1e-30, math.inf])
def test_senseless_settings_still_draw_an_allowed_token(value, backend):
    arguments = sampled(Draw(torch.float16), 12, 301, *ALL)
    for row, name in enumerate(["temperature", "top_p", "min_p", "repetition_penalty"]):
        arguments[name][row + 2] = value
    arguments["top_k"][6] = -7
    with backend.active():
        tokens = ferrum.sample(**on(backend.device, arguments)).cpu()
    assert arguments["mask"].gather(1, tokens[:, None]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("repeats", [False, True])
def test_the_repetition_penalty_scales_before_the_others_subtract(dtype, repeats, device):
    scores = torch.randn(3, 40_010).to(device, dtype)[:, 1:-2]
    scores[:, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    counts = torch.randint(-6, 4, (3, 50_000)).relu().float().to(device)[:, : scores.shape[1]]
    frequency, presence, factor = torch.tensor([[0.25, 0, -2], [0.7, 0, -1], [1.3, 1, 0.5]], device=device)
    seen = torch.rand(scores.shape, device=device) < 0.1 * repeats
    expected = scores.float()
    expected = torch.where(seen & (expected > 0), expected / factor[:, None], expected)
    expected = torch.where(seen & (expected < 0), expected * factor[:, None], expected)
    expected = expected - counts * frequency[:, None] - (counts > 0) * presence[:, None]
    actual = penalize(scores, counts, frequency, presence, *((factor, seen) if repeats else (None, None)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
