"""The overlap rules against a count of the elements themselves."""

import itertools
import random

import torch

from torch_ferrum.launch import Spec, coalesce
from torch_ferrum.ops import layout, overlap

CPU = torch.device("cpu")


def random_specs(count):
    rng = random.Random(0)
    for _ in range(count):
        dimensions = range(rng.randint(0, 3))
        shape, strides = [rng.randint(1, 4) for _ in dimensions], [rng.randint(0, 14) for _ in dimensions]
        yield Spec(tuple(shape), tuple(strides), torch.float16, CPU)


def offsets(shape, strides):
    """In row-major order."""
    return [
        sum(at * stride for at, stride in zip(index, strides, strict=True))
        for index in itertools.product(*map(range, shape))
    ]


def touched_bytes(spec, start=0):
    size = spec.dtype.itemsize
    return {start + offset * size + byte for offset in offsets(spec.shape, spec.strides) for byte in range(size)}


def test_no_repeated_element_is_missed():
    for spec in random_specs(2000):
        if len(set(offsets(spec.shape, spec.strides))) < spec.numel:
            assert overlap.repeats_elements(spec), spec


def test_slices_and_permutations_are_never_taken_for_repeats():
    for steps, order in itertools.product(itertools.product((1, 2, 3), repeat=3), itertools.permutations(range(3))):
        view = torch.empty(4, 5, 7)[:: steps[0], :: steps[1], :: steps[2]].permute(order)
        assert not overlap.repeats_elements(Spec.of(view))


def test_interleaving_is_exact_for_views_of_one_layout():
    for spec in random_specs(300):
        if not overlap.repeats_elements(spec):
            own = touched_bytes(spec)
            for distance in range(-2 * spec.span - 2, 2 * spec.span + 3, 2):
                assert overlap.interleave(spec, spec, distance) == own.isdisjoint(touched_bytes(spec, distance))


def test_interleaving_is_exact_for_views_that_differ_in_width():
    for widths in itertools.product(range(2, 6), repeat=2):
        first, second = (Spec((3, 2, width), (20, 7, 1), torch.float16, CPU) for width in widths)
        for distance in range(-120, 121, 2):
            apart = touched_bytes(first).isdisjoint(touched_bytes(second, distance))
            assert overlap.interleave(first, second, distance) == apart


def test_views_that_share_a_byte_never_count_as_interleaved():
    for first, second in itertools.pairwise(random_specs(1000)):
        for other, distance in itertools.product((second, first._replace(dtype=torch.float32)), range(-8, 9, 2)):
            if overlap.interleave(first, other, distance):
                assert touched_bytes(first).isdisjoint(touched_bytes(other, distance))


def test_coalescing_keeps_every_offset_in_order():
    for spec in random_specs(2000):
        expected = offsets(spec.shape, spec.strides)
        shape, (strides,) = coalesce(spec.shape, spec.strides)
        assert offsets(shape, strides) == expected
        assert spec.span == max(expected) + 1
        assert layout.dense(spec) == (expected == list(range(spec.numel)))
        if layout.matrix(spec):
            assert offsets(spec.matrix().shape, spec.matrix().strides) == expected
