"""What a wheel and a source distribution hold. Nothing here compiles."""

import shutil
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


def make_run(folder, python):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return subprocess.run(["make", "run", f"PYTHON={python}"], cwd=folder, capture_output=True, text=True)


def python_that_says(version, path):
    """Runs `-c` as a Python of that version would. Its `-m venv` fails half way, as without ensurepip."""
    path.parent.mkdir(parents=True, exist_ok=True)
    command = f'exec {sys.executable} -c "import sys; sys.version_info = {version}; $2"'
    path.write_text(f'#!/bin/sh\n[ "$1" = -c ] && {command}\nmkdir -p .venv/bin\nexit 1\n')
    path.chmod(0o755)
    return path


def test_a_python_that_cannot_serve_leaves_no_environment(tmp_path):
    done = make_run(tmp_path, python_that_says((3, 10, 12), tmp_path / "old"))
    assert done.returncode and "needs Python 3.11 or later" in done.stderr and not (tmp_path / ".venv").exists()
    done = make_run(tmp_path, python_that_says((3, 11, 0), tmp_path / "new"))
    assert done.returncode and "needs Python" not in done.stderr and not (tmp_path / ".venv").exists()


def test_an_environment_that_is_too_old_is_named_and_kept(tmp_path):
    old = python_that_says((3, 10, 12), tmp_path / ".venv/bin/python")
    (tmp_path / ".venv/installed-tools").touch()
    assert "Remove .venv" in make_run(tmp_path, sys.executable).stderr and old.exists()
