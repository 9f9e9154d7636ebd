"""Show the devices, the instruction set and the versions in use."""

import argparse
import importlib.metadata
import platform

import torch

import torch_ferrum
from torch_ferrum.ops import backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    rows = {"torch_ferrum": torch_ferrum.__version__, "python": platform.python_version(), "torch": torch.__version__}
    rows |= {package: _version(package) for package in ("triton", "transformers")}
    for kind in backends.PACKAGES:
        count = torch.get_device_module(kind).device_count()
        if not count:
            rows[kind] = "not present"
        for index in range(count):
            rows[kind if count == 1 else f"{kind}:{index}"] = _describe(torch.device(kind, index))
    rows |= {"threads": str(torch.get_num_threads()), "default device": str(backends.best_device())}
    for name, value in rows.items():
        print(f"{name:<16}{value}")
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: torch.device) -> str:
    if reason := backends.objection(device):
        return f"not usable: {reason}"
    backend = backends.module(device, "runtime.device")
    facts = backend.describe(device) | {"free memory": f"{backend.free_bytes(device) / 2**30:.1f} GiB"}
    return f"\n{'':<16}".join(f"{name}: {value}" for name, value in facts.items())
