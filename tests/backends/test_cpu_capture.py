"""The CPU's launch list."""

import gc
import threading

import pytest
import torch
from proving import run_python

import torch_ferrum as ferrum
from torch_ferrum.ops.capture import compile_ahead


def layers(x, weight, count):
    for _ in range(count):
        x = ferrum.gemm(ferrum.gelu(ferrum.rms_norm(x, None)), weight, residual=x)
    return x


def mixed(x):
    y = ferrum.softmax(x.T).T.reshape(-1)  # a staged copy, a view and a copying reshape
    y = torch.cat([y, torch.arange(3) + torch.tensor([1.0, 2.0, 3.0])]).to(torch.float16)
    y[1:3] = 5
    ferrum.scale_inplace(y[::2], 2.0)
    values, order = y.sort(stable=True)
    return ferrum.gelu(values), y[order].unsqueeze_(0), torch.add(y, 1, out=y.new_empty(0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torch_ops_replay_between_launches(mode):
    with mode():
        captured = ferrum.capture(mixed, torch.zeros(4, 6))
    gc.collect()
    for _ in range(2):
        x = torch.randn(4, 6)
        torch.testing.assert_close(captured(x), mixed(x), rtol=0, atol=0)


def test_recording_runs_nothing():
    x = torch.ones(5)
    captured = ferrum.capture(lambda x: (ferrum.scale_inplace(x, 2.0), x.add_(1)), x)
    assert x.tolist() == [1] * 5
    captured.replay()
    assert x.tolist() == [3] * 5


def test_memory_does_not_grow_with_depth():
    x, weight = torch.randn(8, 64), torch.randn(64, 64) / 8
    shallow, deep = (ferrum.capture(lambda x, count=count: layers(x, weight, count), x) for count in (3, 30))
    assert deep._recording.memory.nbytes() <= 1.5 * shallow._recording.memory.nbytes() < 12 * x.nbytes
    assert torch.equal(deep.replay(), layers(x, weight, 30))


def test_a_smaller_capture_shares_memory():
    weight = torch.randn(64, 64) / 8
    large = ferrum.capture(lambda x: layers(x, weight, 3), torch.randn(8, 64))
    small = ferrum.capture(lambda x: layers(x, weight, 3), torch.randn(2, 64), share_memory_with=large)
    assert small._recording.memory is large._recording.memory
    for captured in (large, small):
        assert torch.equal(captured.replay(), layers(*captured.inputs, weight, 3))


def test_an_intermediate_that_the_function_keeps_is_not_reused():
    kept, x, weight = [], torch.randn(8, 64), torch.randn(64, 64) / 8

    def function(x):
        kept.append(ferrum.gelu(x))
        return layers(kept[0], weight, 3)

    ferrum.capture(function, x).replay()
    assert torch.equal(kept[0], ferrum.gelu(x))


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        torch.nonzero,
        str,
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
    ],
)
def test_reading_values_is_refused(read):
    with pytest.raises(RuntimeError, match="must not read a tensor's values on the host"):
        ferrum.capture(lambda x: read(ferrum.gelu(x)), torch.ones(3))
    assert ferrum.argmax(torch.arange(3.0)) == 2


def test_a_bad_index_raises_on_replay():
    table = torch.randn(4, 8)
    captured = ferrum.capture(lambda ids: ferrum.embedding_lookup(table, ids), torch.tensor([0]))
    with pytest.raises(IndexError, match=r"ferrum.embedding_lookup: ids must hold values from 0 to 3, got 4"):
        captured(torch.tensor([4]))
    assert torch.equal(captured(torch.tensor([3])), table[3:])


def test_other_threads_keep_running():
    x = torch.ones(3)

    def function():
        thread = threading.Thread(target=ferrum.scale_inplace, args=(x, 2.0))
        thread.start()
        thread.join()

    ferrum.capture(function, device="cpu").replay()
    assert x.tolist() == [2] * 3


def test_compile_ahead_launches_nothing():
    x = torch.ones(3)
    with compile_ahead(x.device):
        ferrum.scale_inplace(x, 2.0)
    assert x.tolist() == [1] * 3


def test_updates_in_place_do_not_import_the_compiler():
    code = """
import sys, torch, torch_ferrum
x, y = torch.tensor([[-1, 2]]), torch.zeros(1, 2, dtype=torch.int64)
torch_ferrum.capture(lambda x: torch.clamp(x, min=0, out=y).add_(x[0], alpha=2), x).replay()
print(y.tolist(), "torch._dynamo" in sys.modules)
"""
    assert run_python(code).strip() == "[[-2, 6]] False"
