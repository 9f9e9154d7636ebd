"""The kernels that small graphs take under the back end, with static and with symbolic leading dimensions."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from proving import needs_gpu
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile

import torch_ferrum as ferrum
from torch_ferrum.compile import backend

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Graph(NamedTuple):
    function: object
    shapes: list
    """None stands for the leading size, and a range for token ids."""
    size: int
    kernels: int
    buffers: int | None = None


def softmax(x):
    return x.softmax(-1)


def convolution(activation, padding=0):
    return lambda x, weight, bias: activation(F.conv2d(x, weight, bias, padding=padding))


def with_positions(ids, words, places):
    return F.embedding(ids, words) + F.embedding(torch.arange(len(ids), device=ids.device), places)


def padded_constant(like):
    return F.pad(torch.full_like(like, 2.0), (2, 2, 2, 2)).sin().cos()


IDS, SQUARES, THREES = range(100), [(None, 10), (10, 10)], [(None, 3)]
CHAIN, FILTERS = [(None, 20), (20, 30), (30, 40)], [(None, 3, 9, 9), (6, 3, 5, 5), (6,)]
CONVOLUTIONS = {"plain": convolution(lambda x: x), "relu": convolution(F.relu), "gelu": convolution(F.gelu)}
GRAPHS = {
    "product": Graph(torch.matmul, CHAIN[:2], 10, 1, buffers=3),
    "right product first": Graph(lambda a, b, c: a @ (b @ c), CHAIN, 10, 2, buffers=5),
    "left product first": Graph(lambda a, b, c: (a @ b) @ c, CHAIN, 10, 2, buffers=5),
    "gelu of a product": Graph(lambda a, b: F.gelu(a @ b), SQUARES, 10, 1),
    "argmax of a product": Graph(lambda a, b: (a @ b).argmax(-1), SQUARES, 10, 2),
    "sum of products": Graph(lambda a, b, c: (a @ (b @ c)).sum(), CHAIN, 10, 3),
    "triangles": Graph(lambda a, b: a.tril() @ b.triu(), [(None, 1, 1, 10), (10, 1)], 10, 3),
    "embedding": Graph(F.embedding, [IDS, (100, 16)], 10, 1, buffers=3),
    "gelu of an embedding": Graph(lambda ids, table: F.gelu(F.embedding(ids, table)), [IDS, (100, 16)], 10, 1),
    "two embeddings": Graph(with_positions, [IDS, (100, 16), (50, 16)], 10, 1),
    "softmax": Graph(softmax, [(None,)], 10, 1),
    "sum of softmaxes": Graph(lambda a, b: softmax(a) + softmax(b), THREES * 2, 3, 1),
    "three softmaxes": Graph(lambda a: softmax(softmax(softmax(a))), THREES, 3, 1),
    "padded constant": Graph(padded_constant, [(None, 10)], 10, 1),
    **{f"conv {name}": Graph(function, FILTERS, 10, 1) for name, function in CONVOLUTIONS.items()},
    **{f"conv {name} of one image": Graph(function, FILTERS, 1, 1) for name, function in CONVOLUTIONS.items()},
    "padded conv": Graph(convolution(F.gelu, padding=2), FILTERS, 10, 1),
    "attention": Graph(lambda q, k, v: softmax(q @ k.mT / math.sqrt(8)) @ v, [(None, 8, 8)] * 3, 4, 1),
    "rand": Graph(lambda like: torch.rand(like.shape, device=like.device), THREES, 3, 1),
    "batch norm": Graph(lambda x: F.batch_norm(x, None, None, training=True), THREES, 3, 1),
    "layer norm": Graph(lambda x: F.layer_norm(x, (3,)), THREES, 3, 1),
    "rms norm": Graph(lambda x: F.rms_norm(x, (3,)), THREES, 3, 1),
}
RUNS = [(name, kind) for name, graph in GRAPHS.items() for kind in ("static", "symbolic")[: graph.size]]


def inputs(graph, size, device, kind="static"):
    torch.manual_seed(size)
    made = []
    for shape in graph.shapes:
        tensor = torch.randint(len(IDS), (size,)) if shape is IDS else torch.randn([each or size for each in shape])
        made.append(tensor.to(device) if shape is IDS else tensor.to(device) / 2)
        if kind == "symbolic" and (shape is IDS or shape[0] is None):
            torch._dynamo.mark_dynamic(made[-1], 0)
    return made


def seeded(function, arguments):
    torch.manual_seed(1)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN would use TF32
        return function(*arguments)


@pytest.mark.parametrize(("name", "kind"), RUNS)
def test_schedule(name, kind, device):
    graph, counter = GRAPHS[name], CompileCounterWithBackend(backend)
    schedule = ferrum.explain(graph.function, *inputs(graph, graph.size, device, kind))
    assert 1 <= len(schedule.kernels) <= graph.kernels, schedule
    assert graph.buffers in (None, len(schedule.buffers)), schedule

    compiled = torch.compile(lambda *tensors: graph.function(*tensors), backend=counter, fullgraph=True)
    # Whatever the back end, Dynamo traces a CPU convolution anew from 16 images on, where torch turns to NNPACK.
    largest = 15 if graph.shapes is FILTERS and device.type == "cpu" else 37
    for size in (graph.size, 7, largest) if kind == "symbolic" else (graph.size,):
        arguments = inputs(graph, size, device, kind)
        torch.testing.assert_close(seeded(compiled, arguments), seeded(graph.function, arguments), rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


def test_a_schedule_prints_readably():
    schedule = ferrum.explain(lambda x, w: F.gelu(x @ w).mm(w.T).sum(), torch.ones(2, 3), torch.ones(3, 4))
    lines = str(schedule).splitlines()
    assert lines[:2] == ["kernels: 3", "  ferrum    gemm(buf0, in0, in1)"]
    assert lines[2] == "  torch     aten.mm(buf1, buf0, in1)"
    assert lines[3].startswith("  inductor  cpp_fused") and lines[4] == "buffers: 5"
    assert "  buf0  float32[2, 4]" in lines


@pytest.mark.parametrize("options", [{"cpp.descriptive_names": False}, {"cpp_wrapper": True}], ids=str)
def test_the_count_does_not_rest_on_names(options):
    schedule = ferrum.explain(softmax, torch.ones(10), options=options)
    assert [kernel.origin for kernel in schedule.kernels] == ["inductor"]


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("inductor_internals.generated_modules", lambda compiled: set()),
        ("inductor_internals.wrap_call", lambda compiled, wrapper: None),
        ("compile.schedule.kernel_names", lambda module: set()),
    ],
    ids=["no code", "another entry", "no kernels"],
)
def test_explain_fails_if_it_loses_sight_of_inductors_kernels(name, changed, monkeypatch):
    monkeypatch.setattr(f"torch_ferrum.{name}", changed)
    with pytest.raises(Exception, match="explain cannot find the kernels"):
        ferrum.explain(softmax, torch.ones(10))


def test_a_function_that_computes_nothing_has_no_kernels():
    assert ferrum.explain(lambda x: (x, x.T), torch.ones(2, 3)).kernels == []


@pytest.mark.parametrize("size", [4096, 4097, 100_000])
def test_a_random_draw_is_one_kernel_with_eagers_numbers(size, device):
    def draw():
        return torch.rand(size, device=device)

    assert len(ferrum.explain(draw).kernels) == 1
    assert torch.equal(seeded(torch.compile(draw, backend=backend), ()), seeded(draw, ()))


def test_bernoulli_stays_torchs_own(device):
    """As `rand(...) < p`, it would take other numbers from the generator: on a GPU always, and here in float64."""

    def draws(p):
        return torch.bernoulli(p), torch.rand_like(p)

    p = torch.full((5000,), 0.5, dtype=torch.float64, device=device)
    torch.testing.assert_close(seeded(torch.compile(draws, backend=backend), [p]), seeded(draws, [p]), rtol=0, atol=0)


def test_every_kind_of_draw_gives_eagers_numbers(device):
    def draws(x):
        first, _unused, last = torch.randn_like(x), torch.rand_like(x), torch.randint(9, x.shape, device=device)
        filled = torch.empty_like(x).uniform_(), torch.empty_like(x).exponential_(), torch.bernoulli(x / 2)
        return last, first, F.dropout(x), torch.randperm(50, device=device), torch.multinomial(x, 3), *filled

    x = torch.ones(5000, device=device)
    torch.testing.assert_close(seeded(torch.compile(draws, backend=backend), [x]), seeded(draws, [x]), rtol=0, atol=0)


def test_torchs_attention_which_counts_as_a_draw_stays_right(device):
    def twice(q, k, bias):
        first = F.scaled_dot_product_attention(q, k, k, is_causal=True)
        return F.scaled_dot_product_attention(first.transpose(0, 1).sin(), k, k, bias * 2, dropout_p=0.5)

    shapes = (4, 4, 3, 8), (4, 4, 9, 8), (3, 9)
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    torch.testing.assert_close(seeded(torch.compile(twice, backend=backend), tensors), seeded(twice, tensors))


@needs_gpu
@pytest.mark.parametrize("name", GRAPHS)
def test_the_count_is_the_profilers(name):
    graph = GRAPHS[name]
    arguments = inputs(graph, graph.size, "cuda")
    compiled = torch.compile(lambda *tensors: graph.function(*tensors), backend=backend)
    with torch.no_grad():
        compiled(*arguments)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            compiled(*arguments)
            torch.cuda.synchronize()
    launches = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    assert len(launches) == len(ferrum.explain(graph.function, *arguments).kernels), launches
