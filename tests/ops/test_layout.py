"""The copies that stand between a kernel and an argument in a layout that it does not take."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_ferrum as ferrum
from torch_ferrum.launch import Spec
from torch_ferrum.ops import layout

SIZES = st.sampled_from([1, 2, 3, 8, 17])
SHAPES = st.lists(SIZES, max_size=3).flatmap(lambda few: st.permutations([*few, 140]) | st.just(few))


def view(data, shape, dtype):
    """Random values of `shape`, with its axes in any order and with gaps, and all the memory around them."""
    order = data.draw(st.permutations(range(len(shape))))
    margin, step = data.draw(st.integers(0, 1)), data.draw(st.sampled_from([1, 1, 2]))
    steps = [step if axis == order[-1] else 1 for axis in range(len(shape))]
    sizes = [size * step + margin for size, step in zip(shape, steps, strict=True)]
    memory = torch.empty_permuted(sizes, order, dtype=dtype).copy_(torch.randint(100, sizes))
    return memory[tuple(slice(margin, None, step) for step in steps)], memory


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data(), shape=SHAPES)
def test_a_copy_writes_the_view_and_nothing_else(dtype, data, shape):
    (source, _), (target, memory) = view(data, shape, dtype), view(data, shape, dtype)
    before = memory.clone()
    layout.copy(Spec.of(target), Spec.of(source))(target, source)
    before.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
    assert torch.equal(memory, before)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 0, 1), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
def test_a_turned_copy_on_each_back_end(order, dtype, kernel_device):
    source = torch.randint(100, (17, 70, 83), device=kernel_device).to(dtype)[:, 1:, 2:].permute(order)
    memory = source.new_zeros([size + 1 for size in source.shape])
    target = memory[:-1, :-1, :-1]
    layout.copy(Spec.of(target), Spec.of(source))(target, source)
    assert torch.equal(memory, torch.nn.functional.pad(source, (0, 1) * 3))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(data=st.data(), shapes=st.tuples(SHAPES, SHAPES), overlapping=st.booleans())
def test_any_slice_between_any_views(data, shapes, overlapping):
    src = view(data, shapes[0], torch.int32)[0]
    dst = src if overlapping else view(data, shapes[1], torch.int32)[0]
    length = data.draw(st.integers(0, min(src.numel(), dst.numel())))
    start, place = (data.draw(st.integers(0, each.numel() - length)) for each in (src, dst))
    expected = dst.flatten().clone()
    expected[place : place + length] = src.flatten()[start : start + length]
    ferrum.copy_slice(src, start, dst, place, length)
    assert torch.equal(dst.flatten(), expected)


def test_a_matrix_is_copied_onto_its_transpose(device):
    x = torch.randn(40, 40, device=device)
    expected = x.T.clone()
    ferrum.copy_slice(x.T, 0, x, 0, x.numel())
    assert torch.equal(x, expected)
