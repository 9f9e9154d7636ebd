"""What a wheel and a source distribution hold. Nothing here compiles."""

import subprocess
import sys
import tomllib
from pathlib import Path

import torch_ferrum

ROOT = Path(__file__).parent.parent


def files_of_the_package(root):
    found = (path for path in (root / "torch_ferrum").rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix() for path in found if path.suffix not in (".pyc", ".so")}


def test_no_file_of_the_package_is_left_out(tmp_path):
    steps = ["egg_info", f"--egg-base={tmp_path}", "build_py", f"--build-lib={tmp_path}"]
    subprocess.run([sys.executable, "setup.py", "--quiet", *steps], cwd=ROOT, check=True)
    expected = files_of_the_package(ROOT)
    assert {"torch_ferrum/py.typed", "torch_ferrum/mps/norm.metal", "torch_ferrum/csrc/runtime/simd.h"} <= expected
    assert files_of_the_package(tmp_path) == expected
    assert set((tmp_path / "torch_ferrum.egg-info/SOURCES.txt").read_text().split()) >= expected


def test_the_two_versions_agree():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == torch_ferrum.__version__
