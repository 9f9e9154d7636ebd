import gc
import itertools
import os
from pathlib import Path

import pytest
import torch
from proving import SAMPLES, WITH_WORKSPACES, inputs, needs_gpu, run_python

import torch_ferrum as ferrum
from torch_ferrum import memory
from torch_ferrum.ops.op import PLAN_LIMIT
from torch_ferrum.ops.registry import OPS

STATM = Path("/proc/self/statm")


def test_the_cpu_has_no_cache_and_no_switch():
    memory.empty("cpu")
    answers = memory.has_cache("cpu"), memory.enable("cpu"), memory.disable("cpu"), memory.cached_bytes("cpu")
    assert answers == (False, False, False, 0)


def test_the_default_device_is_the_best_one():
    assert memory.has_cache() == torch.cuda.is_available()


def test_an_unknown_or_absent_device_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="must be cpu or cuda or mps, got meta"):
        memory.cached_bytes("meta")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no CUDA device"):
        memory.disable("cuda")


@pytest.fixture
def x():
    """An output of this size gets a block of its own. The side stream keeps it out of blocks that other tests left."""
    gc.collect()
    memory.empty()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield torch.ones(46 * 2**20, dtype=torch.float16, device="cuda")
    memory.enable()


@needs_gpu
def test_a_freed_output_is_cached_and_reused(x):
    output = ferrum.gelu(x)
    address, before = output.data_ptr(), memory.cached_bytes()
    del output
    assert memory.cached_bytes() == before + x.nbytes
    assert ferrum.gelu(x).data_ptr() == address
    assert x.clone().data_ptr() == address


@needs_gpu
@pytest.mark.parametrize("release", [memory.empty, memory.disable])
def test_cached_memory_is_released(release, x):
    ferrum.gelu(x)
    before = memory.cached_bytes()
    release()
    assert memory.cached_bytes() <= before - x.nbytes


@needs_gpu
def test_nothing_is_cached_while_disabled(x):
    assert memory.disable()
    before = memory.cached_bytes()
    assert ferrum.gelu(x)[-1].item() == pytest.approx(0.8413, abs=1e-3)
    assert memory.cached_bytes() == before
    assert memory.enable()
    ferrum.gelu(x)
    assert memory.cached_bytes() == before + x.nbytes


@needs_gpu
@pytest.mark.parametrize(("allocator", "printed"), [("native", "True False"), ("cudaMallocAsync", "False True")])
def test_the_switch_as_a_process_first_use_of_cuda(allocator, printed):
    code = """
import torch
from torch_ferrum import memory
switched = memory.disable("cuda")
kept = torch.empty(2**20, device="cuda")
print(switched, torch.cuda.memory_reserved() > 0)
"""
    assert run_python(code, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}").strip() == printed


def assert_steady(work):
    def driver_calls():
        stats = torch.cuda.memory_stats()
        return stats["num_device_alloc"], stats["num_device_free"], stats["allocated_bytes.all.current"]

    for _ in range(3):
        work()
    gc.collect()
    before = driver_calls()
    for _ in range(10):
        work()
    gc.collect()
    assert driver_calls() == before


@needs_gpu
def test_a_steady_loop_of_ops_asks_the_driver_for_nothing():
    calls = [(case, inputs(case, "cuda")) for case in (*SAMPLES.values(), *WITH_WORKSPACES)]
    assert_steady(lambda: [case.function(**arguments) for case, arguments in calls])


@needs_gpu
def test_a_steady_loop_of_generate_calls_asks_the_driver_for_nothing():
    from transformers import LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    llm = ferrum.LLM.from_config(LlamaConfig(vocab_size=256, **sizes), "cuda", torch.float16)
    assert_steady(lambda: llm.generate([[5, 6, 7], [8] * 40], max_new_tokens=8, temperature=0, ignore_eos=True))


@pytest.mark.skipif(not STATM.exists(), reason="needs Linux")
def test_resident_memory_is_flat_over_100_000_calls():
    calls = itertools.cycle([(case.function, inputs(case, "cpu")) for case in SAMPLES.values()])

    def resident_bytes_after(count):
        for function, arguments in itertools.islice(calls, count):
            function(**arguments)
        return int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes_after(70_000)  # malloc takes tens of thousands of calls to settle
    assert resident_bytes_after(100_000) - before < 2**20


def test_ever_changing_scalars_do_not_pile_up_plans():
    x = torch.ones(3)
    for step in range(PLAN_LIMIT + 10):
        ferrum.scale_inplace(x, 1 + step * 1e-12)
    assert len(OPS["scale_inplace"]._plans) <= PLAN_LIMIT
