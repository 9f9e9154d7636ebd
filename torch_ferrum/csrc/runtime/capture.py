"""Capture on the CPU: a list of launches that C++ replays, with Python steps for any torch ops between them."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from torch_ferrum.csrc.runtime import native
from torch_ferrum.recording import recorder
from torch_ferrum.recording.replay import KernelStep


def _native_run(steps: Sequence[KernelStep]) -> Callable[[], None]:
    words: list[Any] = []
    for call, views in steps:
        words += [len(views), ctypes.cast(ctypes.c_char_p(call.encoded), ctypes.c_void_p).value]
        words += [view.address() if view else 0 for view in views]
    encoded, replay = struct.pack(f"{len(words) + 1}P", *words, 0), native.library().ferrum_replay

    def run() -> None:
        if replay(encoded):
            native.raise_last_error()

    return run


record = functools.partial(recorder.record, native.diversion, _native_run)


def watching(note: Callable[[str, Sequence[Tensor | None]], None]) -> AbstractContextManager[None]:
    """Tells `note` the name and tensors of each launch by this thread."""

    def sink(call: native.EncodedCall, tensors: Sequence[Tensor | None]) -> None:
        note(call.kernel.rpartition("_")[0], tensors)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if native.library().ferrum_launch(call.encoded, struct.pack(f"{len(addresses)}P", *addresses)):
            native.raise_last_error()

    return native.diverted(sink)


compile_ahead = functools.partial(native.diverted, lambda call, tensors: None)
"""The kernels are already compiled, so this only skips launches."""
