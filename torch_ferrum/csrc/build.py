"""Builds the C++ library with ninja. setup.py runs this file on its own, so it imports nothing from the package."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent

_AVX2 = "-mavx2 -mfma -mf16c"
INSTRUCTION_SETS = {
    "x86_64": {
        "baseline": "",
        "avx2": _AVX2,
        "avx512": f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16",
    },
    "aarch64": {"baseline": "", "neon": "-march=armv8.2-a+dotprod"},
}
"""Compiler flags by architecture, from the plainest set to the best.

The order matters. Standard-library helpers are compiled into several objects and the linker keeps the first copy,
which must be the one that every caller can run.
"""

EXTENSIONS = {"avx2": ("avxvnni", "-mavxvnni"), "neon": ("i8mm", "-march=armv8.2-a+dotprod+i8mm")}
"""The name and flags of further instructions for a set. Only the loops of packed products gain from them."""
_EXTENDED_SOURCE = SOURCES / "quantized" / "multipliers.cpp"

# GCC 12 finds uninitialized values in its own AVX-512 header.
_FLAGS = "-std=c++20 -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wno-uninitialized"


def instruction_sets(compiler: str) -> dict[str, str]:
    target = subprocess.run([*shlex.split(compiler), "-dumpmachine"], capture_output=True, text=True, check=True).stdout
    return INSTRUCTION_SETS.get(target.partition("-")[0].replace("arm64", "aarch64"), {"baseline": ""})


def _escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def build(
    folder: Path,
    compiler: str,
    flags: str = "-O2",
    sets: Mapping[str, str] | None = None,
    extra_sources: Sequence[Path] = (),
    link_flags: str = "-shared",
) -> Path:
    """Brings the library in `folder` up to date, and returns its path."""
    import ninja

    runtime = SOURCES / "runtime" / "runtime.cpp"
    objects = {f"{source.stem}.o": (source, "") for source in (runtime, *extra_sources)}
    for name, set_flags in (sets or instruction_sets(compiler)).items():
        target = f"-DFERRUM_ISA={name} {set_flags}"
        for source in sorted(set(SOURCES.rglob("*.cpp")) - {runtime}):
            has_extension = " -DFERRUM_HAS_EXTENSION" if name in EXTENSIONS and source == _EXTENDED_SOURCE else ""
            objects[f"{name}/{source.relative_to(SOURCES).with_suffix('.o')}"] = (source, target + has_extension)
        if name in EXTENSIONS:
            extension, more = EXTENSIONS[name]
            objects[f"{name}/{extension}.o"] = (_EXTENDED_SOURCE, f"{target} {more} -DFERRUM_IS_EXTENSION")
    include = shlex.quote(f"-I{SOURCES}").replace("$", "$$")
    lines = [
        "rule compile",
        f"  command = {compiler} {_FLAGS} {include} {flags} $target -MD -MF $out.d -c $in -o $out",
        "  description = $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {compiler} {flags} $in {link_flags} -o $out",
        "  description = $out",
        *(
            f"build {name}: compile {_escape(source)}\n  target = {target}"
            for name, (source, target) in objects.items()
        ),
        f"build ferrum: link {' '.join(objects)}",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
    return folder / "ferrum"


def install(library: Path, destination: Path) -> None:
    """Replaces `destination` in one step, so that running programs keep the copy they loaded."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    staged = destination.with_name(f".{os.getpid()}.{destination.name}")
    shutil.copy2(library, staged)
    staged.replace(destination)
