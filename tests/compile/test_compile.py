"""The ops under torch.library's checks and torch.compile."""

import pytest
import torch
from proving import MUTATING, SAMPLES, assert_same_bits, each_op, inputs, run, tensors_of
from torch._inductor import config

import torch_ferrum as ferrum
from torch_ferrum.ops.backends import best_device
from torch_ferrum.ops.registry import OPS
from torch_ferrum.testing import Draw
from torch_ferrum.testing.cases import attention, experts, gemm, kv_cache, norm, paged, recurrent, rope, sampling
from torch_ferrum.testing.runs import outcome


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Torch's caches on disk know nothing of our source; a pool of compilers per test process would swamp the machine.
    with config.patch(fx_graph_cache=False, compile_threads=1):
        yield


@each_op
def test_opcheck(op, device):
    case = SAMPLES[op]
    arguments = inputs(case, device)
    assert set(torch.library.opcheck(case.function, (), arguments).values()) == {"SUCCESS"}
    for tensor in tensors_of(arguments).values():
        tensor.requires_grad_(tensor.is_floating_point() and not case.mutates)
    torch.library.opcheck(case.function, (), arguments, test_utils="test_autograd_registration")


@each_op
def test_compiles_whole_with_dynamic_shapes(op, device):
    """Inductor only calls a functional op, but rewrites the buffers of a mutating one."""
    case, backend = SAMPLES[op], "inductor" if op in MUTATING else "aot_eager"
    compiled = torch.compile(getattr(ferrum, OPS[op].name), backend=backend, fullgraph=True, dynamic=True)
    arguments = inputs(case, device)
    returned = compiled(**arguments, **{"return_lse": True} if op.endswith(".lse") else {})
    actual = outcome(case, None if op.endswith(".out") else returned, arguments)
    assert_same_bits(actual, run(case, inputs(case, device)))


SIZED = {
    "gemm": lambda draw, n: gemm.product(draw, n, 2 * n + 8, n + 20, "bias", "residual", "norm_weight", gated=True),
    "layer_norm": lambda draw, n: norm.rows(draw, "layer_norm", n, n + 20),
    "qk_norm_rope": lambda draw, n: rope.rotated(draw, n, 4, 2, 32, *rope.NORMS),
    "qkv_append": lambda draw, n: rope.rotated_and_appended(draw, n, 4, 2, 32, block_size=5),
    "kv_cache_append": lambda draw, n: kv_cache.appended(draw, n, 5, 2, 32),
    "flash_attention": lambda draw, n: attention.attended(draw, 3, 4, 2, n, n + 9, 32, causal=True, window=n + 1),
    "varlen_attention": lambda draw, n: attention.packed(draw, [(3, 5)] * n, 4, 2, 32, causal=True, lookahead=n + 2),
    "merge_attention": lambda draw, n: attention.halves(draw, n, 4, 32),
    "paged_attention": lambda draw, n: paged.paged(draw, [(3, 5 * n)] * n, 4, 2, 32),
    "decode_attention": lambda draw, n: paged.decoded(draw, [5 * n] * n, 4, 2, 32),
    "gated_rms_norm": lambda draw, n: norm.gated_heads(draw, n, 8 * n + 16, size=8),
    "top_k_softmax": lambda draw, n: experts.routing(draw, n, n + 20, 3),
    "top_k_sigmoid": lambda draw, n: experts.biased_routing(draw, n, n + 20, 3),
    "mixture_of_experts": lambda draw, n: experts.mixture(draw, n, 2, 4, 32, 24, "residual"),
    "causal_conv1d": lambda draw, n: recurrent.convolution(draw, [(3, 5)] * n, 24),
    "gated_delta_rule": lambda draw, n: recurrent.delta(draw, [(3, 5)] * n, 2, 4, 16, 8),
    "sample": lambda draw, n: sampling.sampled(draw, n, n + 20, *sampling.ALL),
}


@pytest.mark.parametrize("op", SIZED)
def test_the_checks_fix_no_size(op):
    compiled = torch.compile(getattr(ferrum, op), backend="aot_eager", fullgraph=True, dynamic=True)
    for size, stance in ((11, "default"), (19, "fail_on_recompile")):
        arguments = SIZED[op](Draw(torch.float16), size)
        with torch.compiler.set_stance(stance):
            actual = outcome(SAMPLES[op], compiled(**arguments), arguments)
        assert_same_bits(actual, run(SAMPLES[op], SIZED[op](Draw(torch.float16), size)))


def test_a_float_argument_is_not_frozen(device):
    compiled, x = torch.compile(ferrum.scale_inplace, fullgraph=True, dynamic=True), torch.ones(4, device=device)
    for scale in (2.0, 3.0, 5.0):
        compiled(x, scale)
    assert x.tolist() == [30] * 4


def test_a_bad_argument_is_named_while_tracing():
    with pytest.raises(Exception, match=r"ferrum\.gemm: weight must have shape"):
        torch.compile(ferrum.gemm, backend="aot_eager", fullgraph=True)(torch.ones(2, 3), torch.ones(4, 5))


def add_to_a_clone(x):
    clone = x.clone()
    ferrum.add_inplace(clone, x[0])
    return clone


def add_a_clone(x):
    ferrum.add_inplace(x, x.clone().transpose(1, 2))


def multiply_into_a_clone(x):
    return ferrum.gemm(x, x[0], residual=x, out=x.clone())


def copy_into_a_clone(x):
    clone = x.clone()
    ferrum.copy_slice(x, 0, clone, 3, 50)
    return clone


def scale_a_view_of_a_cloned_view(x):
    clone = x[1].clone()
    ferrum.scale_inplace(clone[:, 2], 2.0)
    return clone


def scale_a_product_with_one(x):
    product = x[1:] * 1
    ferrum.scale_inplace(product[1], 2.0)
    return product


def add_to_an_input_that_is_still_needed(x):
    before = x.view(-1, 6).clone()
    ferrum.add_inplace(x, x[0])
    return before, x + 1


def scale_one_view(x):
    ferrum.scale_inplace(x[1], 2.0)


def add_one_view_to_another(x):
    ferrum.add_inplace(x[1], x[2])


def add_to_a_view_of_a_temporary(x):
    doubled = x + x
    ferrum.add_inplace(doubled[:, 1], doubled[:, 2])
    return doubled


def copy_between_views(x):
    ferrum.copy_slice(x[2], 1, x[1], 3, 20)


def multiply_into_a_view(x):
    ferrum.gemm(x[0], x[1], out=x[2])


def append_to_two_views(x):
    kv = x.view(4, -1, 2, 1, x.shape[-1])
    new = x[0, :2, None] + 1
    ferrum.kv_cache_append(new, -new, kv[1], kv[2], torch.arange(2, device=x.device))


def append_to_views_of_two_tensors(x):
    keys, values = x.view(4, -1, 2, 1, x.shape[-1]), -x.view(4, -1, 2, 1, x.shape[-1])
    new = x[0, :2, None] + 1
    ferrum.kv_cache_append(new, -new, keys[1], values[2], torch.arange(2, device=x.device))
    return values


@pytest.mark.parametrize(("dynamic", "start"), [(True, 0), (False, 1)], ids=["dynamic", "offset input"])
@pytest.mark.parametrize(
    "function",
    [
        add_to_a_clone,
        add_a_clone,
        multiply_into_a_clone,
        copy_into_a_clone,
        scale_a_view_of_a_cloned_view,
        scale_a_product_with_one,
        add_to_an_input_that_is_still_needed,
        scale_one_view,
        add_one_view_to_another,
        add_to_a_view_of_a_temporary,
        copy_between_views,
        multiply_into_a_view,
        append_to_two_views,
        append_to_views_of_two_tensors,
    ],
)
def test_inductor_keeps_clones_and_views_apart(function, dynamic, start):
    """Inductor has been seen to drop a clone that is then written, and to lose the offset of a written view."""

    def results(call):
        x = Draw(torch.float32).integers(4 + start, 6, 6, high=9, dtype=torch.float32).to(best_device())
        return call(x[start:]), x

    try:
        actual = results(torch.compile(function, fullgraph=True, dynamic=dynamic))
    except RuntimeError as error:
        assert start and torch.__version__ < "2.13" and "starts inside its storage" in str(error)
    else:
        torch.testing.assert_close(actual, results(function), rtol=0, atol=0)
