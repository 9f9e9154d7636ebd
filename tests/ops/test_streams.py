"""Ops run in order on the current stream, never wait for the device, and share no scratch memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from proving import SAMPLES, WITH_WORKSPACES, assert_same_bits, each_op, inputs, needs_gpu, on, run

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.testing.runs import outcome

GUARD = -127.0


def test_stream_order(device):
    api = torch.get_device_module(device)
    x = ((torch.arange(3 * 19) % 7 - 3) / 8).view(3, 19)
    weight = ((torch.arange(17 * 19) % 9 - 4) / 16).view(17, 19)
    product, guard = (x @ weight.T).flatten(), torch.full((7,), GUARD)
    x, weight = x.to(device, torch.float16), weight.to(device, torch.float16)
    out, copies = (torch.full((size,), GUARD, dtype=torch.float16, device=device) for size in (58, 123))
    api.synchronize()

    stream, event = api.Stream(), api.Event()
    with api.stream(stream):
        ferrum.gemm(x, weight, out=out[:51].view(3, 17))
        ferrum.copy_slice(out, 0, copies, 7, 51)
        ferrum.scale_inplace(out[:51], 0.5)
        ferrum.copy_slice(out, 0, copies, 65, 51)
        event.record()
    api.synchronize()
    assert event.query()
    assert torch.equal(out.cpu().float(), torch.cat([product / 2, guard]))
    assert torch.equal(copies.cpu().float(), torch.cat([guard, product, guard, product / 2, guard]))

    del stream
    with api.stream(api.Stream()):
        ferrum.scale_inplace(out[:51], -2.0)
        ferrum.copy_slice(out, 0, copies, 7, 51)
    api.synchronize()
    assert torch.equal(out.cpu().float(), torch.cat([-product, guard]))
    assert torch.equal(copies.cpu().float(), torch.cat([guard, -product, guard, product / 2, guard]))


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", [*SAMPLES.values(), *WITH_WORKSPACES], ids=str)
def test_no_op_synchronizes(case):
    """Covers waits through torch. A wait in the driver would break the capture tests."""
    arguments = on(torch.device("cuda"), case.arguments(torch.float16))
    tuning.forget_choices()
    torch.cuda.set_sync_debug_mode("error")
    try:
        returned = case.function(**arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = run(case, on(torch.device("cuda"), case.arguments(torch.float16)))
    assert_same_bits(outcome(case, returned, arguments), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_an_op_runs_on_its_tensors_device(op):
    case = SAMPLES[op]
    with torch.cuda.device(0):
        assert_same_bits(run(case, inputs(case, "cuda:1")), run(case, inputs(case, "cuda:0")))
        assert torch.cuda.current_device() == 0


@each_op
def test_the_default_device_and_dtype_do_not_matter(op, device):
    case = SAMPLES[op]
    arguments, expected = inputs(case, device), run(case, inputs(case, device))
    tuning.forget_choices()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            returned = case.function(**arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(outcome(case, returned, arguments), expected)


@each_op
def test_a_new_thread_can_call_an_op(op, device):
    """Such a thread has no current CUDA context."""
    case = SAMPLES[op]
    arguments, expected = inputs(case, device), run(case, inputs(case, device))
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(run, case, arguments).result(), expected)


@pytest.mark.parametrize("case", WITH_WORKSPACES, ids=str)
def test_two_threads_on_two_streams_share_no_scratch(case, device):
    api, rounds, start = torch.get_device_module(device), 6, threading.Barrier(2, timeout=120)
    built = [case.arguments(torch.float16, seed) for seed in range(2)]
    expected = [run(case, on(device, arguments)) for arguments in built]
    calls = [[on(device, arguments) for _ in range(rounds)] for arguments in built]
    api.synchronize()
    tuning.forget_choices()

    def work(own_calls):
        with api.stream(api.Stream()):
            start.wait()
            if device.type == "cuda":
                torch.cuda._sleep(20_000_000)  # Lets both streams fill, so that their kernels run side by side.
            returned = [case.function(**arguments) for arguments in own_calls]
            return [outcome(case, *pair) for pair in zip(returned, own_calls, strict=True)]

    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(pool.map(work, calls), expected, strict=True):
            for result in results:
                assert_same_bits(result, wanted)
