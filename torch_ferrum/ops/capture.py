"""Records a sequence of launches once and replays it with no Python per op."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torch_ferrum.ops import backends, checks

Result = TypeVar("Result")


class Captured(Generic[Result]):
    """A recorded function. Every replay reads the same `inputs` and overwrites the same `outputs`."""

    def __init__(self, recording: Any, inputs: tuple[Tensor, ...], outputs: Result) -> None:
        self._recording = recording
        self.inputs = inputs
        self.outputs = outputs

    def replay(self) -> Result:
        self._recording.replay()
        return self.outputs

    def __call__(self, *inputs: Tensor) -> Result:
        """Copies new values into the captured inputs, then replays."""
        if len(inputs) != len(self.inputs):
            raise TypeError(f"the function was captured with {len(self.inputs)} inputs, got {len(inputs)}")
        for index, (recorded, given) in enumerate(zip(self.inputs, inputs, strict=True)):
            checks.tensor(f"input {index}", given, recorded.shape, recorded.dtype)
        with torch.inference_mode():
            # One new value may be another captured input, as in a call with two of them swapped.
            changed = [(old, new.clone()) for old, new in zip(self.inputs, inputs, strict=True) if old is not new]
            for recorded, given in changed:
                recorded.copy_(given)
        return self.replay()


def capture(
    function: Callable[..., Result],
    *inputs: Tensor,
    device: torch.device | str | None = None,
    share_memory_with: Captured | None = None,
) -> Captured[Result]:
    """Records the work of `function(*inputs)` without running it: a CUDA graph on a GPU, a launch list on the CPU.

    The function may mix ferrum and torch ops but must not read a tensor's values on the host. Tensors that it uses
    besides `inputs` must outlive the result. `device` is needed only when there are no inputs. Captures that never run
    at the same time can share memory; a replay of one may then overwrite the outputs of another.
    """
    if device is None and not inputs:
        raise ValueError("capture needs a device when the function has no inputs")
    device = inputs[0].device if device is None else torch.device(device)
    shared = share_memory_with._recording if share_memory_with else None
    with torch.no_grad():
        recording, outputs = backends.module(device, "runtime.capture").record(
            lambda: function(*inputs), device, shared
        )
    return Captured(recording, inputs, outputs)


def compile_ahead(device: torch.device) -> AbstractContextManager[None]:
    """In this block, the calling thread's ops on `device` only prepare their kernels: outputs stay unwritten.

    The kernels compile side by side, and are ready when the block ends.
    """
    return backends.module(device, "runtime.capture").compile_ahead()
