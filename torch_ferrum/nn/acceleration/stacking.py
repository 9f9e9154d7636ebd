"""Keeps the weights of Q, K and V, or of a gate and an up projection, in one allocation, so that one product does."""

import collections
import itertools
import traceback
from collections.abc import Sequence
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


def is_stacked(parts: Sequence[Tensor]) -> bool:
    """Whether each still lies right after the one before, as more rows: moving or casting the model parts them."""
    return all(_is_dense(each) and each.ndim in (1, 2) and each.is_contiguous() for each in parts) and all(
        one.untyped_storage() is other.untyped_storage()
        and one.data_ptr() + one.nbytes == other.data_ptr()
        and one.shape[1:] == other.shape[1:]
        for one, other in itertools.pairwise(parts)
    )


def addresses(model: Module) -> collections.Counter[int]:
    """How many of the model's tensors start at each address."""
    buffers = [each for each in model.buffers() if type(each) is Tensor and each.layout is torch.strided]
    return collections.Counter(each.data_ptr() for each in (*filter(_is_dense, model.parameters()), *buffers))


def stack(module: Module, parts: Sequence[Tensor], users: collections.Counter[int]) -> bool:
    """Moves the weights together, unless another tensor or another process shares the memory of one."""
    if is_stacked(parts):
        return True
    if len({*map(id, parts)}) < len(parts) or not all(map(_is_dense, parts)):
        return False
    if len({(each.shape[1:], each.dtype, each.device) for each in parts}) > 1:
        return False
    if not parts[0].is_meta and any(users[each.data_ptr()] > 1 for each in parts):
        return False
    if any(each.is_cpu and each.is_shared() for each in parts):
        return False
    users.subtract(each.data_ptr() for each in parts)
    with interrupts.inference_mode(parts[0].is_inference()), interrupts.no_grad():
        for each, moved in zip(parts, torch.cat([*parts]).split([*map(len, parts)]), strict=True):
            each.data = moved
    for owner in module.modules():
        if any(each is part for each in owner.parameters(recurse=False) for part in parts):
            owner.register_state_dict_post_hook(_split_storage)
    return True


def _split_storage(module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Gives each part a storage of its own over the same memory, if a saver that needs that has asked for the state.

    Nobody else may get one: it cannot be sent to another process, and `share_memory_` would free its memory.
    """
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if not any(caller.startswith(_WHOLE_STORAGE_SAVERS) for caller in callers):
        return
    for name, _ in module.named_parameters(recurse=False):
        part = state.get(prefix + name)
        if type(part) is Tensor and not part.is_meta and part.untyped_storage().nbytes() > part.nbytes:
            alias = dlpack.from_dlpack(dlpack.to_dlpack(part))
            state[prefix + name] = alias if alias.data_ptr() == part.data_ptr() else part
