import ast
import json
from pathlib import Path

import pytest
from proving import run_python

import torch_ferrum

PACKAGE = Path(torch_ferrum.__file__).parent
LAYERS = [
    {"collector", "torch_internals"},
    {"inductor_internals", "interrupts", "launch", "quant"},
    {"invariance", "mixture", "recording", "same_batch"},
    {"csrc", "triton", "mps", "tuning"},
    {"ops"},
    {"nn", "flash_attn", "memory", "testing"},
    {"runner", "compile"},
    {"server"},
    {"cli"},
    {"__main__"},
]
"""From the bottom up. A part imports only from itself and from lower layers, so no back end knows another."""
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def test_importing_starts_nothing_and_loads_nothing_heavy():
    code = """
import json, os, sys, threading, torch

def threads():
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else threading.active_count()

before, modules = threads(), set(sys.modules)
import torch_ferrum
print(json.dumps([threads() - before, torch.cuda.is_initialized(), sorted(set(sys.modules) - modules)]))
"""
    new_threads, has_context, modules = json.loads(run_python(code))
    assert (new_threads, has_context) == (0, False)
    heavy = {"triton", "transformers", "safetensors", "sympy", "torch._dynamo", "torch._inductor", "torch_ferrum.csrc"}
    assert heavy.isdisjoint(modules)


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_a_pause_leaves_the_garbage_collector_as_it_was(before):
    code = f"""
import gc, runpy
paused = runpy.run_path({str(PACKAGE / "collector.py")!r})["paused"]
{before}
state = gc.isenabled(), gc.get_freeze_count() > 0
with paused():
    assert not gc.isenabled()
assert state == (gc.isenabled(), gc.get_freeze_count() > 0)
"""
    run_python(code)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "torch_ferrum" and part in LEVEL:
                    yield part


@pytest.mark.parametrize(
    "part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")} - {"__init__.py"})
)
def test_imports_point_down(part):
    own = part.removesuffix(".py")
    for path in [PACKAGE / part] if part != own else (PACKAGE / part).rglob("*.py"):
        upward = {other for other in imported_parts(path) if other != own and LEVEL[other] >= LEVEL[own]}
        assert not upward, f"{path} imports {upward}"
