"""Ctrl-C at any moment leaves no mode or other state in force."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from interrupting import interrupt_at_random, thread_state
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ferrum as ferrum
from torch_ferrum import interrupts, tuning
from torch_ferrum.ops.capture import compile_ahead
from torch_ferrum.tuning import choice


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def ops_run(device):
    x = torch.ones(2, device=device)
    ferrum.scale_inplace(x, 2.0)
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize(
    "block",
    [
        lambda: interrupts.under(torch.device("meta")),
        interrupts.no_grad,
        lambda: interrupts.dispatching_to(Passing()),
        interrupts.inference_mode,
    ],
    ids=["device", "no_grad", "dispatch", "inference"],
)
def test_torchs_modes_end(block):
    def run():
        with block():
            F.relu(torch.ones(2))  # written in Python, where it takes a function mode off for a moment

    interrupt_at_random(run, 2000)


def test_launches_are_not_skipped_after_compiling_ahead(device):
    x = torch.ones(2, device=device)

    def run():
        with compile_ahead(device):
            ferrum.scale_inplace(x, 2.0)

    interrupt_at_random(run, 1000, lambda: ops_run(device))


@pytest.mark.parametrize("block", [tuning.enabled, lambda: tuning.forced(min)], ids=["enabled", "forced"])
def test_tuning_ends(block):
    def run():
        with block():
            pass

    def check():
        assert not choice._sessions and not choice._pickers

    interrupt_at_random(run, 1000, check)


def test_a_block_cleans_up_once_and_works_in_an_exit_stack():
    calls = []
    with interrupts.finishing(lambda: calls.append("with")):
        assert not calls
    with contextlib.ExitStack() as stack:
        stack.enter_context(interrupts.finishing(lambda: calls.append("stack")))
        assert calls == ["with"]
    assert calls == ["with", "stack"]


def test_dispatch_modes_in_two_threads_leave_no_flag_set():
    before, entered, left = thread_state(), threading.Event(), threading.Event()

    def other():
        with interrupts.dispatching_to(Passing()):
            entered.set()
            left.wait()

    with interrupts.dispatching_to(Passing()):
        (thread := threading.Thread(target=other)).start()
        entered.wait(0.1)
    left.set()
    thread.join()
    assert thread_state() == before
