"""`with` blocks that leave nothing behind, wherever Ctrl-C or another signal's exception lands.

Python may raise one inside `__enter__` after the state has changed, or at the start of `__exit__`. A context manager
written in Python, as most of torch's are, then keeps its state in force for the rest of the thread's life.
"""

import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from torch_ferrum import torch_internals

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_dispatch_turn = threading.RLock()


class _WatchedExit:
    """A `with` statement holds its `__exit__` until it is left, by whichever way. The release calls `clean_up`."""

    def __get__(self, block: "_Block[Any] | None", owner: "type[_Block[Any]]") -> Callable[..., Any]:
        if block is None:  # as `ExitStack` asks
            return owner.leave
        leave, clean_up = functools.partial(block.leave), block.clean_up
        block.watch = weakref.ref(leave, lambda _: clean_up())
        return leave


class _Block(Generic[Value]):
    def __init__(self, manager: AbstractContextManager[Value], clean_up: Callable[[], object]) -> None:
        self._manager, self.clean_up = manager, clean_up
        self.watch: object = None

    def __enter__(self) -> Value:
        return self._manager.__enter__()

    def leave(self, *error: Any) -> bool | None:
        is_handled = self._manager.__exit__(*error)
        self.clean_up()
        self.watch = None
        return is_handled

    __exit__ = _WatchedExit()


def finishing(clean_up: Callable[[], object]) -> AbstractContextManager[None]:
    """Calls `clean_up` when the block ends, and again if that call fails. Make the change inside the block."""
    return _Block(contextlib.nullcontext(), clean_up)


def contextmanager(
    function: Callable[Arguments, Iterator[Value]],
) -> Callable[Arguments, AbstractContextManager[Value]]:
    """As `contextlib`'s, but the generator is never left suspended. It should clean up with `finishing`."""

    @functools.wraps(function)
    def block(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AbstractContextManager[Value]:
        generator: Any = function(*args, **kwargs)
        return _Block(contextlib.contextmanager(lambda: generator)(), generator.close)

    return block


@contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for the length of the block."""
    with finishing(functools.partial(setattr, owner, name, getattr(owner, name))):
        setattr(owner, name, value)
        yield


@contextmanager
def under(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Enters a function mode, such as a `torch.device`."""
    with finishing(torch_internals.function_mode_restorer()):
        mode.__enter__()
        depth = torch_internals.function_modes()
        try:
            yield
        except BaseException as error:
            if torch_internals.function_modes() < depth:
                # A suspended generator of torch's has taken the mode off, and puts it back when it is freed.
                traceback.clear_frames(error.__traceback__)
            raise


@contextmanager
def dispatching_to(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Enters a dispatch mode, whose handler may enter it again with a plain `with`.

    Threads take turns. Blocks that overlapped would leave torch's flags set, and `torch.compile` off, for good.
    """
    with _dispatch_turn, finishing(torch_internals.dispatch_mode_restorer()):
        mode.__enter__()
        yield


def no_grad() -> AbstractContextManager[None]:
    return _Block(torch.no_grad(), functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))


def inference_mode(enabled: bool = True) -> AbstractContextManager[Any]:
    return torch_internals.InferenceMode(enabled)


def in_inference_mode(enabled: bool = True) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]:
    """`inference_mode` as a decorator."""

    def decorate(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        @functools.wraps(function)
        def decorated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            with inference_mode(enabled):
                return function(*args, **kwargs)

        return decorated

    return decorate
