"""Refuses the two things that a function can do to a tensor without any mode of torch's seeing it."""

import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.recording import host_reads
from torch_ferrum.torch_internals import BEFORE_SWAP, use_count


class _Thread(threading.local):
    is_recording = False


_thread = _Thread()


def _before_saving(storage: object) -> None:
    if _thread.is_recording:
        host_reads.refuse("pickle or torch.save")


def _before_swap(tensor: Tensor) -> int:
    if _thread.is_recording:
        raise RuntimeError("a captured function must not call swap_tensors: a replay would skip that")
    return use_count(tensor)


# Torch asks these functions, lowest number first, for the device of each storage that it saves. Ours names none.
torch.serialization.register_package(-26, _before_saving, lambda storage, location: None)


@interrupts.contextmanager
def refused() -> Iterator[None]:
    with interrupts.assigned(_thread, "is_recording", True), interrupts.assigned(Tensor, BEFORE_SWAP, _before_swap):
        yield
