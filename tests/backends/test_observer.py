"""What a CUDA capture learns about its function. The meta device stands in for the GPU."""

import pytest
import torch

import torch_ferrum as ferrum
from torch_ferrum.recording.observer import Observer
from torch_ferrum.torch_internals import hidden_from_dynamo

META = torch.device("meta")


def storages(*tensors):
    return {tensor.untyped_storage() for tensor in tensors}


def test_it_holds_the_callers_memory_and_no_intermediate():
    x, weight, total = (torch.empty(4, 4, device=META) for _ in range(3))
    with Observer(META) as observer:
        hidden = ferrum.gemm(x.T, weight)[1:] * torch.tensor(2.0).add_(1)
        ferrum.add_inplace(total[1:], hidden)
        del hidden
    assert observer.used == storages(x, weight, total)
    assert set(observer.written) == storages(total) and not observer.constants


def test_it_keeps_the_values_that_were_read_on_the_host():
    x, factors = torch.empty(4, device=META), torch.tensor([2.0, 3.0])
    with Observer(META) as observer:
        x * factors[1]
    factors += 1
    assert [(now.item(), then.item()) for now, then in observer.constants] == [(4, 3)]


def test_it_refuses_work_on_the_host_that_a_replay_would_skip():
    count = torch.tensor(0)
    with pytest.raises(RuntimeError, match="must not write to a tensor on cpu"), Observer(META):
        count.add_(1)
    with pytest.raises(RuntimeError, match="must not draw random numbers elsewhere"), Observer(META):
        torch.rand(())
    assert count == 0


def test_a_compiled_function_is_not_compiled_again_or_run_eagerly(fresh_compiler):
    runs = []

    def backend(graph, inputs):
        runs.append("compile")
        return lambda *args: runs.append("run") or graph(*args)

    compiled, x = torch.compile(lambda x: x + 1, backend=backend), torch.ones(3, device=META)
    compiled(x)
    with hidden_from_dynamo(Observer)(META):
        compiled(x)
    assert runs == ["compile", "run", "run"]


def test_it_finds_the_tensors_that_the_function_closes_over():
    weight = torch.eye(3)
    with Observer(weight.device) as observer:
        row = (weight + 1)[0].unsqueeze_(0)
    closure = observer.closure.finish()
    row.t_()
    assert closure.is_unchanged()
    weight.t_()
    assert not closure.is_unchanged()
