"""What a CUDA graph cannot follow is refused."""

import gc

import pytest
import torch

import torch_ferrum as ferrum

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_a_cpu_tensor_is_a_constant():
    x, factor = torch.ones(3, device="cuda"), torch.tensor(2.0)
    step = ferrum.capture(lambda x: x * factor * torch.tensor(1.0).add_(2), x)
    assert step(x).tolist() == [6] * 3
    factor += 1
    with pytest.raises(RuntimeError, match="a CPU tensor that the captured function uses has changed"):
        step(x)


def test_work_on_the_cpu_that_a_replay_would_skip_is_refused():
    x, count = torch.ones(3, device="cuda"), torch.tensor(0)
    with pytest.raises(RuntimeError, match="must not write to a tensor on cpu"):
        ferrum.capture(lambda x: (x + 1, count.add_(1)), x)
    with pytest.raises(RuntimeError, match="must not draw random numbers elsewhere"):
        ferrum.capture(lambda x: (x + 1) * torch.rand(()), x)
    assert count == 0


def test_copies_of_pinned_memory_are_replayed():
    source, target = torch.zeros(3).pin_memory(), torch.zeros(3).pin_memory()
    step = ferrum.capture(lambda: target.copy_(source.cuda(non_blocking=True) + 1, non_blocking=True), device="cuda")
    for value in (1, 2):
        source.fill_(value)
        step.replay()
        torch.cuda.synchronize()
        assert target.tolist() == [value + 1] * 3


def test_a_compiled_functions_write_reaches_the_input(fresh_compiler):
    compiled, x = torch.compile(lambda x: x.mul_(2) + 1, backend="aot_eager"), torch.ones(3, device="cuda")
    with torch.no_grad():
        compiled(x.clone())
    assert ferrum.capture(compiled, x)(x).tolist() == [3] * 3 and x.tolist() == [2] * 3


def test_a_compiled_function_is_not_compiled_again(fresh_compiler):
    compiled, x = torch.compile(lambda x: x + 1, backend="eager"), torch.ones(3, device="cuda")
    with torch.no_grad():
        compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert ferrum.capture(compiled, x)(x).tolist() == [2] * 3


def test_dropped_captures_give_their_memory_back():
    x = torch.zeros(2**22, device="cuda")
    ferrum.capture(torch.neg, x)
    reserved = torch.cuda.memory_reserved()
    for _ in range(50):
        ferrum.capture(torch.neg, x)
        gc.collect()
    assert torch.cuda.memory_reserved() <= reserved + 4 * x.nbytes
