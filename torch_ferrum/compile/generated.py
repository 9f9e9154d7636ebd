"""Finds the kernels in a Python module that Inductor wrote, by what the code does with them and not by their names."""

import ast
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


def kernel_names(module: ModuleType) -> set[str]:
    """The globals that the module's functions call, or call a method of, and that it neither imports nor defines."""
    tree = ast.parse(Path(str(module.__file__)).read_text())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    callees = (node.func for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    receivers = (callee.value if isinstance(callee, ast.Attribute) else callee for callee in callees)
    called = {receiver.id for receiver in receivers if isinstance(receiver, ast.Name)}
    return (called & vars(module).keys()) - set(_plainly_bound(tree))


def _plainly_bound(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))
