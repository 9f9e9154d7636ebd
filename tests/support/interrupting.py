"""Raises KeyboardInterrupt at random moments, and checks what that leaves behind."""

import random
import signal
import sys
import time

import torch
from torch.utils import _python_dispatch


def thread_state():
    """All of torch's that a block may change."""
    return {
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "function modes": torch._C._len_torch_function_stack(),
        "flags": [value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_")],
        "keys": (str(torch._C._dispatch_tls_local_include_set()), str(torch._C._dispatch_tls_local_exclude_set())),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "stream": torch.cuda.is_initialized()
        and (torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()),
    }


def interrupt_at_random(run, count, check=lambda: None):
    """Calls `run` until `count` calls were cut short by a timer's signal.

    `check` follows each of them twice: with the traceback alive, as a notebook keeps it, and without.
    """
    run()
    seconds = min(_seconds(run) for _ in range(3))
    draw, before, is_armed = random.Random(0), thread_state(), False

    def interrupt(number, frame):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    handler, report = signal.signal(signal.SIGALRM, interrupt), sys.unraisablehook
    # Python drops an interrupt that lands in a finalizer.
    sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or report(lost)
    try:
        while count:
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + draw.random() * seconds)
                run()
                is_armed = False
                continue
            except BaseException:  # torch turns some interrupts into other errors
                if is_armed:
                    raise
                assert thread_state() == before
                check()
            assert thread_state() == before
            check()
            count -= 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        sys.unraisablehook = report


def _seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
