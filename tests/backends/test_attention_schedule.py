"""How the GPU's attention divides a ragged batch. Without a GPU, the schedule's kernel runs in Triton's interpreter."""

import contextlib
import itertools
import math
import random

import pytest
import torch

pytest.importorskip("triton")

from proving import inputs, named

from torch_ferrum.launch import Spec
from torch_ferrum.ops.registry import triton_on_cpu
from torch_ferrum.same_batch import same_batch
from torch_ferrum.triton.attention import schedule
from torch_ferrum.triton.attention.choices import UNLIMITED
from torch_ferrum.triton.runtime.launcher import Kernel, watching

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TILE, WORKERS = 32, 132 / 8


def scheduled(sequences, padding=0, window=UNLIMITED, lookahead=0, ordered=True, listed="all"):
    """The items and the merges for sequences of (queries, keys)."""
    starts = torch.tensor([0, *itertools.accumulate(queries for queries, _ in sequences)], device=DEVICE)
    lengths = torch.tensor([keys for _, keys in sequences], device=DEVICE)
    tokens = int(starts[-1]) + padding
    height, tiles = (1, len(sequences)) if listed == "decodes" else (TILE, tokens // TILE + len(sequences) + 1)
    most_items, first, words = tiles + math.floor(schedule.MAX_WAVES.value * WORKERS) + 1, schedule.ITEMS.value, 16
    table = torch.full((first + most_items * words + tokens * 4,), -7, dtype=torch.int32, device=DEVICE)
    sizes = {"sequences": len(sequences), "tokens": tokens, "capacity": 2**20, "most_items": most_items}
    options = {"window": window, "lookahead": lookahead, "most_splits": 128, "workers": WORKERS}
    pointers = (*map(Spec.of, (table, starts, lengths)), None)
    kernel = Kernel(
        schedule.write_schedule,
        tiles,
        *pointers,
        **sizes,
        **options,
        TOKENS=height,
        LANES=128,
        ORDERED=ordered,
        LISTED=listed,
    )
    kernel(table, starts, lengths, None)
    item_count, claimed, merge_count = table[:3].tolist()
    assert claimed == 0 <= item_count <= most_items
    items = table[first:][: item_count * words].view(-1, words)[:, : len(schedule.Item._fields)].tolist()
    merges = table[first + most_items * words :].view(-1, 4)[:merge_count, :3].tolist()
    return [schedule.Item(*each) for each in items], [schedule.Merge(*each) for each in merges]


def random_batch(seed):
    draw = random.Random(seed)
    queries = [draw.choice([0, 1, 1, 1, 6, draw.randrange(90)]) for _ in range(draw.randrange(1, 7))]
    sequences = [(count, max(count + int(2 ** draw.uniform(0, 16)) - 9, 0)) for count in queries]
    band = {"window": draw.choice([UNLIMITED, 700]), "lookahead": draw.choice([0, 0, 40, UNLIMITED])}
    return sequences, draw.choice([1, 40]), band


def owners_of(sequences, padding):
    """Each token's sequence, its position and the sequence's keys."""
    numbered = enumerate([*sequences, (padding, 0)])
    return dict(enumerate((s, keys - count + at, keys) for s, (count, keys) in numbered for at in range(count)))


def assert_each_key_once(items, merges, owners, band):
    assert {item.token + at for item in items for at in range(item.tokens)} == set(owners)
    slots = {}
    for token, (sequence, position, keys) in owners.items():
        own = sorted((item for item in items if 0 <= token - item.token < item.tokens), key=lambda item: item.slot)
        assert {(item.sequence, item.position + token - item.token, item.splits, item.sound) for item in own} == {
            (sequence, position, len(own), 1)
        }
        assert all(before.end == after.start for before, after in itertools.pairwise(own))
        start, end = max(position + 1 - band["window"], 0), min(position + 1 + band["lookahead"], keys)
        assert start >= end or 0 <= own[0].start <= start < end <= own[-1].end <= keys
        if len(own) > 1:
            slots[token] = [item.slot + (token - item.token) * item.splits for item in own]
    assert {merge.token: list(range(merge.slot, merge.slot + merge.splits)) for merge in merges} == slots
    assert sorted(itertools.chain(*slots.values())) == list(range(sum(map(len, slots.values()))))


@pytest.mark.parametrize(("seed", "ordered"), [*((seed, True) for seed in range(8)), (8, False)])
def test_each_query_gets_each_of_its_keys_once(seed, ordered):
    sequences, padding, band = random_batch(seed)
    listed = scheduled(sequences, padding, **band, ordered=ordered)
    assert_each_key_once(*listed, owners_of(sequences, padding), band)


@pytest.mark.parametrize("seed", range(6))
def test_decodes_and_prefills_make_up_the_batch(seed):
    sequences, padding, band = random_batch(seed)
    owners, decoding = owners_of(sequences, padding), {s for s, (count, _) in enumerate(sequences) if count == 1}
    for kind in ("decodes", "prefills"):
        own = {token: owner for token, owner in owners.items() if (owner[0] in decoding) == (kind == "decodes")}
        assert_each_key_once(*scheduled(sequences, padding, **band, listed=kind), own, band)


@pytest.mark.parametrize(
    ("sequences", "splits"),
    [
        ([(6, 8192)], {16}),
        ([(6, 8192)] * 8, {2}),
        ([(64, 16384)], {8}),
        ([(128, 128)] * 4, {1}),
        ([(1, 700)] * 33, {1}),
    ],
)
def test_keys_are_split_just_enough_to_fill_the_card(sequences, splits):
    assert {item.splits for item in scheduled(sequences)[0]} == splits


def test_one_long_sequence_does_not_hold_up_the_rest():
    items, _ = scheduled([(1, 300)] * 10 + [(1, 100_000)] + [(1, 900)] * 10)
    keys = [item.end - item.start for item in items]
    assert max(keys) < 1.25 * sum(keys) / WORKERS
    assert keys[-20:] == [900] * 10 + [300] * 10


@pytest.mark.parametrize("window", [1, UNLIMITED])
def test_an_empty_item_has_no_keys(window):
    items, _ = scheduled([(0, 500), (TILE, 96), (TILE, 96)], window=window, ordered=False)
    assert {(item.start, item.end) for item in items if not item.tokens} == {(0, 0)}


def test_layers_share_a_schedule_only_within_one_batch():
    case, launched = named("paged_attention", "mixed"), []
    arguments = inputs(case, DEVICE)
    other = arguments | {"seq_lens": (arguments["seq_lens"] - 1).clamp(min=0)}
    with contextlib.nullcontext() if DEVICE == "cuda" else triton_on_cpu():
        expected = [case.function(**each) for each in (arguments, other)]
        with watching(lambda name, tensors: launched.append(name)):
            with same_batch():
                outputs = [case.function(**each) for each in (arguments, other) * 2]
            assert launched.count("write_schedule") == 2
            case.function(**arguments)
    assert launched.count("write_schedule") == 3
    assert all(map(torch.equal, outputs, expected * 2))
