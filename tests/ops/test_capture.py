import gc

import pytest
import torch
import torch.nn.functional as F
from interrupting import interrupt_at_random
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
import torch.nn.functional as F
from interrupting import interrupt_at_random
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


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_leaves_the_first_inputs_alone(mode, device):
    with mode():
        first, second = random_inputs(device, 0), random_inputs(device, 1)
        step = ferrum.capture(layer, *first)
        for inputs in (second, first, second):
            assert_equal(step(*inputs), layer(*inputs))
        assert_equal(first, random_inputs(device, 0))
        assert_equal(step.replay(), layer(*first))
        first[0].neg_()
        assert_equal(step.replay(), layer(*first))


def test_inputs_that_shared_memory_at_first_need_not_later(device):
    x, y = random_inputs(device, 0)
    assert_equal(ferrum.capture(torch.sub, x, x)(x, y), x - y)
    assert_equal(ferrum.capture(ferrum.gelu, x[:1].expand(16, 16))(y), ferrum.gelu(y))
    assert_equal(ferrum.capture(lambda given: given - x, x)(y), y - x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "double",
    [
        lambda x: ferrum.scale_inplace(x, 2.0),
        lambda x: x.T.mul_(2),
        lambda x: x.data.mul_(2),
        lambda x: torch.add(x, x, out=x),
        lambda x: x.unsqueeze_(0).mul_(2),
    ],
)
def test_a_write_to_an_input_reaches_the_tensor_that_was_given(double, mode, device):
    with mode():
        first, second = torch.ones(2, 3, device=device), torch.full((2, 3), 5.0, device=device)
        step = ferrum.capture(double, first)
        step(second), step(second), step(first)
    assert first.unique().tolist() == [2] and second.unique().tolist() == [20]


def test_a_written_input_must_not_overlap_another(device):
    x = torch.ones(4, 2, device=device)
    step = ferrum.capture(ferrum.add_inplace, x[:, 0], x[:, 1])
    step.replay()
    with pytest.raises(ValueError, match="writes to input 0, so input 1 must not overlap it"):
        step(x.view(-1)[:4], x.view(-1)[3:7])
    assert x.tolist() == [[2, 1]] * 4


def test_outputs_can_be_the_next_inputs(device):
    def advance(x, y):
        return y, x.add_(y) * 2

    expected = outputs = random_inputs(device, 0)
    step, expected = ferrum.capture(advance, *outputs), [each.clone() for each in expected]
    for _ in range(3):
        outputs, expected = step(*outputs), advance(*expected)
        assert_equal(outputs, expected)


def test_borrowed_inputs_are_used_where_they_lie(device):
    x = torch.ones(3, device=device)
    step = ferrum.capture(lambda x: x.add_(1), x, borrow=True)
    assert step.replay().data_ptr() == x.data_ptr()
    assert step(torch.full_like(x, 7)).tolist() == x.tolist() == [8] * 3


def test_a_capture_keeps_the_tensors_that_it_uses(device):
    def make():
        weight = random_inputs(device, 0)[1].clone()
        return ferrum.capture(lambda x: layer(x, weight), torch.zeros(16, 16, device=device))

    step, (x, weight) = make(), random_inputs(device, 0)
    bystanders = [torch.full((16, 16), 7.0, device=device) for _ in range(50)]
    assert_equal(step(x), layer(x, weight))
    assert all((bystander == 7).all() for bystander in bystanders)


def test_freed_memory_is_refused(device):
    x, weight = (each.clone() for each in random_inputs(device, 0))
    step = ferrum.capture(lambda x: ferrum.gemm(x, weight), x)
    weight.untyped_storage().resize_(0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"that the captured function uses has (shrunk|moved)"):
            step(x)


def test_autocast_caches_no_cast_of_a_weight(device):
    x, weight = random_inputs(device, 0)
    weight.requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        step = ferrum.capture(lambda x: F.linear(x, weight), x)
        after_recording = F.linear(x, weight)
        again = ferrum.capture(lambda x: F.linear(x, weight), x)
    assert_equal(after_recording, F.linear(x.bfloat16(), weight.bfloat16()))
    weight.detach().neg_()
    assert_equal((step(x), again(x)), (-after_recording, -after_recording))


@pytest.mark.parametrize("read", [lambda x: x[0].item(), torch.Tensor.tolist, torch.nonzero])
def test_all_works_after_a_read_on_the_host(read, device):
    x, weight = random_inputs(device, 0)
    first = ferrum.capture(layer, x, weight)
    with pytest.raises(RuntimeError, match=r"must not read a tensor's values on the host|during CUDA graph capture"):
        ferrum.capture(lambda x: read(x[0] + 1), x, share_memory_with=first)
    assert torch.rand(8, device=device).unique().numel() > 1
    assert_equal(ferrum.capture(layer, x, weight, share_memory_with=first).replay(), layer(x, weight))


def test_bad_captures_are_refused(device):
    x = torch.ones(3, device=device)
    with pytest.raises(TypeError, match="input 1 must be a tensor, got float"):
        ferrum.capture(torch.mul, x, 2.0)
    with pytest.raises(TypeError, match="input 0 must be a tensor, got NoneType"):
        ferrum.capture(torch.neg, x)(None)
    with pytest.raises(ValueError, match="input 1 must be on"):
        ferrum.capture(torch.mul, x, x.to("meta"))
    with pytest.raises(RuntimeError, match="while another is being captured"):
        ferrum.capture(lambda x: ferrum.capture(torch.neg, x + 1), x)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("work", ["record", "replay"])
def test_interrupts_leave_nothing_behind(work, device):
    def function(x):
        return F.relu(ferrum.gelu(x)).mul_(2).reshape(-1)

    x = torch.randn(2, 2, device=device).T
    step, expected = ferrum.capture(function, x), function(x)
    run = step.replay if work == "replay" else lambda: ferrum.capture(function, x)
    interrupt_at_random(run, 1000, lambda: assert_equal(ferrum.gelu(x).relu().reshape(-1) * 2, expected))
    assert_equal((step(x), ferrum.capture(function, x)(x)), (expected, expected))


def test_recording_changes_no_setting_that_compiled_functions_depend_on():
    with torch.no_grad():
        guard = torch._C._dynamo.guards.GlobalStateGuard()
    assert ferrum.capture(guard.check, device="cpu").outputs


@pytest.mark.parametrize("layer", [torch.nn.Linear, ferrum.nn.Linear])
@pytest.mark.parametrize(
    "change", [torch.nn.Module.half, lambda model: setattr(model.weight, "data", model.weight * 2)]
)
def test_a_replay_never_uses_a_parameters_old_data(change, layer, device):
    model, x = layer(8, 8, device=device), torch.randn(2, 8, device=device)
    step = ferrum.capture(model, x)
    torch.testing.assert_close(step(x), model(x))
    change(model)
    with pytest.raises(RuntimeError, match="capture it again"):
        step(x)


CHANGES_OF_LAYOUT = {
    "set_": lambda weight, other: weight.set_(other),
    "t_": lambda weight, other: weight.t_(),
    "unsqueeze_": lambda weight, other: weight.unsqueeze_(0),
    "resize_": lambda weight, other: weight.resize_(8, 16),
    "as_strided_": lambda weight, other: weight.as_strided_((16, 16), (0, 1)),
    "data": lambda weight, other: setattr(weight, "data", weight.data.T),
    "dtype": lambda weight, other: setattr(weight, "data", weight.data.view(torch.int32)),
    "swap_tensors": torch.utils.swap_tensors,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES_OF_LAYOUT.values(), ids=CHANGES_OF_LAYOUT)
def test_a_closed_over_tensor_that_changes_its_memory_or_layout_is_refused(change, mode, device):
    with mode():
        x, weight = (each.clone() for each in random_inputs(device, 0))
        expected, other = layer(x, weight.T), -weight
        with pytest.raises(RuntimeError, match="a replay would skip that"):
            ferrum.capture(lambda x: (-x, change(weight, other)), x)
        step = ferrum.capture(lambda x: layer(x, weight.T), x)
        assert_equal(step(x), expected)
        change(weight, other)
        with pytest.raises(RuntimeError, match="new data, shape or strides: capture it again"):
            step(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_function_may_reshape_its_own_tensors_and_size_an_out(mode, device):
    def function(x):
        product = ferrum.gemm(x, weight.t_())
        return torch.add(product, weight.t_(), out=out), weight[0].unsqueeze_(0), product.t_()

    with mode():
        (x, weight), out = random_inputs(device, 0), torch.empty(0, device=device)
        step = ferrum.capture(function, x)
        for given in (x, -x):
            assert_equal([each.clone() for each in step(given)], function(given))


@pytest.mark.parametrize("name", ["set_", "t_", "resize_", "data", "swap_tensors"])
def test_an_input_or_output_that_changes_its_memory_or_layout_is_refused(name, device):
    x, other = (each.clone() for each in random_inputs(device, 0))
    with pytest.raises(RuntimeError, match="a replay would skip that"):
        ferrum.capture(lambda x: CHANGES_OF_LAYOUT[name](x, x + 1), x)
    step = ferrum.capture(torch.neg, x)
    CHANGES_OF_LAYOUT[name](step(x), other)
    with pytest.raises(RuntimeError, match="new data, shape or strides: capture it again"):
        step(x)


def test_a_replay_never_uses_a_parameter_that_was_replaced(device):
    (model, other), x = (torch.nn.Linear(8, 8, device=device) for _ in range(2)), torch.randn(2, 8, device=device)
    step, others_step = ferrum.capture(lambda x: model(x), x), ferrum.capture(other, x)
    model.weight = model.weight
    torch.testing.assert_close(step(x), model(x))
    model.load_state_dict(other.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"uses Linear.\w+, which has been replaced: capture it again"):
        step(x)
    torch.testing.assert_close(others_step(x), other(x))
