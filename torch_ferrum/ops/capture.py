"""Records a sequence of launches once and replays it with no Python per op."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.launch import Spec
from torch_ferrum.ops import backends, checks, overlap
from torch_ferrum.recording import unseen
from torch_ferrum.recording.closure import Closure, plain_tensors
from torch_ferrum.torch_internals import tree_leaves, version_of

Result = TypeVar("Result")


class Captured(Generic[Result]):
    """A recorded function. Calling it is like calling the function, but every call overwrites the same `outputs`."""

    def __init__(
        self, recording: Any, inputs: tuple[Tensor, ...], buffers: tuple[Tensor, ...], outputs: Result
    ) -> None:
        self.inputs = inputs
        """The tensors that were given to `capture`."""
        self.outputs = outputs
        self._recording, self._buffers = recording, buffers
        self._runs_in_place = buffers is inputs
        self._written = [
            at
            for at, buffer in enumerate(buffers)
            if not self._runs_in_place and (version_of(buffer) or buffer.untyped_storage() in recording.written)
        ]
        tensors = (leaf for leaf in tree_leaves((buffers, outputs)) if isinstance(leaf, Tensor))
        self._overwritten = {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}
        self._returned = Closure((output, output.detach()) for output in plain_tensors(outputs))

    def replay(self) -> Result:
        """Runs on what `inputs` hold now."""
        if not self._runs_in_place:
            return self(*self.inputs)
        self._recording.replay()
        return self.outputs

    def __call__(self, *inputs: Tensor) -> Result:
        """Copies the inputs in, replays, and copies back those that the function writes to."""
        self._check(inputs)
        if not self._runs_in_place:
            self._returned.require_unchanged()
        with interrupts.inference_mode():
            # An input may be an earlier output, or lie in the buffer of another input.
            copies = [
                (buffer, given.clone() if given.untyped_storage() in self._overwritten else given)
                for buffer, given in zip(self._buffers, inputs, strict=True)
                if given is not buffer
            ]
            for buffer, source in copies:
                buffer.copy_(source)
            self._recording.replay()
            for at in self._written:
                if inputs[at].untyped_storage() not in self._overwritten:
                    inputs[at].copy_(self._buffers[at])
        return self.outputs

    def _check(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self.inputs):
            raise TypeError(f"the function was captured with {len(self.inputs)} inputs, got {len(inputs)}")
        _require_tensors(inputs)
        for at, (buffer, given) in enumerate(zip(self._buffers, inputs, strict=True)):
            if given.shape != buffer.shape or given.dtype != buffer.dtype:
                checks.tensor(f"input {at}", given, buffer.shape, buffer.dtype)
        for written in self._written:
            for at, other in enumerate(inputs):
                if at != written and _overlap(inputs[written], other):
                    raise ValueError(f"the function writes to input {written}, so input {at} must not overlap it")


def _require_tensors(inputs: Sequence[object]) -> None:
    for at, given in enumerate(inputs):
        if not isinstance(given, Tensor):
            raise TypeError(f"input {at} must be a tensor, got {type(given).__name__}")


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.untyped_storage() is not second.untyped_storage() or not (first.numel() and second.numel()):
        return False
    one, other, distance = Spec.of(first), Spec.of(second), second.data_ptr() - first.data_ptr()
    spans_meet = -other.span * second.itemsize < distance < one.span * first.itemsize
    return spans_meet and not overlap.interleave(one, other, distance)


def capture(
    function: Callable[..., Result],
    *inputs: Tensor,
    device: torch.device | str | None = None,
    share_memory_with: Captured | None = None,
    borrow: bool = False,
) -> Captured[Result]:
    """Records the work of `function(*inputs)` without running it: a CUDA graph on a GPU, a launch list on the CPU.

    The function may mix ferrum and torch ops but must not read a tensor's values on the host. It works on copies of
    `inputs`, and on any other tensor where that lies. `device` is needed only when there are no inputs. Captures that
    never run at the same time can share memory; a replay of one may then overwrite the outputs of another.

    With `borrow`, the function works on `inputs` themselves, so a call with other tensors overwrites them. On CUDA,
    it is then also up to you to keep the other tensors alive and in place, which spares the checks.
    """
    _require_tensors(inputs)
    if device is None and not inputs:
        raise ValueError("capture needs a device when the function has no inputs")
    device = inputs[0].device if device is None else torch.device(device)
    if backends.module(device, "runtime.device").is_capturing():
        raise RuntimeError("a function cannot be captured while another is being captured")
    buffers = inputs if borrow or not inputs else _buffers_for(inputs, device)
    record = backends.module(device, "runtime.capture").record
    shared = share_memory_with._recording if share_memory_with else None
    # Autocast's earlier cast of a weight would be stale in a replay, and one that it caches here has no values yet.
    torch.clear_autocast_cache()
    with interrupts.no_grad(), interrupts.finishing(torch.clear_autocast_cache), unseen.refused():
        recording, outputs = record(lambda: _call_on_aliases(function, buffers), device, shared, borrow)
    return Captured(recording, inputs, buffers, outputs)


def _call_on_aliases(function: Callable[..., Result], buffers: Sequence[Tensor]) -> Result:
    """The function may add and drop dimensions of size 1, which moves no element."""
    aliases = [buffer.detach() for buffer in buffers]
    result = function(*aliases)
    for at, (alias, buffer) in enumerate(zip(aliases, buffers, strict=True)):
        if alias.data_ptr() != buffer.data_ptr() or Spec.of(alias.squeeze()) != Spec.of(buffer.squeeze()):
            raise RuntimeError(
                f"a captured function must not give input {at} new data, shape or strides: a replay would skip that"
            )
    return result


def _buffers_for(inputs: Sequence[Tensor], device: torch.device) -> tuple[Tensor, ...]:
    for at, given in enumerate(inputs):
        checks.require(given.device.type == device.type, f"input {at}", f"be on {device}", str(given.device))
    with interrupts.inference_mode(False):  # so that their versions count writes
        return tuple(torch.empty_like(given, requires_grad=False) for given in inputs)


def compile_ahead(device: torch.device) -> AbstractContextManager[None]:
    """In this block, the calling thread's ops on `device` only prepare their kernels: outputs stay unwritten.

    The kernels compile side by side, and are ready when the block ends.
    """
    return backends.module(device, "runtime.capture").compile_ahead()
