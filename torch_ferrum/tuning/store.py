"""Saved results: one JSON object per line, so that damage to the file costs only the lines that it hits."""

import functools
import hashlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from torch_ferrum.tuning.call import TunedCall, log, summary

FORMAT_VERSION = 1
LOCK_SECONDS = 30
_SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".metal", ".so", ".dylib")


class Key(NamedTuple):
    environment: str
    op: str
    problem: str


_FIELDS = (*Key._fields, "choice")


def results_file() -> Path:
    """Lies in `$FERRUM_CACHE_DIR`, by default `torch_ferrum` in the user's cache folder."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_ferrum")
    return Path(os.path.expanduser(os.environ.get("FERRUM_CACHE_DIR") or default), f"tuning-v{FORMAT_VERSION}.jsonl")


def saved(call: TunedCall, problem: str) -> str | None:
    """The saved choice. With no results at all, this spares the work of making a key."""
    choices = _loaded(results_file())
    return choices.get(key(call, problem)) if choices else None


def key(call: TunedCall, problem: str) -> Key:
    backend = call.backend("runtime.device")
    facts = {**backend.describe(call.device), "torch": torch.__version__, "kernels": _source_digest(backend)}
    return Key(", ".join(f"{name} {value}" for name, value in facts.items()), call.op, problem)


def save(key: Key, choice: str) -> None:
    """Adds to what any process has saved. If that fails, the choice still holds in this one."""
    import filelock

    path = results_file()
    _loaded(path)[key] = choice
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            _replace(path, _read(path) | {key: choice})
    except OSError as error:
        log.warning("could not save a tuning result to %s: %s", path, summary(error))


def reload() -> None:
    """Picks up what other processes have saved since the file was read."""
    _loaded(results_file()).update(_read_or_miss(results_file()))


@functools.cache
def _loaded(path: Path) -> dict[Key, str]:
    return _read_or_miss(path)


def _read_or_miss(path: Path) -> dict[Key, str]:
    try:
        return _read(path)
    except OSError as error:
        log.warning("could not read the tuning results in %s: %s", path, summary(error))
        return {}


def _read(path: Path) -> dict[Key, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except FileNotFoundError:
        return {}
    entries = {number: _parse(line) for number, line in enumerate(lines, 1) if line.strip()}
    if bad := [number for number, entry in entries.items() if entry is None]:
        need = "a line must be one JSON object in UTF-8 with the strings " + ", ".join(_FIELDS)
        log.warning("ignored %d line(s) of %s, first line %d: %s", len(bad), path, bad[0], need)
    return dict(filter(None, entries.values()))


def _parse(line: str) -> tuple[Key, str] | None:
    try:
        entry = json.loads(line)
        *names, choice = values = [entry[field] for field in _FIELDS]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (Key(*names), choice) if all(isinstance(value, str) for value in values) else None


def _replace(path: Path, choices: dict[Key, str]) -> None:
    """Readers see the old file or the new one. The lock makes one name enough for the draft."""
    draft = path.with_suffix(".tmp")
    with draft.open("w", encoding="utf-8") as file:
        for key, choice in choices.items():
            print(json.dumps({**key._asdict(), "choice": choice}), file=file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@functools.cache
def _source_digest(backend: ModuleType) -> str:
    """Covers the back end's kernels and launchers, as source and as built."""
    digest = hashlib.sha256()
    for path in sorted(Path(str(backend.__file__)).parents[1].rglob("*")):
        if path.suffix in _SOURCE_SUFFIXES:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
