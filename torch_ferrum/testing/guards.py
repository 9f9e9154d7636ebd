"""Memory that shows what a kernel wrote out of bounds, or failed to write."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.testing.case import Arguments
from torch_ferrum.torch_internals import TorchDispatchMode

GUARD_BYTES = 4096
POISONS = (0xFF, 0x5A)
"""The byte for each of two runs. The first makes NaN in every float dtype, and -1 in signed integers."""

_aten = torch.ops.aten
_UNINITIALIZED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_INITIALIZED = {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.full, _aten.full_like, _aten.new_full}


def _bytes(tensor: Tensor) -> Tensor:
    """The whole storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _guarded(tensor: Tensor, device: torch.device, poison: int, *, keep_values: bool) -> Tensor:
    """Bytes on `device` for the storage of `tensor`, with a guard on each side."""
    size = tensor.untyped_storage().nbytes()
    block = torch.full((size + 2 * GUARD_BYTES,), poison, dtype=torch.uint8, device=device)
    if keep_values:
        block[GUARD_BYTES:-GUARD_BYTES] = _bytes(tensor)
    return block


def _view(block: Tensor, like: Tensor) -> Tensor:
    offset = GUARD_BYTES // like.itemsize + like.storage_offset()
    return block.new_empty(0, dtype=like.dtype).set_(block.untyped_storage(), offset, like.shape, like.stride())


class GuardedArguments:
    """A copy of `arguments` on a device, with the same strides, offsets and shared memory."""

    def __init__(self, arguments: Arguments, device: torch.device, poison: int = POISONS[0]) -> None:
        self._tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        owners = {tensor.untyped_storage(): tensor for tensor in self._tensors.values()}
        blocks = {storage: _guarded(owner, device, poison, keep_values=True) for storage, owner in owners.items()}
        originals = {storage: block.clone() for storage, block in blocks.items()}
        self._blocks = {name: blocks[tensor.untyped_storage()] for name, tensor in self._tensors.items()}
        self._originals = {name: originals[tensor.untyped_storage()] for name, tensor in self._tensors.items()}
        self.values = arguments | {name: _view(self._blocks[name], like) for name, like in self._tensors.items()}

    def damage(self, mutated: Collection[str]) -> Iterator[str]:
        """Describes each change to a byte that is not in one of the `mutated` views."""
        for name in mutated:
            _view(self._originals[name], self._tensors[name]).copy_(self.values[name])
        for name, block in self._blocks.items():
            changed = block != self._originals[name]
            if name not in mutated and changed[GUARD_BYTES:-GUARD_BYTES].any():
                yield f"changed the read-only argument {name}"
            elif changed.any():
                yield f"wrote outside {name}"


class GuardedAllocations(TorchDispatchMode):
    """Poisons and guards what is allocated through torch, also inside the kernels of custom ops."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison = poison
        self._blocks: list[tuple[str, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if func.namespace != "aten" and tensors:
            # A mode is off while it handles an op. Going straight to the device's kernel lets it stay on.
            key = getattr(torch.DispatchKey, tensors[0].device.type.upper())
            with self:
                return func.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        result = func(*args, **kwargs)
        initialized = func.overloadpacket in _INITIALIZED
        allocates = (initialized or func.overloadpacket in _UNINITIALIZED) and "out" not in kwargs
        if not allocates or result.numel() == 0 or result.is_meta:
            return result
        block = _guarded(result, result.device, self._poison, keep_values=initialized)
        self._blocks.append((f"{result.dtype} {list(result.shape)}", block))
        return _view(block, result)

    def damage(self) -> Iterator[str]:
        for description, block in self._blocks:
            for side, guard in (("before", block[:GUARD_BYTES]), ("after", block[-GUARD_BYTES:])):
                if (guard != self._poison).any():
                    yield f"wrote {side} the output or workspace {description}"
