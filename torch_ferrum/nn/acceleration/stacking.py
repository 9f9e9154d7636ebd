"""Keeps a gate and an up weight in one allocation, so that one product does for both."""

import collections
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import dlpack

from torch_ferrum import interrupts

_WHOLE_STORAGE_SAVERS = ("safetensors.", "huggingface_hub.")
"""Their functions that save or load a model refuse a tensor that is part of a storage."""


def _is_dense(weight: Tensor) -> bool:
    """Whether it has a storage. The plain tensors that `torch.func` puts in the place of parameters may not."""
    return type(weight) is torch.nn.Parameter and weight.layout is torch.strided and not weight.is_nested


def stacked(gate: Tensor, up: Tensor) -> Tensor | None:
    """Both as one matrix, if one still lies right after the other: moving or casting the model parts them."""
    if not (_is_dense(gate) and _is_dense(up)):
        return None
    shape = gate.shape
    if gate.untyped_storage() is not up.untyped_storage() or up.data_ptr() != gate.data_ptr() + gate.nbytes:
        return None
    if len(shape) != 2 or up.shape != shape or not (gate.is_contiguous() and up.is_contiguous()):
        return None
    return gate.as_strided((2 * shape[0], shape[1]), (shape[1], 1))


def addresses(model: Module) -> collections.Counter[int]:
    """How many of the model's tensors start at each address."""
    buffers = [each for each in model.buffers() if type(each) is Tensor and each.layout is torch.strided]
    return collections.Counter(each.data_ptr() for each in (*filter(_is_dense, model.parameters()), *buffers))


def stack(mlp: Module, gate: Tensor, up: Tensor, users: collections.Counter[int]) -> bool:
    """Moves the two weights together, unless another tensor or another process shares the memory of one."""
    if stacked(gate, up) is not None:
        return True
    if gate is up or not (_is_dense(gate) and _is_dense(up)):
        return False
    if (gate.shape, gate.dtype, gate.device) != (up.shape, up.dtype, up.device):
        return False
    if not gate.is_meta and any(users[each.data_ptr()] > 1 for each in (gate, up)):
        return False
    if any(each.is_cpu and each.is_shared() for each in (gate, up)):
        return False
    users.subtract([gate.data_ptr(), up.data_ptr()])
    with interrupts.inference_mode(gate.is_inference()), interrupts.no_grad():
        gate.data, up.data = torch.cat([gate, up]).chunk(2)
    for owner in mlp.modules():
        if any(each is gate or each is up for each in owner.parameters(recurse=False)):
            owner.register_state_dict_post_hook(_split_storage)
    return True


def _split_storage(module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Gives each half a storage of its own over the same memory, if a saver that needs that has asked for the state.

    Nobody else may get one: it cannot be sent to another process, and `share_memory_` would free its memory.
    """
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if not any(caller.startswith(_WHOLE_STORAGE_SAVERS) for caller in callers):
        return
    for name, _ in module.named_parameters(recurse=False):
        half = state.get(prefix + name)
        if type(half) is Tensor and not half.is_meta and half.untyped_storage().nbytes() == 2 * half.nbytes:
            alias = dlpack.from_dlpack(dlpack.to_dlpack(half))
            state[prefix + name] = alias if alias.data_ptr() == half.data_ptr() else half
