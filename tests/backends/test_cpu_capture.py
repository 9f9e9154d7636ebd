"""The launch list of the CPU and Metal."""

import copy
import gc
import io
import multiprocessing.reduction
import pickle
import threading

import numpy as np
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
        lambda x: torch.Tensor([x[0], x[1]]),
        lambda x: x.tensor_split(x.long()),
        lambda x: x.apply_(abs),
        torch.Tensor.share_memory_,
        pickle.dumps,
        lambda x: torch.save({"x": x}, io.BytesIO()),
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


def test_an_op_that_refuses_zeros_can_be_captured():
    x, y = torch.tensor([7, 9]), torch.tensor([2, 4])
    assert ferrum.capture(lambda x, y: x // y + x % y, x, y)(x, y).tolist() == [4, 3]


def test_updates_in_place_do_not_import_the_compiler():
    code = """
import sys, torch, torch_ferrum
x, y = torch.tensor([[-1, 2]]), torch.zeros(1, 2, dtype=torch.int64)
torch_ferrum.capture(lambda x: torch.clamp(x, min=0, out=y).add_(x[0], alpha=2), x).replay()
print(y.tolist(), "torch._dynamo" in sys.modules)
"""
    assert run_python(code).strip() == "[[-2, 6]] False"


@pytest.fixture(params=["cpp", "metal_emulator"])
def recorded_back_end(request):
    if request.param == "metal_emulator":
        request.getfixturevalue("emulated_metal")


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(1 << 20)])
def test_a_replay_follows_memory_that_has_moved(move, recorded_back_end):
    x, weight, total = torch.randn(4, 64), torch.randn(64, 64), torch.zeros(4, 64)
    step = ferrum.capture(lambda x: ferrum.add_inplace(total, ferrum.gemm(x, weight)), x)
    move(weight), move(total)
    bystanders = [torch.full(shape, 7.0) for shape in [weight.shape, total.shape] * 20]
    weight.neg_()
    step(x)
    assert torch.equal(total, ferrum.gemm(x, weight))
    assert all((bystander == 7).all() for bystander in bystanders)


def test_an_output_can_go_to_another_process(recorded_back_end):
    step = ferrum.capture(lambda x: ferrum.gelu(ferrum.gelu(x))[1:], torch.zeros(4, 64))
    address = step.replay().untyped_storage().data_ptr()
    pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(step.outputs))  # as a queue does
    bystanders = [torch.full((4, 64), 7.0) for _ in range(100)]
    # A queue's thread may move the output in the middle of a replay, which goes on writing to the old address.
    assert step.outputs.is_shared() and address not in [bystander.data_ptr() for bystander in bystanders]
    x = torch.randn(4, 64)
    assert torch.equal(step(x), ferrum.gelu(ferrum.gelu(x))[1:])
    assert all((bystander == 7).all() for bystander in bystanders)


def accumulated(x):
    total = torch.tensor(0.0)
    total += ferrum.gemm(x, x).sum()
    return total


def scaled_by_a_kernel(x):
    ferrum.add_inplace(offsets := x.new_tensor([1, 2, 3]), x[0])
    return x + offsets


def picked(x):
    first, last = ferrum.argmax(x[:2])
    y = x.clone()
    y[:, [last]] = 0
    return x[:, [first, 0, last]], x[[first] * 32], y


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        accumulated,
        scaled_by_a_kernel,
        picked,
        lambda x: torch.Tensor([1, 2, 3])[1:].add_(x[0, 1:]),
        lambda x: torch.tensor([x[0, 0], x[0, 1]]),
        lambda x: torch.tensor(data=[[1, ferrum.argmax(x[0])], [x[1, :1], 2]], dtype=torch.float64),
        lambda x: torch.as_tensor((ferrum.argmax(x[0]), 3)) + x.new_tensor([x.sum(), 1]),
        lambda x: (torch.tensor([1.0, 2.0]), x.neg()),
        lambda x: torch.from_numpy(np.arange(3.0)) + x,
        lambda x: copy.deepcopy(ferrum.gelu(x)).add_(1),
    ],
)
def test_tensors_made_from_python_data_are_made_afresh(function, mode, recorded_back_end):
    with mode():
        step = ferrum.capture(function, torch.zeros(3, 3))
        for seed in range(3):
            x = torch.randn(3, 3, generator=torch.Generator().manual_seed(seed))
            outputs = step(x)
            torch.testing.assert_close(outputs, function(x), rtol=0, atol=0)
            outputs[0].zero_() if isinstance(outputs, tuple) else outputs.zero_()


def test_a_write_to_a_numpy_array_is_refused():
    """It might be new in each call, or kept between them."""
    with pytest.raises(RuntimeError, match="must not write to a NumPy array"):
        ferrum.capture(lambda x: torch.from_numpy(np.zeros(3)).add_(x), torch.ones(3))


@pytest.mark.parametrize("finish", [torch.neg, lambda total: total[1:]], ids=["used", "returned"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.frombuffer(bytearray(12), dtype=torch.float32),
        lambda: torch.asarray(bytearray(12), dtype=torch.float32),
        lambda: torch.from_dlpack(np.zeros(3, np.float32)),
    ],
    ids=["frombuffer", "asarray", "from_dlpack"],
)
def test_a_tensor_over_a_buffer_may_be_written_only_if_it_was_made_beforehand(make, finish):
    x, kept = torch.ones(3), make()
    with pytest.raises(RuntimeError, match="must not write to a NumPy array or a buffer"):
        ferrum.capture(lambda x: finish(make().add_(x)), x)
    assert torch.equal(ferrum.capture(lambda x: finish(make() + x), x).replay(), finish(x))
    step = ferrum.capture(lambda x: finish(kept.add_(x)), x)
    for count in (1, 2):
        assert torch.equal(step(x), finish(count * x)) and torch.equal(kept, count * x)


def test_a_write_to_a_tensor_that_the_function_unpickles_is_refused():
    pickled = pickle.dumps(torch.zeros(3))
    with pytest.raises(RuntimeError, match="make its tensor beforehand"):
        ferrum.capture(lambda x: pickle.loads(pickled).add_(x).neg(), torch.ones(3))


def test_a_compiled_function_is_recorded_as_its_ops(fresh_compiler):
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: (x * 0,), fullgraph=True)
    for _ in range(2):  # before and after it is compiled
        assert ferrum.capture(compiled, torch.ones(3)).replay().tolist() == [2] * 3
        with torch.no_grad():
            assert compiled(torch.ones(3)).tolist() == [0] * 3


@pytest.mark.parametrize(
    "make", [torch.nn.LSTM, torch.nn.LSTMCell, torch.nn.GRUCell, lambda size, _: torch.nn.BatchNorm1d(size)]
)
def test_torchs_modules_replay(make):
    module, x = make(4, 4).eval(), torch.randn(2, 4)
    torch.testing.assert_close(ferrum.capture(module, torch.zeros(2, 4))(x), module(x))


def test_a_write_through_an_undeclared_view_is_seen():
    step = ferrum.capture(lambda x: ((y := x + 1).unsafe_chunk(2)[0].zero_(), y), torch.ones(2))
    assert step.replay()[1].tolist() == [0, 2]


def test_a_state_that_is_replaced_rather_than_written_is_refused():
    cache = {"keys": torch.zeros(1, 3)}
    with pytest.raises(RuntimeError, match="must not replace a tensor that it closes over"):
        ferrum.capture(lambda x: cache.update(keys=torch.cat([cache["keys"], x])), torch.ones(1, 3))
