"""Checks that the default kernels of real models compile for each card, and fit it. Runs as `triton_offline` does."""

import re
from unittest import mock

import model_calls
from triton._C.libtriton import llvm
from triton.backends.nvidia.compiler import CUDABackend
from triton_offline import CARDS, asked_for

TENSOR_MEMORY_COLUMNS = 512


class _Lowered(BaseException):
    """Ends a compilation once its memory is laid out, and leaves nothing in Triton's cache."""


def _stop(backend, code, metadata, *settings):
    raise _Lowered(code, metadata)


def _needs(variant, assemble):
    """Bytes of shared memory and columns of tensor memory. Optimizing and assembling would change neither."""
    try:
        if assemble:
            compiled = variant.compile()
        else:
            with mock.patch.object(CUDABackend, "make_ptx", _stop), mock.patch.object(llvm, "optimize_module"):
                compiled = variant.compile()
        code, metadata = compiled.asm["llir"], compiled.metadata._asdict()
    except _Lowered as lowered:
        code, metadata = lowered.args
    declared = sum(map(int, re.findall(r"\.shared \.align \d+ \.b8 \w+\[(\d+)\]", code)))  # see cluster.py
    return metadata["shared"] + declared, metadata["tmem_size"] or 0


def print_misfits(family, capabilities, assemble):
    """For cards that share a code generator: prints a line for each fault, and then the number of variants.

    A variant is compiled for the first card that plans it. With `assemble`, one of each kernel goes through ptxas.
    """
    needs, seen = {}, set()
    for capability in capabilities:
        with asked_for(capability) as variants:
            getattr(model_calls, family)()
        for variant in variants:
            function, key = variant.function, variant._replace(capability=None)
            constants = {function.arg_names[path[0]]: value for path, value in variant.constants if value is not None}
            shown = {name: value for name, value in constants.items() if name.isupper() and isinstance(value, int)}
            label = f"sm_{capability} {function.fn.__module__}.{function.fn.__name__} {shown} {dict(variant.options)}"
            if key not in needs:
                try:
                    needs[key] = _needs(variant, assemble and function not in seen)
                except Exception as error:
                    needs[key] = (0, 0)
                    print(f"{label} does not compile: {error!r}")
                seen.add(function)
            shared, columns = needs[key]
            if shared > CARDS[capability].shared_bytes or columns > TENSOR_MEMORY_COLUMNS:
                print(f"{label} needs {shared} bytes of shared memory and {columns} columns of tensor memory")
    print(len(needs))
