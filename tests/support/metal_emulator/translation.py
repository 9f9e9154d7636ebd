"""The few rewrites that turn preprocessed Metal into C++. `native/metal.h` does the rest with macros."""

import itertools
import re
from typing import NamedTuple

BUFFERS = 31

_HOST_NAME = re.compile(r"template\s*\[\[\s*host_name\(([^)]*)\)\s*\]\]([^;]*;)")
_KERNEL = re.compile(r"(?:\bkernel|\[\[kernel\b.*?\]\])\s+void\s+(\w+)\s*\(")
_ATTRIBUTE = re.compile(r"\[\[\s*(\w+)(?:\((\d+)\))?")
_THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\s+([\w:<>, ]+?)\s+(\w+)\s*((?:\[[^;]*\])?)\s*;")
_VECTOR_CONSTRUCTOR = re.compile(r"\b((?:b?float|half|u?(?:char|short|int|long))[234]|(?<!:)vec<\w+, *\w+>)\(")
_HALF_LITERAL = re.compile(r"\b(\d+\.\d*(?:e-?\d+)?)h\b")


class Translation(NamedTuple):
    code: str
    kernels: set[str]
    """The names of all kernel functions in the source."""


def translate(source, host_name):
    """C++ that exports an entry point for one kernel. Other instantiations are dropped, to save time."""
    target = host_name

    def instantiation(match):
        nonlocal target
        if "".join(re.findall(r'"(.*?)"', match[1])) != host_name:
            return ""
        named = re.search(r"\w+\s*<", match[2])
        target = match[2][named.start() : _items(match[2], named.end())[1]]
        return "template " + match[2].replace("[[kernel]]", "")

    code = _HOST_NAME.sub(instantiation, source)
    parameters = {match[1]: _items(code, match.end())[0] for match in _KERNEL.finditer(code)}
    function = target.partition("<")[0].strip()
    if function not in parameters:
        raise RuntimeError(f"Failed to create function state object for: {host_name}")

    numbers = itertools.count()
    code = _THREADGROUP_VARIABLE.sub(
        lambda match: f"auto& {match[2]} = emulator::threadgroup_variable<{match[1]}{match[3]}>({next(numbers)});", code
    )
    code = _VECTOR_CONSTRUCTOR.sub(r"emulator::construct<\1>(", code)
    code = _HALF_LITERAL.sub(r"\1f16", code)
    return Translation(code + _entry(target, parameters[function]), set(parameters))


def _items(text, start):
    """The comma-separated items of the list that opens just before `start`, and the list's end."""
    items, depth = [], 0
    for at in range(start, len(text)):
        if depth == 0 and text[at] in ",)>":
            items.append(text[start:at])
            start = at + 1
            if text[at] != ",":
                return items, start
        depth += (text[at] in "(<[") - (text[at] in ")>]")
    raise SyntaxError("a list is never closed")


def _entry(target, parameters):
    sources, indices, position_widths = [], [], set()
    for at, parameter in enumerate(parameters):
        kind = f"decltype(emulator::parameter<{at}>({target}))"
        attribute = _ATTRIBUTE.search(parameter)
        if attribute and attribute[1] != "buffer":
            sources.append(f"emulator::FromInput<emulator::Input::{attribute[1]}, {kind}>")
            if re.search("_position_|_per_grid|threads_per_threadgroup", attribute[1]):
                position_widths.add(re.search(r"(?:int|short)(\d?)", parameter)[1])
            continue
        index = int(attribute[2]) if attribute else max(indices, default=-1) + 1
        if index >= BUFFERS or index in indices:
            raise SyntaxError(f"buffer index {index} is taken or above {BUFFERS - 1}")
        indices.append(index)
        sources.append(f"emulator::FromBuffer<{index}, {kind}>")
    if len(position_widths) > 1:
        raise SyntaxError("a kernel's positions and sizes must all have the same number of components")
    return f"""
using EmulatedEntry = emulator::Entry<decltype({target}), {target}, {", ".join(sources)}>;
extern "C" void emulator_run() {{ EmulatedEntry::run(); }}
extern "C" void emulator_describe(long bytes[]) {{ EmulatedEntry::describe(bytes); }}
"""
