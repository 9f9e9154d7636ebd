"""Breaks parts of Triton or of the card, and shows what takes over. Runs as `triton_offline` does."""

import contextlib
import re
from unittest import mock

import model_calls
import torch
import triton
from model_calls import empty
from triton.runtime.jit import mangle_type
from triton_offline import CARDS, asked_for

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.launch import Spec
from torch_ferrum.ops.registry import triton_on_cpu
from torch_ferrum.triton.runtime import cluster, compiler, device, internals, launcher


def _with_shared_memory(limit):
    def put_on(device, compiled):
        if compiled.metadata.shared > limit:
            raise triton.OutOfResources(compiled.metadata.shared, limit, "shared memory")
        return compiled

    return mock.patch.object(compiler, "_put_on", put_on)


def print_what_loads():
    """Prints the product's kernel that `compile_ahead` loads, with one thing broken at a time."""
    faults = {
        "nothing": contextlib.nullcontext(),
        "the cluster's edit": mock.patch.object(cluster, "_THREAD_COUNT", re.compile("renamed")),
        "overriding the PTX": mock.patch.object(internals, "ptx_override", lambda ptx: {}),
        "shared memory": _with_shared_memory(150 << 10),
        "Gluon": mock.patch.object(internals, "_GluonSource", None),
        "the disk": mock.patch.object(triton, "compile", side_effect=OSError("no space left")),
    }
    device.STAND_IN = CARDS[90]
    torch.set_num_threads(1)
    for name, fault in faults.items():
        compiler._loaded.clear()
        compiler._unavailable.clear()
        with _with_shared_memory(CARDS[90].shared_bytes), fault, triton_on_cpu(), compiler.compile_ahead():
            ferrum.gemm(empty(32, 4096), empty(1024, 4096))
        assert bool(compiler._unavailable) == (name not in ("nothing", "the disk"))
        shown = []
        for (variant, _), compiled in compiler._loaded.items():
            if compiled.name == "_gemm":
                ptx = compiled.asm["ptx"]
                shown += [variant.function.fn.__module__.rpartition(".")[2]]
                shown += [*map("cluster of {}".format, re.findall(r"reqnctapercluster (\d+)", ptx))]
                shown += ["hinted"] * bool(re.search("bulk.tensor.*cache_hint", ptx))
        print(f"{name}: {', '.join(shown)}")


def print_descriptor_types():
    tensor = empty(64, 128)
    descriptor = launcher.TmaDescriptor(Spec.of(tensor), [32, 64])
    print(descriptor.type)
    print(mangle_type(descriptor._describe(tensor)))


def print_candidates():
    """Prints all that the products offer on an H100."""
    with asked_for(90):
        print(*(name for offer in tuning.offered(model_calls.products) for name in offer.options), sep="\n")
