"""Runs a module's code on symbols, cut off from the program, and notes all that it reads.

The code reaches its module, its globals and its closure only through handles. They allow reads and known calls, so a
trace has no side effects, and it holds for as long as what was read stays the same.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torch_ferrum.nn.acceleration import symbols, terms
from torch_ferrum.nn.acceleration.premises import ABSENT, Premises
from torch_ferrum.nn.acceleration.symbols import CONSTANTS, Opaque, Setting, Symbol, require
from torch_ferrum.nn.acceleration.terms import Term, Weight
from torch_ferrum.torch_internals import GLOBAL_HOOKS, HOOK_TABLES, MODULE_TABLES

STANDS_IN_FOR: dict[Callable[..., Any], type[Module]] = {}
"""Our own forward functions. Each computes what the forward of this class does."""

_PURE = (bool, int, float, tuple, len, range, enumerate, zip, min, max, math.sqrt)
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList)
_ESCAPES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_", "IMPORT_", "MATCH_")


class Tracer:
    """Traces one module, any number of times. The premises add up, also those of a trace that fails."""

    def __init__(self, module: Module, assume_eval: bool = False) -> None:
        self.premises = Premises(type(module))
        self.weights: dict[tuple[int, str], Weight] = {}
        self.rank: int | None = None
        self._root, self._assume_eval = module, assume_eval
        self._noted: set[tuple[Any, ...]] = set()
        self._rules = symbols.FUNCTIONS

    def sharing_premises(self) -> "Tracer":
        """A tracer for the module's parts."""
        other = Tracer(self._root, self._assume_eval)
        other.premises, other.weights, other._noted = self.premises, self.weights, self._noted
        return other

    def places(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The table and the name of each weight that the code read."""
        return [each.table for each in self.weights.values()], [each.name for each in self.weights.values()]

    def trace(self, method: Callable[[], Any], setting: Setting) -> Term | None:
        """What the function that `method` looks up returns for the module and one input, if it can be followed."""
        self._setting = setting
        try:
            result = self._call(method(), Symbol.given(terms.INPUT, setting.width, setting))
            require(type(result) is Symbol and result.dtype is setting.dtype and not result._is_flat)
        except Exception:  # the code's own errors too: it will raise them again when it runs
            result = None
        self.rank = self.rank or setting.rank
        if setting.uses_widths:
            self.note_shapes()
        return None if result is None else result.term

    def note_shapes(self) -> None:
        for key, weight in self.weights.items():
            if self._is_new("shape", key):
                self.premises.shapes.append((weight.table, weight.name, weight.get().shape))

    def _is_new(self, *premise: Any) -> bool:
        is_new = premise not in self._noted
        self._noted.add(premise)
        return is_new

    def entry(self, table: dict[str, Any], name: str) -> Any:
        value = table.get(name, ABSENT)
        if table is vars(self._root):
            self.premises.own[name] = value
        elif self._is_new("entry", id(table), name):
            self.premises.entries.append((table, name, value))
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """`getattr`, with ABSENT for a default and a Weight for a parameter."""
        if type(owner) is _Parent:
            require(type(method := self._getattr(owner.classes, name)) is types.FunctionType)
            return types.MethodType(method, owner.module)
        return self._module_attribute(owner, name) if isinstance(owner, Module) else self._getattr(owner, name)

    def _getattr(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, ABSENT)
        require(getattr(owner, name, ABSENT) is value)  # made anew each time, it could never be checked
        if self._is_new("attribute", id(owner), name):
            self.premises.attributes.append((owner, name, value))
        return value

    def _class_of(self, module: Module) -> Any:
        kind = type(module) if module is self._root else self._getattr(module, "__class__")
        require(kind.__getattr__ is Module.__getattr__ and kind.__getattribute__ is Module.__getattribute__)
        return kind

    def _module_attribute(self, module: Module, name: str) -> Any:
        kind, state = self._class_of(module), vars(module)
        if name == "training" and self._assume_eval:
            return False
        in_class = inspect.getattr_static(kind, name, ABSENT)
        if type(in_class) is property:
            return _Traced(self._call(self._getattr(kind, name).fget, self._handle(module)))
        require(type(in_class) in (types.FunctionType, staticmethod) or not hasattr(in_class, "__get__"))
        if (value := self.entry(state, name)) is not ABSENT:
            return value
        if in_class is not ABSENT:
            value = self._getattr(kind, name)
            return types.MethodType(value, module) if type(in_class) is types.FunctionType else value
        holders = [table for table in MODULE_TABLES if name in state[table]]
        for table in (self.entry(state, each) for each in holders or MODULE_TABLES):
            if isinstance(table.get(name), torch.Tensor):
                require(table is state[MODULE_TABLES[0]])
                return self.weights.setdefault((id(table), name), Weight(table, name))
            value = self.entry(table, name)
        if not holders:
            self._getattr(kind, name)
        return value

    def _handle(self, value: Any) -> Any:
        """What the code gets in place of a value."""
        if type(value) in CONSTANTS:
            return value
        if type(value) in (tuple, torch.Size):
            return tuple(map(self._handle, value))
        if type(value) is Weight:
            return self._weight(value)
        if type(value) is _Traced:
            return value.result
        require(value is not ABSENT and not isinstance(value, torch.Tensor))
        return _Handle(self, value)

    def _weight(self, weight: Weight) -> Any:
        return Symbol.given(weight, weight.get().shape[-1], self._setting)

    def _children(self, container: Any) -> list[Any]:
        kind, special = self._class_of(container), ("__iter__", "__getitem__", "__len__")
        require(any(all(getattr(kind, name) is getattr(each, name) for name in special) for each in _CONTAINERS))
        table = self.entry(vars(container), MODULE_TABLES[-1])
        if self._is_new("order", id(table)):
            self.premises.orders.append((table, [*table]))
        return [self._handle(self.entry(table, name)) for name in table]

    def require_plain_call(self, module: Module) -> None:
        """That calling the module only calls its forward."""
        require(self._class_of(module).__call__ is Module.__call__)
        for hooks in (*(self.entry(vars(module), name) for name in HOOK_TABLES), *GLOBAL_HOOKS):
            if self._is_new("length", id(hooks)):
                self.premises.lengths.append((hooks, len(hooks)))
            require(all(self._is_idle(self.entry(hooks, key)) for key in hooks))

    def _is_idle(self, hook: Any) -> bool:
        return False

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Module):
            self.require_plain_call(function)
            return self._call(self.attribute(function, "forward"), *args, **kwargs)
        if type(function) is types.MethodType:
            return self._call(function.__func__, self._handle(function.__self__), *args, **kwargs)
        if type(function) is functools.partial:
            bound = {name: self._handle(self.entry(function.keywords, name)) for name in function.keywords}
            return self._call(function.func, *self._handle(function.args), *args, **bound | kwargs)
        if function in STANDS_IN_FOR:
            return self._call(self.attribute(STANDS_IN_FOR[function], "forward"), *args, **kwargs)
        if function in _PURE:
            return function(*args, **kwargs)
        if function in (getattr, hasattr, isinstance):
            return getattr(self, f"_builtin_{function.__name__}")(*args)
        rule = self._rules.get(symbols.true_name(function))
        return (rule or self._confined(function, args))(*args, **kwargs)

    def _builtin_getattr(self, owner: Any, name: str, default: Any = ABSENT) -> Any:
        require(not name.startswith("__"))
        value = self.attribute(target_of(owner), name)
        return default if value is ABSENT and default is not ABSENT else self._handle(value)

    def _builtin_hasattr(self, owner: Any, name: str) -> bool:
        return self.attribute(target_of(owner), name) is not ABSENT

    def _builtin_isinstance(self, value: Any, kinds: Any) -> bool:
        if type(kinds) is tuple:
            return any(self._builtin_isinstance(value, kind) for kind in kinds)
        if type(value) is Symbol:
            require(target_of(kinds) is torch.Tensor)
            return True
        real = value if type(value) in CONSTANTS else target_of(value)
        return issubclass(self._class_of(real) if isinstance(real, Module) else type(real), target_of(kinds))

    def _confined(self, function: types.FunctionType, args: tuple[Any, ...]) -> Callable[..., Any]:
        """A copy of the function that sees handles in place of its globals, closure and defaults."""
        code = self._getattr(function, "__code__")  # a notebook's autoreload assigns to it
        require(type(function) is types.FunctionType and _can_be_confined(code))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def look_up(name: str) -> Any:
            value = self.entry(function.__globals__, name)
            value = getattr(builtins, name) if value is ABSENT else value
            return parent if value is super else self._handle(value)

        def parent(kind: Any = None, instance: Any = None) -> Any:
            start = cells["__class__"].cell_contents if kind is None else target_of(kind)
            module = target_of(args[0] if instance is None else instance)
            return _Handle(self, _Parent(super(start, self._class_of(module)), module))

        closure = tuple(types.CellType(self._handle(self._getattr(each, "cell_contents"))) for each in cells.values())
        defaults = function.__defaults__ and self._handle(self._getattr(function, "__defaults__"))
        copy = types.FunctionType(code, _Globals(look_up), None, defaults, closure)
        keywords = function.__kwdefaults__ or {}
        copy.__kwdefaults__ = {name: self._handle(self.entry(keywords, name)) for name in keywords}
        return copy


class _Traced(NamedTuple):
    """What a property returned, which needs no handle."""

    result: Any


class _Parent(NamedTuple):
    """What `super()` returns."""

    classes: super
    module: Module


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class _Handle(Opaque):
    """Any object that is not a constant or a weight."""

    def __init__(self, tracer: Tracer, target: Any) -> None:
        self._parts = tracer, target

    def __getattribute__(self, name: str) -> Any:
        return _parts(self)[0]._builtin_getattr(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracer, target = _parts(self)
        return tracer._call(target, *args, **kwargs)

    def __iter__(self) -> Any:
        tracer, target = _parts(self)
        return iter(tracer._children(target))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int) -> Any:
        return [*self][int(index)]


def _parts(handle: Any) -> tuple[Tracer, Any]:
    require(type(handle) is _Handle)
    return object.__getattribute__(handle, "_parts")


def target_of(handle: Any) -> Any:
    return _parts(handle)[1]


@functools.lru_cache(maxsize=1024)
def _can_be_confined(code: types.CodeType) -> bool:
    """Whether the code cannot write past the handles, catch a refusal, or tell a handle from the real thing."""
    if code.co_exceptiontable or any(name.startswith("__") for name in code.co_names):
        return False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname.startswith(_ESCAPES) or (step.opname == "IS_OP" and before.opname != "LOAD_CONST"):
            return False
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            return False
    return all(_can_be_confined(each) for each in code.co_consts if isinstance(each, types.CodeType))
