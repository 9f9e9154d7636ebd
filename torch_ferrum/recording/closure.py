"""The tensors that a function closes over. A recording holds their memory, shape and strides as they were."""

import functools
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from torch_ferrum.torch_internals import tree_leaves

_dtype = operator.attrgetter("dtype")


def plain_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, Parameter) and leaf.layout == torch.strided]


def _is_comparable(tensor: Tensor) -> bool:
    """By `is_set_to`."""
    return not (tensor.is_meta or tensor.is_conj() or tensor.is_neg())


class Closure:
    """Compares each tensor with an alias of it, which `set_`, `t_`, `swap_tensors` or a new `.data` leave behind."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        comparable = [pair for pair in pairs if _is_comparable(pair[0])]
        self._tensors, self._aliases = [tensor for tensor, _ in comparable], [alias for _, alias in comparable]
        self._dtypes = list(map(_dtype, self._aliases))
        self.parameter_ids = {id(tensor) for tensor in self._tensors if isinstance(tensor, Parameter)}
        self.replaced: str | None = None
        """The name of a parameter whose module has taken another."""
        if self.parameter_ids:
            _replacements().report_to(self)

    def is_unchanged(self) -> bool:
        tensors = self._tensors
        return all(map(Tensor.is_set_to, tensors, self._aliases)) and list(map(_dtype, tensors)) == self._dtypes

    def require_unchanged(self) -> None:
        if self.replaced:
            raise RuntimeError(f"the captured function uses {self.replaced}, which has been replaced: capture it again")
        if not self.is_unchanged():
            raise RuntimeError(
                "a tensor that the captured function uses or returns has new data, shape or strides: capture it again"
            )

    def restore(self) -> None:
        for tensor, alias in zip(self._tensors, self._aliases, strict=True):
            tensor.data = alias


class _Replacements:
    """Sees `module.weight = other`, which `load_state_dict(assign=True)` does too."""

    def __init__(self) -> None:
        self._closures: weakref.WeakSet[Closure] = weakref.WeakSet()
        self._lock = threading.Lock()
        register_module_parameter_registration_hook(self._note)

    def report_to(self, closure: Closure) -> None:
        with self._lock:
            self._closures.add(closure)

    def _note(self, module: Module, name: str, new: Parameter) -> None:
        old = getattr(module, name, None)
        if old is not None and old is not new:
            with self._lock:
                for closure in self._closures:
                    if id(old) in closure.parameter_ids:
                        closure.replaced = f"{type(module).__name__}.{name}"


_replacements = functools.cache(_Replacements)


class ClosureFinder:
    """Is shown each op of the function. An argument that no earlier op returned comes from outside."""

    def __init__(self) -> None:
        self._results: set[int] = set()
        """By their ids, which only newer tensors can take over."""
        self._outside: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.has_dropped_one = False

    def before(self, op: Any, arguments: Any) -> None:
        for tensor in plain_tensors(arguments):
            if id(tensor) not in self._outside and id(tensor) not in self._results:
                may_be_sized = torch.Tag.inplace_view not in op.tags and not tensor.numel()  # as an `out` is
                self._outside[id(tensor)] = tensor, None if may_be_sized else tensor.detach()

    def after(self, results: Any) -> None:
        self._results.update(map(id, plain_tensors(results)))

    def finish(self) -> Closure:
        """Once the function has returned. What nobody else holds by then, it has dropped, or made without an op."""
        references = [(weakref.ref(tensor), alias) for tensor, alias in self._outside.values()]
        self._outside.clear()
        kept = [(tensor, alias) for reference, alias in references if (tensor := reference()) is not None]
        closure = Closure((tensor, tensor.detach() if alias is None else alias) for tensor, alias in kept)
        gone = (alias for reference, alias in references if reference() is None and alias is not None)
        self.has_dropped_one = any(alias.untyped_storage().resizable() for alias in gone)
        if not closure.is_unchanged():
            closure.restore()
            raise RuntimeError(
                "a captured function must not give new data, shape or strides to a tensor that it closes over, as "
                "set_ and t_ do: a replay would skip that"
            )
        return closure
