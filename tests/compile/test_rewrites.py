"""What the back end rewrites, what it must not, and that values and gradients stay right."""

import importlib.metadata
import math
import re

import pytest
import torch
import torch.nn.functional as F
from proving import SAMPLES, inputs, needs_gpu
from torch._inductor.custom_graph_pass import CustomGraphPass
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRMSNorm, repeat_kv

import torch_ferrum as ferrum
from torch_ferrum.compile import backend

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ALWAYS = {"ferrum.always": True}
X, W, B, R, QKV = (2, 5, 16), (24, 16), (24,), (2, 5, 24), [(2, 4, 6, 8)] * 3
STEPS = ("bias", "activation", "residual", "gated", "norm_weight", "mask", "causal")


def draw(shapes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [(torch.randn(shape) / 2).to(device, dtype) for shape in shapes]


def rewritten(function, *arguments, dynamic=False, options=ALWAYS):
    """The ferrum ops in the graph with their fused steps, and the graph's result. It runs without generated code."""
    found = []

    def interpret(module, example_inputs, **settings):
        for node in module.graph.nodes:
            if getattr(node.target, "namespace", None) == "ferrum":
                given = {
                    each.name: value for each, value in zip(node.target._schema.arguments, node.args, strict=False)
                }
                steps = [given[step] if step == "activation" else step for step in STEPS if given.get(step)]
                found.append(" ".join([node.target._opname, *(step for step in steps if step != "none")]))
        assert not found or not re.search(r"aten\.(mm|addmm|bmm|conv|_scaled)", module.code)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def compiler(module, example_inputs):
        return backend(module, example_inputs, options=options, inner_compile=interpret)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        return found, torch.compile(function, backend=compiler, fullgraph=True, dynamic=dynamic)(*arguments)


def gpt_fast_norm(x, weight, eps=1e-5):
    return (x.float() * torch.rsqrt(torch.mean(x.float() * x.float(), dim=-1, keepdim=True) + eps)).type_as(x) * weight


def sum_and_norm(x, y, weight):
    total = x + y
    return F.rms_norm(total, (16,), weight), total


def stacked_gate(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def sliced_gate(x, w):
    both = F.linear(x, w)
    return both[..., 12:] * F.gelu(both[..., :12])


def kept_product(x, w):
    y = F.linear(x, w)
    return F.relu(y), y


def written_out(q, k, v, change=lambda scores: scores):
    return change(q @ k.mT * 0.3).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def kept_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def future(like):
    return torch.ones(6, 6, dtype=torch.bool, device=like.device).triu(1)


sdpa = F.scaled_dot_product_attention
ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}
GRAPHS = {
    "linear": (F.linear, [X, W, B], ["gemm bias"]),
    "bias apart": (lambda x, w, b: F.silu(x @ w.T + b), [X, W, B], ["gemm bias silu"]),
    "x times sigmoid": (lambda x, w: (y := x @ w.T) * y.sigmoid(), [X, W], ["gemm silu"]),
    "residual": (lambda x, w, b, r: r + F.linear(x, w, b).relu(), [X, W, B, R], ["gemm bias relu residual"]),
    "scaled residual": (lambda x, w, r: torch.add(x @ w.T, r, alpha=2), [X, W, R], ["gemm"]),
    "scaled addmm": (lambda b, x, w: torch.addmm(b, x, w.T, beta=2), [B, (5, 16), W], []),
    "clamped": (lambda x, w: F.relu6(x @ w.T * 9), [X, W], ["gemm"]),
    "nearly relu": (lambda x, w: (y := x @ w.T) * (y * 1e4).sigmoid(), [X, W], ["gemm"]),
    "quick gelu": (lambda x, w, act=ACT2FN["quick_gelu"]: act(x @ w.T), [X, W], ["gemm"]),
    "product used twice": (kept_product, [X, W], ["gemm"]),
    **{
        name: (lambda x, w, b, act=ACT2FN[name]: act(F.linear(x, w, b)), [X, W, B], [f"gemm bias {ours}"])
        for name, ours in ACTIVATIONS.items()
    },
    "stacked gate": (stacked_gate, [X, W], ["gemm silu gated"]),
    "sliced gate": (sliced_gate, [X, W], ["gemm gelu gated"]),
    "gated MLP": (
        lambda x, n, g, u, d: x + F.linear(F.silu(F.linear(h := gpt_fast_norm(x, n), g)) * F.linear(h, u), d),
        [X, (16,), W, W, (16, 24)],
        ["gemm silu norm_weight", "gemm norm_weight", "gemm residual"],
    ),
    "gpt-fast's norm": (gpt_fast_norm, [X, (16,)], ["rms_norm"]),
    "torch's norm": (lambda x: F.rms_norm(x, (16,)), [X], ["rms_norm"]),
    "norm by division": (lambda x, w: x / (x.square().mean(-1, True) + 1e-3).sqrt() * w, [X, (16,)], ["rms_norm"]),
    "norm of two dimensions": (lambda x: F.rms_norm(x, (5, 16)), [X], []),
    "norm by another's size": (lambda x, y: x * (y.pow(2).mean(-1, True) + 1e-6).rsqrt(), [X, X], []),
    "sum and norm": (sum_and_norm, [X, X, (16,)], ["fused_add_rms_norm residual"]),
    "conv": (lambda x, w, b: F.conv1d(x, w, b, 2, 1).relu(), [X, (4, 5, 3), (4,)], ["conv bias relu"]),
    "transposed conv": (F.conv_transpose1d, [X, (5, 4, 3)], []),
    "sdpa": (lambda *qkv: sdpa(*qkv, is_causal=True).transpose(1, 2).flatten(2), QKV, ["flash_attention causal"]),
    "sdpa, viewed": (lambda *qkv: sdpa(*qkv).contiguous().view(8, 48), QKV, ["flash_attention"]),
    "sdpa, masked": (lambda q, k, v: sdpa(q, k, v, ~future(q)), QKV, ["flash_attention mask"]),
    "sdpa, three dimensions": (sdpa, [(2, 6, 8)] * 3, ["flash_attention"]),
    "sdpa, grouped": (
        lambda q, k, v: sdpa(q, repeat_kv(k, 2), repeat_kv(v, 2)),
        [QKV[0], (2, 2, 9, 8), (2, 2, 9, 8)],
        ["flash_attention"],
    ),
    "sdpa, causal from the first key": (lambda *qkv: sdpa(*qkv, is_causal=True), [(2, 4, 3, 8), *QKV[1:]], []),
    "written out": (written_out, QKV, ["flash_attention"]),
    "written out, biased": (
        lambda q, k, v, bias: written_out(q, k, v, lambda scores: scores + bias),
        [*QKV, (4, 6, 6)],
        ["flash_attention mask"],
    ),
    "written out, filled": (
        lambda q, k, v: written_out(q, k, v, lambda scores: scores.masked_fill(future(q), -math.inf)),
        QKV,
        ["flash_attention mask"],
    ),
    "written out, capped": (lambda *qkv: written_out(*qkv, torch.tanh), QKV, []),
    "softmax over queries": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, QKV, []),
    "weights kept": (kept_weights, QKV, []),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_rewrite(name, dtype, dynamic, device):
    function, shapes, expected = GRAPHS[name]
    arguments = draw(shapes, device, dtype)
    for tensor in arguments:
        if tensor.shape == W:  # as a parameter would be
            torch._dynamo.mark_static(tensor)
        if tensor.shape[-1] == 8:  # as a head size would be
            torch._dynamo.mark_static(tensor, tensor.dim() - 1)
    found, result = rewritten(function, *arguments, dynamic=dynamic)
    assert found == expected
    exact = function(*(each.double() for each in arguments))
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(result, exact, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_a_modules_epsilon_survives_dynamic_shapes(device):
    (x,) = draw([X], device)
    for eps in (1e-6, 0.5):
        norm = LlamaRMSNorm(16, eps).to(device).requires_grad_(False)
        found, result = rewritten(norm, x, dynamic=True)
        assert found == ["rms_norm"]
        torch.testing.assert_close(result, norm(x))


def test_training(device):
    def layer(x, norm, qkv, gate_up, down):
        q, k, v = F.linear(gpt_fast_norm(x, norm), qkv).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + written_out(q, k, v).transpose(1, 2).flatten(2)
        return x + F.linear(stacked_gate(x, gate_up), down)

    def results(function):
        leaves = [each.requires_grad_() for each in draw([X, (16,), (48, 16), W, (16, 12)], device)]
        result = function(*leaves)
        return result, torch.autograd.grad(result.square().mean(), leaves)

    compiled = torch.compile(layer, backend=backend, options=ALWAYS, fullgraph=True)
    torch.testing.assert_close(results(compiled), results(layer), rtol=1e-4, atol=1e-4)


def test_a_rewrite_that_would_be_slower_is_left_out(device):
    x, weight = draw([(1, 256, 28, 28), (256, 1, 7, 7)], device)
    schedule = ferrum.explain(lambda: F.conv2d(x, weight, padding=3, groups=256))
    assert "ferrum" not in {kernel.origin for kernel in schedule.kernels}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.conv2d, [(1, 64, 32, 32), (1, 64, 3, 3)]),
        (F.conv2d, [(1, 512, 1, 1), (512, 512, 1, 1)]),
        (lambda x, weight: (x @ weight).relu(), [(20000, 2), (2, 2)]),
        (lambda x, weight: F.linear(x, weight).relu(), [(2048, 256), (1, 256)]),
    ],
    ids=["one channel", "one pixel", "short K", "one column"],
)
def test_a_problem_too_thin_for_our_vectors_is_left_out(function, shapes):
    assert rewritten(function, *draw(shapes), options={})[0] == []


def test_a_norm_that_inductor_would_fuse_with_its_neighbours_is_left_out():
    x, weight = draw([(64, 1024), (1024,)], dtype=torch.bfloat16)
    assert rewritten(gpt_fast_norm, x, weight, options={})[0] == ["rms_norm"]
    assert rewritten(lambda: gpt_fast_norm(x.sin(), weight), options={})[0] == []
    assert rewritten(lambda: gpt_fast_norm(x, weight).sin(), options={})[0] == []


@pytest.mark.parametrize("op", ["kv_cache_append", "decode_attention"])
def test_a_mutating_op_copies_no_cache(op, device):
    arguments = inputs(SAMPLES[op], device)
    schedule = ferrum.explain(lambda: SAMPLES[op].function(**arguments))
    assert {kernel.origin for kernel in schedule.kernels} == {"ferrum"}


def test_a_static_cache_is_neither_copied_nor_repeated(device):
    def step(q, new, position, keys, values):
        keys.index_copy_(2, position, new)
        visible = torch.arange(300, device=device) <= position
        return sdpa(q, repeat_kv(keys, 4), repeat_kv(values, 4), visible[None, None, None])

    q, new, *caches = draw([(1, 8, 1, 16), (1, 2, 1, 16), (1, 2, 300, 16), (1, 2, 300, 16)], device, torch.float16)
    schedule = ferrum.explain(step, q, new, torch.tensor([7], device=device), *caches)
    assert max(math.prod(buffer.shape) for buffer in schedule.buffers if not buffer.is_input) < caches[0].numel()
    assert torch.equal(caches[0][:, :, 7:8], new)


def test_mode_options_and_the_users_own_pass_are_honoured():
    seen = []

    class Noting(CustomGraphPass):
        def __call__(self, graph):
            seen.append((torch._inductor.config.coordinate_descent_tuning, torch._inductor.config.size_asserts))

        def uuid(self):
            return None

    options = {"joint_custom_pre_pass": Noting(), "size_asserts": False, **ALWAYS}
    torch.compile(lambda *given: F.linear(*given), backend=backend, options=options)(*draw([X, W]))
    assert seen == [(False, False)]
    with pytest.raises(Exception, match="Unrecognized mode"):
        torch.compile(lambda x: x + 1, backend=backend, mode="fastest")(torch.ones(1))


@needs_gpu
def test_cuda_graphs():
    function, shapes, _ = GRAPHS["gated MLP"]
    compiled, arguments = torch.compile(function, backend=backend, mode="reduce-overhead"), draw(shapes, "cuda")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        arguments[0] = torch.randn(X, device="cuda")
        torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.skipif("torch_ferrum" not in importlib.metadata.packages_distributions(), reason="not installed")
def test_the_back_end_goes_by_its_name():
    arguments = draw([X, W])
    compiled = torch.compile(lambda x, w: F.gelu(F.linear(x, w)), backend="ferrum")
    torch.testing.assert_close(compiled(*arguments), F.gelu(F.linear(*arguments)))
