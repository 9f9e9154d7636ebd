"""A forward pass as a straight line of calls, and the Python function that makes them."""

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, repr=False)
class Step:
    """A call. Earlier steps among its arguments stand for their results, also inside tuples, dicts and slices."""

    function: Callable[..., Any] | None
    """None for an input of the program."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    has_effect: bool = False
    rank: int | None = None
    """Of the result, if it is known to be a tensor."""

    def operands(self) -> Iterator["Step"]:
        return steps_in((self.args, self.kwargs))


def steps_in(value: Any) -> Iterator[Step]:
    if type(value) is Step:
        yield value
    elif type(value) in (tuple, dict, slice):
        for part in _parts(value):
            yield from steps_in(part)


def _parts(value: Any) -> Any:
    if type(value) is slice:
        return value.start, value.stop, value.step
    return value.values() if type(value) is dict else value


@dataclass
class Program:
    inputs: list[Step] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    result: Any = None

    def users(self) -> collections.Counter[Step]:
        """How often each step's result is used."""
        counts = collections.Counter(steps_in(self.result))
        counts.update(operand for step in self.steps for operand in step.operands())
        return counts

    def prune(self) -> None:
        """Drops the steps that nothing depends on."""
        needed = set(steps_in(self.result))
        for step in reversed(self.steps):
            if step.has_effect or step in needed:
                needed |= {step, *step.operands()}
        self.steps = [step for step in self.steps if step in needed]

    def insert_before(self, later: Step, step: Step) -> Step:
        self.steps.insert(self.steps.index(later), step)
        return step

    def as_function(self) -> Callable[..., Any]:
        """Takes the inputs. Each result is freed after its last use."""
        names = {step: f"v{at}" for at, step in enumerate((*self.inputs, *self.steps))}
        constants: dict[str, Any] = {}
        spelled = functools.partial(_spelled, names, constants)
        last_users: dict[Step, Step | None] = {each: step for step in self.steps for each in step.operands()}
        last_users |= dict.fromkeys(steps_in(self.result))
        lines = [f"def layer({', '.join(names[each] for each in self.inputs)}):"]
        for step in self.steps:
            arguments = [*map(spelled, step.args), *[f"**{spelled(step.kwargs)}"] * bool(step.kwargs)]
            lines.append(f" {names[step]} = {spelled(step.function)}({', '.join(arguments)})")
            lines += (f" del {names[each]}" for each in dict.fromkeys(step.operands()) if last_users[each] is step)
        lines.append(f" return {spelled(self.result)}")
        exec(compile("\n".join(lines), "<accelerated layer>", "exec"), constants)
        return constants.pop("layer")


def _spelled(names: dict[Step, str], constants: dict[str, Any], value: Any) -> str:
    """As source code. Adds to `constants` what that names."""
    if type(value) is Step:
        return names[value]
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {_spelled(names, constants, each)}" for key, each in value.items()) + "}"
    if any(steps_in(value)):
        parts = "".join(f"{_spelled(names, constants, each)}, " for each in _parts(value))
        return f"slice({parts})" if type(value) is slice else f"({parts})"
    constants[name := f"c{len(constants)}"] = value
    return name
