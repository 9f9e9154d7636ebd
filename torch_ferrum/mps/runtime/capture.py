"""Capture on Metal. Torch has no graphs there, so a replay encodes each launch again, but skips the op layer."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from torch_ferrum.mps.runtime.launcher import Shader, diversion
from torch_ferrum.recording import recorder
from torch_ferrum.recording.replay import KernelStep


def _bind(steps: Sequence[KernelStep]) -> Callable[[], None]:
    launches = [kernel.bound([view and view.tensor() for view in views]) for kernel, views in steps]

    def run() -> None:
        for launch in launches:
            launch()

    return run


def watching(note: Callable[[str, Sequence[Tensor | None]], None]) -> AbstractContextManager[None]:
    """Tells `note` the name and tensors of each launch by this thread."""

    def sink(kernel: Shader, tensors: Sequence[Tensor | None]) -> None:
        note(kernel.name, tensors)
        kernel.bound(tensors)()

    return diversion.to(sink)


record = functools.partial(recorder.record, diversion, _bind)
compile_ahead = functools.partial(diversion.to, lambda kernel, tensors: kernel.compiled())
