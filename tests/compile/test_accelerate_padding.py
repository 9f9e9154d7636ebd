"""An accelerated encoder skips padding only as far as it may."""

import weakref

import pytest
import torch
from accelerated_models import assert_close, is_fused, padded_batch, pair

from torch_ferrum.nn.acceleration import padding

pytestmark = pytest.mark.usefixtures("without_derivatives")


def masks():
    keys, starts = torch.arange(40), torch.tensor([0, 3, 17, 30])[:, None, None, None]
    right, left = (each.expand(4, 1, 40, 40) for each in (keys < 40 - starts, keys >= starts))
    holed, stepped, empty = right.clone(), right.clone(), right.clone()
    holed[2, ..., 5], stepped[3, 0, 39, 20], empty[1] = False, True, False
    ranges = {"right": right, "left": left.clone(), "both": left & (keys < 39)}
    others = {"a hole": holed, "one query differs": stepped, "causal": right.tril(), "shared": right[1:2]}
    others["one empty"] = empty
    return [pytest.param(mask, name in ranges, id=name) for name, mask in (ranges | others).items()]


@pytest.fixture
def ragged_calls(monkeypatch):
    """Makes every mask count as large."""
    calls, attempt = [], padding.attempt
    monkeypatch.setattr(padding, "wins", lambda *args: True)
    monkeypatch.setattr(padding, "attempt", lambda op, *args: calls.append(op) or attempt(op, *args))
    return calls


@pytest.mark.parametrize(("mask", "is_range"), masks())
@pytest.mark.parametrize("length", [40, 37])
def test_the_keys_of_padding_are_skipped_and_its_queries_are_not(mask, is_range, length, device, ragged_calls):
    fast, plain = (model.encoder.layer[0] for model in pair("bert", device, intermediate_size=96))
    x, mask = torch.randn(4, length, 64, device=device), mask.to(device)[..., -length:, -length:]
    assert_close(fast(x, mask), plain(x, mask))
    assert ragged_calls == ["varlen_attention"] * is_range


@pytest.mark.parametrize(("mask", "is_range"), masks())
def test_padding_is_skipped_altogether_on_request(mask, is_range, device, ragged_calls):
    fast, plain = (model.encoder for model in pair("bert", device, skip_padding=True, intermediate_size=96))
    x, mask = torch.randn(4, 40, 64, device=device), mask.to(device)
    expected = plain(x, mask).last_hidden_state
    assert_close(fast(x, mask).last_hidden_state, expected * mask[:, 0, 0, :, None] if is_range else expected)


def mixing_neighbours(layer, x):
    return layer.output(layer.intermediate(torch.cat([x[:, 1:], x[:, :1]], 1)), x)


def scaling_by_length(layer, x):
    return layer.output(layer.intermediate(x * x.shape[1]), x)


def regrouping(layer, x):
    batch, tokens, width = x.shape
    return layer.output(layer.intermediate(x.reshape(tokens, batch, width).transpose(0, 1)), x)


@pytest.mark.parametrize("feed_forward", [mixing_neighbours, scaling_by_length, regrouping])
def test_padding_stays_where_the_places_of_tokens_matter(feed_forward, ragged_calls, monkeypatch):
    fast, plain = pair("bert", skip_padding=True, intermediate_size=96)
    monkeypatch.setattr(type(plain.encoder.layer[0]), "feed_forward_chunk", feed_forward)
    assert_close(fast(**padded_batch())[0], plain(**padded_batch())[0])
    assert is_fused(fast, **padded_batch())


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("hidden", [slice(5, None), slice(2, 3)], ids=["padding", "a hole"])
def test_a_mask_may_change_in_place(hidden, skip_padding, device, ragged_calls):
    models = pair("bert", device, skip_padding=skip_padding, intermediate_size=96)
    fast, plain = (model.encoder.layer[0] for model in models)
    x, mask = torch.randn(2, 8, 64, device=device), torch.ones(2, 1, 8, 8, dtype=torch.bool, device=device)
    fast(x, mask)
    mask.data[1, ..., hidden] = False  # which leaves its version as it was
    kept = mask[:, 0, 0, :, None] if skip_padding and hidden.stop is None else 1
    for _ in range(2):
        assert_close(fast(x, mask), plain(x, mask) * kept)


def test_the_layers_share_one_reading_of_the_mask_which_ends_with_it(ragged_calls, monkeypatch):
    fast, _ = pair("bert", skip_padding=True, intermediate_size=96)
    readings, read = [], padding._Runs
    monkeypatch.setattr(padding, "_Runs", lambda mask: readings.append(weakref.ref(runs := read(mask))) or runs)
    fast(**padded_batch())
    assert len(ragged_calls) > 1
    assert [reading() for reading in readings] == [None]
