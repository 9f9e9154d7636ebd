"""Keeps transformers' configs and tokenizers from importing its model code, which we never run.

Two of its modules each import one name that they seldom use, and with it torch's compiler, torch.distributed and, where
they are installed, scikit-learn and torchvision. That is half of our start-up. Here they get the name on first use.
"""

import ast
import builtins
import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from torch_ferrum import interrupts

_HEAVY = {
    "transformers.utils.type_validators": "transformers.activations:ACT2FN",
    "transformers.models.auto.auto_factory": "transformers.generation:GenerationMixin",
}


class _Builtins(dict[str, Any]):
    """Python looks here for a name that a module's globals lack."""

    def __init__(self, path: str) -> None:
        super().__init__(vars(builtins))
        self._path = path

    def __missing__(self, name: str) -> Any:
        if name != self._path.partition(":")[2]:
            raise KeyError(name)
        return pkgutil.resolve_name(self._path)


class _WithoutImport(ast.NodeTransformer):
    def __init__(self, name: str) -> None:
        self._name = name

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        is_heavy = [(alias.name, alias.asname) for alias in node.names] == [(self._name, None)]
        return ast.copy_location(ast.Pass(), node) if is_heavy else node


def _import_models_package() -> None:
    """It reads the source of every model for the names that it exports, as `import transformers` has just done.

    That reading is cached, but by the folder's path, and this package passes its own file's.
    """
    from transformers.utils import import_utils

    define: Any = getattr(import_utils, "define_import_structure", None)

    def by_folder(path: Any, *rest: Any, **options: Any) -> Any:
        return define(Path(path).parent if Path(path).is_file() else path, *rest, **options)

    if define:
        with interrupts.assigned(import_utils, "define_import_structure", by_folder):
            importlib.import_module("transformers.models")


def import_lightly() -> None:
    """A module that has been imported already, or whose source is not there, is left as it is."""
    _import_models_package()
    for name, path in _HEAVY.items():
        spec: Any = importlib.util.find_spec(name)
        if name not in sys.modules and spec and (source := spec.loader.get_source(name)):
            tree = _WithoutImport(path.partition(":")[2]).visit(ast.parse(source))
            module = importlib.util.module_from_spec(spec)
            vars(module)["__builtins__"] = _Builtins(path)
            exec(compile(tree, spec.origin, "exec", dont_inherit=True), vars(module))
            package, _, child = name.rpartition(".")
            setattr(sys.modules[package], child, sys.modules.setdefault(name, module))
