"""Catches the ways of reading a tensor's values that bypass the dispatcher. While recording, there are no values."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ferrum.torch_internals import tree_leaves, tree_map_only

_READS = {
    *(Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__, Tensor.__bool__),
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.share_memory_),
}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_LONGEST_INDEX_TUPLE = 31
"""Torch takes a list of tensors up to this long for one index to each dimension, and a longer one for values."""


def refuse(name: object) -> NoReturn:
    raise RuntimeError(f"a captured function must not read a tensor's values on the host, as {name} does")


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS:
            refuse(f"Tensor.{func.__name__}")
        if func in _SPLITS and sum(isinstance(each, Tensor) for each in (*args, *kwargs.values())) > 1:
            refuse("tensor_split at a tensor of indices")
        if func in _CONSTRUCTORS and any(map(_lists_tensors, (*args, *kwargs.values()))):
            return _construct(func, *args, **kwargs)
        if func in _INDEXING:
            args = (args[0], _with_tensors_for_lists(args[1]), *args[2:])
        return func(*args, **kwargs)


def _lists_tensors(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _construct(constructor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([x[0], 1])` and its like: torch builds the result with zeros, and steps copy the elements in."""
    data = next(filter(_lists_tensors, (*args, *kwargs.values())))
    # Unlike `torch.zeros`, `torch.tensor` is not recorded, so these have their values.
    zeros = tree_map_only(Tensor, lambda x: torch.tensor(0, dtype=x.dtype, device="cpu").expand(x.shape), data)
    args = tuple(zeros if each is data else each for each in args)
    result = constructor(*args, **{name: zeros if each is data else each for name, each in kwargs.items()})
    elements = tree_leaves(data)
    if len(elements) != result.numel():
        refuse(f"{constructor.__name__} of a list that mixes tensors and arrays")
    for at, element in enumerate(elements):
        if isinstance(element, Tensor):
            result.view(-1)[at].copy_(element.reshape(()))
    return result


def _with_tensors_for_lists(index: Any) -> Any:
    if not _lists_tensors(index):
        return index
    if isinstance(index, list) and len(index) > _LONGEST_INDEX_TUPLE:
        return _construct(torch.tensor, index)
    parts = [_construct(torch.tensor, part) if _lists_tensors(part) else part for part in index]
    return parts if isinstance(index, list) else tuple(parts)
