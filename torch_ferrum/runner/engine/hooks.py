"""The user's code inside a model: forward hooks, a replaced `forward`, and modules of the user's own.

Such code may have a state or side effects, so neither a captured step nor a cached prefix can stand in for it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from torch_ferrum import interrupts, torch_internals

Result = TypeVar("Result")

_TRUSTED_PACKAGES = ("torch_ferrum.", "torch.nn.")


def _is_users(forward: Any) -> bool:
    while isinstance(forward, functools.partial):
        forward = forward.func
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    return not getattr(forward, "__globals__", {}).get("__name__", "").startswith(_TRUSTED_PACKAGES)


def _users_code(module: Module) -> list[object]:
    hooks = [hook for name in torch_internals.HOOK_TABLES for hook in getattr(module, name).values()]
    return [*hooks, module.forward] if _is_users(module.forward) else hooks


def _copied(value: object) -> object:
    """A hook may keep what it sees, while the engine reuses its buffers and layers add in place."""
    return value.clone() if isinstance(value, Tensor) else value


def _with_copied_input(module: Module, inputs: tuple[object, ...]) -> tuple[object, ...]:
    return (*map(_copied, inputs[:1]), *inputs[1:])


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class Hooks:
    """What a model held of such code when this was made. True if there was any."""

    def __init__(self, model: Module) -> None:
        self._model, self._classes = model, list({type(module) for module in model.modules()})
        self._global, self._own = self._current_global(), self._current_own()
        self._has_global = any(torch_internals.GLOBAL_HOOKS)

    def __bool__(self) -> bool:
        return self._has_global or bool(self._own)

    def have_changed(self) -> bool:
        """The first on a module is left to `WeightWatch`, which finds it sooner."""
        return self._current_global() != self._global or (bool(self) and self._current_own() != self._own)

    def run(self, step: Callable[[], Result]) -> Result:
        """Raises if `step` computes without calling a module that has such code. One that idles returns False."""
        if not self:
            return step()
        called: set[Module] = set()

        def note(module: Module, inputs: object, output: object) -> object:
            called.add(module)
            return _copied(output)

        handles: list[RemovableHandle] = []
        with interrupts.finishing(functools.partial(_remove, handles)):
            for module in self._model.modules() if self._has_global else self._own:
                handles.append(module.register_forward_pre_hook(_with_copied_input, prepend=True))
                handles.append(module.register_forward_hook(note))
            result = step()
        if result is not False:
            self._check_called(called)
        return result

    def _check_called(self, called: set[Module]) -> None:
        for path, module in self._model.named_modules():
            is_container = type(module).forward is Module.forward
            if module in self._own and module not in called and not is_container and self._is_left_out_by_us(path):
                raise NotImplementedError(
                    f"a hook or a replaced forward cannot run on {path}, which is computed inside a fused kernel: "
                    "put it on the module's parent"
                )

    def _is_left_out_by_us(self, path: str) -> bool:
        """The user's own `forward` above it need not call it."""
        parts = path.split(".")
        ancestors = (self._model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
        return not any(_is_users(module.forward) for module in ancestors)

    def _current_global(self) -> list[object]:
        """What can change without a hold on the model."""
        hooks = (hook for table in torch_internals.GLOBAL_HOOKS for hook in table.values())
        return [*(kind.forward for kind in self._classes), *hooks]

    def _current_own(self) -> dict[Module, list[object]]:
        return {module: code for module in self._model.modules() if (code := _users_code(module))}
