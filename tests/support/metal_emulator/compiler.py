"""Compiles one kernel of a Metal source into a shared library, once for all test processes."""

import functools
import hashlib
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from metal_emulator import rules
from metal_emulator.translation import translate

HERE = Path(__file__).parent
CLANG = shutil.which("clang++-19")

_TARGET = ["-march=x86-64-v3", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti", "-fno-math-errno"]
_UNDEFINED = "array-bounds,signed-integer-overflow,integer-divide-by-zero"
_METAL = [
    *(*_TARGET, "-O1", "-std=c++14", "-nostdinc", "-flax-vector-conversions=none", "-ffp-contract=off"),
    *("-Xclang", "-cl-single-precision-constant", "-Xclang", "-ffloat16-excess-precision=none"),
    *("-Wno-everything", "-Werror=c++17-extensions", "-Werror=c++20-extensions", "-Werror=vla", "-Werror=return-type"),
    *("-Werror=c++11-narrowing", "-Werror=c99-designator", "-Werror=uninitialized"),
    *(f"-fsanitize={_UNDEFINED}", f"-fsanitize-trap={_UNDEFINED}", "-ftrap-function=undefined_behavior"),
]
_ACCESS = re.compile(
    r"^  (?:%\S+ = load|store) (?:volatile )?(<.*?>|\w+).*, ptr addrspace\(([13])\) (%\S+), align (\d+)", re.MULTILINE
)
_CHECKS = {"1": "check_device_access", "3": "check_threadgroup_access"}


def absence():
    """Why the emulator cannot run here, if so."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the Metal emulator needs x86-64 Linux"
    return None if CLANG else "the Metal emulator needs clang++-19"


def runtime():
    flags = [*_TARGET, "-O2", "-std=c++20", "-fno-semantic-interposition", "-shared", "-Wall", "-Werror"]
    return _cached("runtime.so", lambda path: _clang(*flags, HERE / "native" / "runtime.cpp", "-o", path))


def kernel_library(source, name):
    digest = hashlib.sha256(f"{name}\n{source}".encode()).hexdigest()[:24]
    return _cached(f"{digest}.so", functools.partial(_compile, source, name))


def _compile(source, name, path):
    source = re.sub(r"#include <metal_\w+>", "", source)
    source = _clang("-E", "-xc++", "-nostdinc", "-w", "-D__METAL__", "-D__METAL_VERSION__=310", "-", given=source)
    source = re.sub(r"#pragma (clang loop )?unroll.*", "", source)  # it would only slow the compiler
    rules.check_text(source)
    code, kernels = translate(source, name)
    front_end = functools.partial(_clang, *_METAL, "-include-pch", _prelude(), "-xc++", "-", given=code)
    rules.check_syntax_tree(front_end("-fsyntax-only", "-Xclang", "-ast-dump"), kernels)
    ir = front_end("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-")
    rules.check_calls(ir)
    _clang(*_TARGET, "-O1", "-shared", "-nostdlib", "-xir", "-", "-o", path, given=_with_checks(ir))


def _with_checks(ir):
    """Puts a call to the runtime before each load and store in device or threadgroup memory."""

    def checked(access):
        kind, space, pointer, alignment = access.groups()
        size = f"i64 ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)"
        return f"  call void @{_CHECKS[space]}(ptr addrspace({space}) {pointer}, {size}, i64 {alignment})\n{access[0]}"

    declarations = (
        f"declare void @{check}(ptr addrspace({space}), i64, i64) nounwind memory(inaccessiblemem: readwrite)\n"
        for space, check in _CHECKS.items()
    )
    return _ACCESS.sub(checked, ir) + "".join(declarations)


def _prelude():
    flags = [*_METAL, "-Xclang", "-fno-pch-timestamp", "-xc++-header"]
    return _cached("metal.pch", lambda path: _clang(*flags, "-include", HERE / "native" / "metal.h", "-", "-o", path))


def _clang(*arguments, given=""):
    done = subprocess.run([CLANG, *arguments], input=given, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SyntaxError(done.stderr)
    return done.stdout


@functools.cache
def _folder():
    """Named after the emulator's own files, so that a change to them starts afresh."""
    files = sorted([*HERE.glob("*.py"), *HERE.glob("native/*")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    folder = HERE.parents[1] / "build" / "metal_emulator" / digest
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cached(name, build):
    path = _folder() / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            build(staged := path.with_suffix(".staged"))
            staged.replace(path)
    return path
