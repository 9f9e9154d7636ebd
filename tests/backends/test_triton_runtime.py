"""What happens when a kernel does not load, a PTX edit does not apply, or Triton has changed."""

import ast
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import triton
import tuning_support
from proving import needs_gpu, run_python
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import wrap_handle_tensordesc
from triton.tools.tensor_descriptor import TensorDescriptor
from tuning_support import gelu

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.ops.registry import triton_on_cpu
from torch_ferrum.triton import gemm
from torch_ferrum.triton.gemm.tiled import Tiled
from torch_ferrum.triton.runtime import compiler, device, internals, launcher
from torch_ferrum.triton.runtime.cluster import with_cluster
from torch_ferrum.triton.runtime.eviction import with_hints


def offline(call):
    return run_python(f"import triton_faults; triton_faults.{call}", TRITON_INTERPRET="0").splitlines()


@pytest.fixture
def rig(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRUM_CACHE_DIR", str(tmp_path))
    with triton_on_cpu():
        yield tuning_support.Rig(torch.device("cpu"), monkeypatch)


def unavailable(out, x):
    raise compiler.KernelUnavailable("too large")


def test_the_next_candidate_takes_over_for_good(rig, caplog):
    rig.plant("gelu", {"trusted": gelu, "second": unavailable, "first": unavailable, "third": gelu}, default="first")
    x = rig.random(5)
    with caplog.at_level(logging.WARNING, "torch_ferrum.tuning"):
        for _ in range(2):
            assert torch.equal(ferrum.gelu(x), torch.nn.functional.gelu(x))
        assert rig.ran == ["first", "second", "third", "third"]
        ferrum.gelu(rig.random(6))
    assert ["too large" in message for message in caplog.messages] == [True, True]


def test_with_no_candidate_left_each_call_says_why(rig):
    rig.plant("gelu", dict.fromkeys(["a", "b", "trusted"], unavailable), default="a")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="too large"):
            ferrum.gelu(rig.random(5))
    assert rig.ran == ["a", "b", "trusted", "trusted"]


def test_other_errors_and_forced_candidates_do_not_give_way(rig):
    rig.plant("gelu", {"faulty": lambda out, x: 1 / 0, "large": unavailable, "trusted": gelu}, default="faulty")
    with pytest.raises(ZeroDivisionError):
        ferrum.gelu(rig.random(5))
    with tuning.forced(lambda op, offer: "large"), pytest.raises(compiler.KernelUnavailable):
        ferrum.gelu(rig.random(5))
    assert rig.ran == ["faulty", "large"]


def test_what_is_compiled_ahead_when_something_is_broken():
    assert offline("print_what_loads()") == [
        "nothing: hopper, cluster of 4, hinted",
        "the cluster's edit: hopper, hinted",
        "overriding the PTX: hopper",
        "shared memory: hopper, hinted",
        "Gluon: tiled",
        "the disk: ",
    ]


@needs_gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("broken", [Tiled(128, 128, 256, 8, 8), Tiled(64, 48, 64, 4, 2)], ids=["load", "compile"])
def test_a_default_that_the_card_cannot_run_gives_way(broken, captured, monkeypatch):
    usual = gemm.configs
    monkeypatch.setattr(gemm, "configs", lambda problem: [broken._replace(split_k=1 + captured), *usual(problem)])
    tuning.forget_choices()
    x, weight = (torch.randint(-2, 3, (rows, 512), device="cuda").half() for rows in (40 + 32 * captured, 256))
    run = (
        ferrum.capture(lambda: ferrum.gemm(x, weight), device="cuda").replay
        if captured
        else lambda: ferrum.gemm(x, weight)
    )
    assert torch.equal(run(), (x.double() @ weight.double().T).half())
    assert compiler._unavailable
    tuning.forget_choices()


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_the_public_launch_gives_the_same(rows, monkeypatch):
    x, weight = torch.randn(rows, 512, device="cuda").half(), torch.randn(256, 512, device="cuda").half()
    direct = ferrum.gemm(x, weight)
    monkeypatch.setattr(internals, "launches_directly", lambda: False)
    tuning.forget_choices()
    assert torch.equal(ferrum.gemm(x, weight), direct)
    assert torch.equal(ferrum.capture(lambda: ferrum.gemm(x, weight), device="cuda").replay(), direct)
    tuning.forget_choices()


def _small_integers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


def _is_product(result, x, weight):
    return torch.equal(result, (x.double() @ weight.double().T).half())


@needs_gpu
def test_encoded_descriptors_serve_any_values_stream_and_thread(monkeypatch):
    monkeypatch.setattr(launcher, "_encoded", encoded := {})
    xs, weight = _small_integers(2, 40, 512), _small_integers(256, 512)

    def multiply(stream):
        with torch.cuda.stream(stream):
            return all(_is_product(ferrum.gemm(x.neg_(), weight), x, weight) for x in (*xs, *xs, *xs))

    assert multiply(torch.cuda.current_stream())
    assert 0 < len(encoded) < 12
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(multiply, torch.cuda.current_stream()).result()
    assert multiply(torch.cuda.Stream())


@needs_gpu
def test_encoded_descriptors_are_few_and_hold_no_memory_that_a_graph_or_a_tensor_needs(monkeypatch):
    monkeypatch.setattr(launcher, "_encoded", encoded := {})
    monkeypatch.setattr(launcher, "_MOST_ENCODED", 2)
    xs, weight = _small_integers(5, 40, 512), _small_integers(256, 512)
    ferrum.gemm(xs[0], weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ferrum.gemm(xs[0], weight)
    for x in xs:
        other = _small_integers(256, 512)
        assert _is_product(ferrum.gemm(x, other), x, other)
        assert 0 < len(encoded) <= 2
        before, size = torch.cuda.memory_allocated(), other.nbytes
        del other
        assert torch.cuda.memory_allocated() <= before - size
    xs.neg_()
    graph.replay()
    assert _is_product(replayed, xs[0], weight)


def test_a_cluster_is_declared_exactly_once():
    assert with_cluster(".entry k()\n.reqntid 128\n", 2) == ".entry k()\n.reqnctapercluster 2\n.reqntid 128\n"
    for ptx in ("", ".entry k()\n.maxntid 128\n", ".reqntid 128\n.reqntid 128\n"):
        assert with_cluster(ptx, 1) == ptx
        with pytest.raises(RuntimeError, match="reqntid"):
            with_cluster(ptx, 2)


def test_hints_need_both_marks():
    begin, copy, end = "// read once {\n", "cp.async.bulk.tensor.2d [a], [b], [c];\n", "// } read once\n"
    assert with_hints(copy + begin + copy + end + copy).count("cache_hint") == 1
    for ptx in (begin + copy, copy + end, begin + copy + begin + copy + end):
        assert with_hints(ptx) == ptx


def test_this_triton_has_every_private_name():
    assert internals.missing == []
    assert internals.launches_directly()


def test_a_descriptor_has_the_type_that_triton_gives_it():
    ours, tritons = offline("print_descriptor_types()")
    assert ours == tritons


class Loaded:
    """A compiled kernel that notes how it is launched."""

    function, packed_metadata = "code", "metadata"

    def __init__(self):
        self.calls = []

    def run(self, *args):
        self.calls.append(args)

    def __getitem__(self, grid):
        return lambda *args, stream: self.calls.append((grid, stream, args))


def _with_another_argument(kernel, grid):
    return lambda *args, stream: kernel.run(*grid, stream, kernel.function, kernel.packed_metadata, *[None] * 4, *args)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (None, (4, 2, 1, "stream", "code", "metadata", None, None, None, 7)),
        (_with_another_argument, ((4, 2, 1), "stream", (7,))),
        (lambda kernel, grid: kernel.renamed, ((4, 2, 1), "stream", (7,))),
    ],
)
def test_a_changed_launcher_means_the_public_launch(changed, expected, monkeypatch):
    monkeypatch.setattr(internals, "launches_directly", internals.launches_directly.__wrapped__)
    if changed:
        monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", changed)
    start, prefix, encoders = internals.starter(kernel := Loaded(), (4, 2))
    start("stream", *prefix, 7)
    assert (kernel.calls, encoders) == ([expected], ())


def test_descriptors_are_encoded_as_triton_would(monkeypatch):
    utils = Mock()
    utils.fill_tma_descriptor = utils.fill_tma_descriptor_tiled = lambda *fields: fields
    monkeypatch.setattr(triton.runtime, "driver", Mock(active=Mock(utils=utils)))
    shared = {"elem_size": 2, "elem_type": 6, "block_size": [8, 8], "fp4_padded": False}
    formats = [shared | {"swizzle": at} for at in range(2)]
    signature = dict(enumerate(["tensordesc<fp16[8, 8]>", "i32", "tensordesc<fp16[8, 8]>"]))
    first, second = (TensorDescriptor.from_tensor(torch.empty(rows, 8).half(), [8, 8]) for rows in (8, 16))

    def launch(self, *args):
        own = args[9:]  # Triton 3.6 hands these over one by one
        return self.launch(*[None] * 13, *(own if triton.__version__.startswith("3.6") else [own]))

    kernel, calls = Loaded(), []
    kernel.run = type("Launcher", (), {"__call__": launch})()
    kernel.run.launch = wrap_handle_tensordesc(lambda *args: calls.append(tree_leaves(args)), signature, formats)
    start, prefix, encoders = internals.starter(kernel, (4, 2))
    start("stream", *prefix, *encoders[0](first), 7, *encoders[1](second))
    kernel.run(4, 2, 1, "stream", *prefix, first, 7, second)
    assert calls[0] == calls[1]
    assert second.base.data_ptr() in calls[0]


def test_no_other_module_reaches_into_triton():
    public = ("triton.language", "triton.experimental.gluon", "triton.backends.compiler")
    for path in Path(launcher.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "internals.py" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("triton."):
                assert node.module.startswith(public) or node.module == "triton.experimental", path
                assert not any(name[0] == "_" for name in [*node.module.split("."), *(a.name for a in node.names)]), (
                    path
                )


def test_watching_sees_only_its_own_thread_and_leaves_nothing_behind():
    names, plain, x = [], launcher.Kernel.__call__, torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu")
    with triton_on_cpu(), launcher.watching(lambda name, tensors: names.append(name)):
        with launcher.watching(lambda name, tensors: None):
            (other := threading.Thread(target=ferrum.softmax, args=[x])).start()
            other.join()
        ferrum.gelu(x)
    assert names == ["activation"]
    assert launcher.Kernel.__call__ is plain


def test_stages_follow_the_shared_memory():
    small, large = device.Hardware(86, 82, 99 << 10), device.Hardware(90, 132, 227 << 10)
    assert [card.stages(32 << 10, most=5) for card in (small, large)] == [3, 5]
    assert [card.stages(48 << 10, most=5, reserved=64 << 10) for card in (small, large)] == [1, 3]


def test_candidates_keep_the_names_that_tuning_files_hold():
    assert set(offline("print_candidates()")) >= {
        "narrow-4-8-8-4-1-512",
        "vector-4-512-2-4-128-1",
        "tiled-16-64-32-4-2-1-0",
        "hopper-8-64-256-4-5-1-256-0-False",
        "hopper-8-64-256-4-4-2-256-0-True",
        "vector-2-2-2-2",
        "tiled-16-64-64-4-3-1",
        "narrow-2-8-2-False",
        "narrow-2-4-2-True",
        "hopper-16-256-4-3-2",
        "bypair-vector-2-1024-2-4-0-1-vector-8-256-1-4-0-1",
        "grouped-16-tile-64-128-4-3-tile-64-128-4-3",
        "bypair-vector-2-8-1-1-vector-1-1-3-3",
    }
