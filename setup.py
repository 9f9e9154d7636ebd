"""Builds the CPU kernels: a plain shared library that needs neither torch's nor Python's headers."""

import os
import runpy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        builder = runpy.run_path(str(ROOT / "torch_ferrum" / "csrc" / "build.py"))
        # pip's own build folders are temporary, and would make every install start from nothing.
        folder = ROOT / "build" / f"kernels-{sysconfig.get_platform()}"
        library = builder["build"](folder, os.environ.get("CXX", "c++"), f"-O2 {os.environ.get('CXXFLAGS', '')}")
        name = self.extensions[0].name
        # After `pip install .`, a Python that starts in the checkout still imports the package from there.
        for destination in {Path(self.get_ext_fullpath(name)).resolve(), ROOT / self.get_ext_filename(name)}:
            builder["install"](library, destination)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("torch_ferrum.csrc.libferrum", sources=[])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
