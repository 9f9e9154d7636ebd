import gc

import pytest
import torch
from proving import SAMPLES, WITH_WORKSPACES, assert_same_bits, on, run, run_python, tensors_of

import torch_ferrum as ferrum
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.testing import Draw
from torch_ferrum.testing.runs import outcome


def assert_replays_follow_the_inputs(case, device):
    recorded = on(device, case.arguments(torch.float16))
    captured = ferrum.capture(lambda: case.function(**recorded), device=device)
    assert_same_bits(tensors_of(recorded), tensors_of(case.arguments(torch.float16)))
    for seed in (1, 2):
        fresh = on(device, case.arguments(torch.float16, seed))
        for name, tensor in tensors_of(fresh).items():
            recorded[name].copy_(tensor)
        assert_same_bits(outcome(case, captured.replay(), recorded), run(case, fresh))


@pytest.mark.parametrize("case", [*SAMPLES.values(), *WITH_WORKSPACES], ids=str)
def test_a_replay_equals_an_eager_call(case, device):
    assert_replays_follow_the_inputs(case, device)


def test_the_very_first_call_can_be_captured(device):
    code = f"""
import torch
from proving import SAMPLES, named
from test_capture import assert_replays_follow_the_inputs
for case in [*SAMPLES.values(), named("gemm", "512 x 256 x 512")]:
    assert_replays_follow_the_inputs(case, torch.device("{device}"))
print("done")
"""
    assert run_python(code) == "done\n"


def layer(x, weight):
    hidden = ferrum.gemm(ferrum.rms_norm(x, None), weight) * 2
    ferrum.add_inplace(hidden, x)
    return ferrum.softmax(hidden.T).sum(0), ferrum.argmax(hidden)


def random_inputs(device, seed):
    draw = Draw(torch.float32, seed)
    return draw.normal(16, 16).to(device), draw.normal(16, 16).to(device)


def test_ferrum_and_torch_ops_mix(device):
    captured = ferrum.capture(layer, *random_inputs(device, 0))
    gc.collect()
    bystanders = [torch.full((16, 16), 7.0, device=device) for _ in range(50)]
    for seed in (1, 2):
        new = random_inputs(device, seed)
        torch.testing.assert_close(captured(*new), layer(*new), rtol=0, atol=0)
    assert all((bystander == 7).all() for bystander in bystanders)


def test_inputs_may_be_swapped(device):
    x, weight = random_inputs(device, 0)
    expected = layer(weight, x)
    torch.testing.assert_close(ferrum.capture(layer, x, weight)(weight, x), expected, rtol=0, atol=0)


def test_captures_can_share_memory(device):
    first = ferrum.capture(layer, *random_inputs(device, 0))
    second = ferrum.capture(layer, *random_inputs(device, 1), share_memory_with=first)
    for captured in (second, first, second):
        torch.testing.assert_close(captured.replay(), layer(*captured.inputs), rtol=0, atol=0)


def test_wrong_inputs_are_refused_before_any_is_copied(device):
    x, weight = random_inputs(device, 0)
    captured, before = ferrum.capture(layer, x, weight), x.clone()
    with pytest.raises(TypeError, match="captured with 2 inputs, got 1"):
        captured(x)
    with pytest.raises(ValueError, match=r"input 1 must have shape \[16, 16\], got \[1, 16\]"):
        captured(-x, weight[:1])
    with pytest.raises(TypeError, match="input 1 must have dtype"):
        captured(-x, weight.half())
    assert torch.equal(x, before)
    with pytest.raises(ValueError, match="needs a device"):
        ferrum.capture(lambda: None)


def test_ops_work_after_a_capture_that_raised(device):
    x, weight = random_inputs(device, 0)
    expected = layer(x, weight)
    with pytest.raises(ValueError, match="weight must have shape"):
        ferrum.capture(layer, x, weight[:, :3])
    torch.testing.assert_close(layer(x, weight), expected, rtol=0, atol=0)


def test_the_cpu_refuses_to_record_a_read_on_the_host():
    with pytest.raises(RuntimeError):
        ferrum.capture(lambda x: ferrum.gelu(x).sum().item(), torch.ones(3))


def test_a_replay_on_the_cpu_still_checks_indices():
    captured = ferrum.capture(ferrum.embedding_lookup, torch.eye(3), torch.tensor([0]))
    with pytest.raises(IndexError):
        captured(torch.eye(3), torch.tensor([3]))
    assert captured(torch.eye(3), torch.tensor([2])).tolist() == [[0, 0, 1]]


def test_compiling_ahead_runs_nothing(device):
    x = torch.ones(5, device=device)
    with compile_ahead(device):
        ferrum.scale_inplace(x, 3.0)
    ferrum.scale_inplace(x, 3.0)
    assert x.tolist() == [3] * 5
