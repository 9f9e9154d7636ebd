"""Tensors that require grad work. A backward pass is right or raises."""

import pytest
import torch
from proving import MUTATING, SAMPLES, assert_same_bits, each_op, inputs, run, tensors_of

import torch_ferrum as ferrum
from torch_ferrum.testing import Draw

RAGGED = ["paged_attention", "paged_attention.lse", "varlen_attention", "varlen_attention.lse"]
NO_BACKWARD = [*MUTATING, *RAGGED, "argmax", "top_k_softmax", "top_k_sigmoid", "mixture_of_experts"]
NO_BACKWARD += ["indexer_select", "inject_rms_norm", "mix_streams"]
DIFFERENTIABLE = [op for op in SAMPLES if op not in (*NO_BACKWARD, "quantized_embedding_lookup")]  # it takes no floats
each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def maybe_compile(function, compiled):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function


def floats_of(arguments):
    return {name: tensor for name, tensor in tensors_of(arguments).items() if tensor.is_floating_point()}


def gradients(function, arguments, names):
    leaves = [arguments[name].requires_grad_() for name in names]
    outputs, draw = function(**arguments), Draw(torch.float16)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    loss = sum((output * draw.normal(*output.shape).to(output)).sum() for output in outputs)
    return [gradient.double().cpu() for gradient in torch.autograd.grad(loss, leaves)]


def expected_gradients(case, dtype, names):
    arguments = inputs(case, "cpu", dtype)
    arguments |= {name: tensor.double() for name, tensor in floats_of(arguments).items()}
    return gradients(case.reference, arguments, names)


@each_mode
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_gradients(op, compiled, device):
    case = SAMPLES[op]
    arguments = inputs(case, device, torch.float32)
    names = list(floats_of(arguments))
    actual = gradients(maybe_compile(lambda **given: case.function(**given), compiled), arguments, names)
    torch.testing.assert_close(actual, expected_gradients(case, torch.float32, names), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_gradient_of_each_argument_alone_in_float16(op):
    case = SAMPLES[op]
    for name in floats_of(inputs(case, "cpu")):
        actual = gradients(case.function, inputs(case, "cpu"), [name])
        torch.testing.assert_close(actual, expected_gradients(case, torch.float16, [name]), rtol=1e-3, atol=1e-4)


def test_one_tensor_passed_twice_and_differentiated_twice():
    def derivatives(product):
        x = Draw(torch.float32).normal(3, 5).requires_grad_()
        (first,) = torch.autograd.grad(product(x, x).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(derivatives(ferrum.gemm), derivatives(torch.nn.functional.linear), rtol=1e-4, atol=1e-4)


def test_a_query_with_no_key_has_a_zero_gradient():
    q, k = Draw(torch.float32).normal(1, 1, 5, 8).requires_grad_(), torch.ones(1, 1, 2, 8, requires_grad=True)
    ferrum.flash_attention(q, k, k, causal=True).sum().backward()
    assert not q.grad[0, 0, :3].any() and k.grad.isfinite().all()


def test_a_forward_derivative_is_not_silently_zero():
    with pytest.raises(RuntimeError, match="forward"):
        torch.func.jvp(ferrum.gelu, (torch.ones(3),), (torch.ones(3),))


@each_op
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_values_do_not_depend_on_grad(op, mode, device):
    case = SAMPLES[op]
    arguments = inputs(case, device)
    arguments |= {name: tensor.requires_grad_().clone() for name, tensor in floats_of(arguments).items()}
    with mode():
        actual = run(case, arguments)
    assert_same_bits(actual, run(case, inputs(case, device)))


@each_mode
@pytest.mark.parametrize("op", [op for op in NO_BACKWARD if op not in ("argmax", "sample", "indexer_select")])
def test_a_missing_backward_pass_raises(op, compiled):
    case = SAMPLES[op]
    names = list(floats_of(inputs(case, "cpu")))

    def loss(**given):
        given = {name: value.clone() if name in case.mutates else value for name, value in given.items()}
        output = case.function(**given)
        output = output[0] if isinstance(output, tuple) else output
        return (given[case.mutates[0]] if output is None else output).sum()

    for name in {names[0], names[-1]}:
        arguments = inputs(case, "cpu")
        arguments[name].requires_grad_()
        value = maybe_compile(loss, compiled)(**arguments)
        with pytest.raises(RuntimeError, match=r"ferrum\.\w+ has no backward pass"):
            value.backward()


def test_writing_through_a_view_marks_the_base():
    base = torch.ones(6, requires_grad=True).clone()
    ferrum.scale_inplace(base[2:], 3.0)
    with pytest.raises(RuntimeError, match="no backward pass"):
        base.sum().backward()


def test_a_leaf_is_refused_and_left_intact():
    leaf = torch.ones(6, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        ferrum.scale_inplace(leaf, 3.0)
    assert leaf.tolist() == [1] * 6


@each_op
def test_exactly_the_written_arguments_change_version(op, device):
    case = SAMPLES[op]
    arguments = inputs(case, device)
    before = {name: tensor._version for name, tensor in tensors_of(arguments).items()}
    case.function(**arguments)
    assert {name for name in before if arguments[name]._version > before[name]} == set(case.mutates)


@each_mode
def test_overwriting_a_saved_tensor_is_noticed(compiled):
    weight, saved = torch.ones(6, requires_grad=True), torch.ones(6)
    loss = (weight * saved).sum()
    maybe_compile(lambda x: ferrum.scale_inplace(x, 3.0), compiled)(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", MUTATING)
def test_inference_tensors_can_be_written(op):
    case = SAMPLES[op]
    with torch.inference_mode():
        actual = run(case, inputs(case, "cpu"))
    assert_same_bits(actual, run(case, inputs(case, "cpu")))
