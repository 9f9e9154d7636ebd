"""The programs that `startup` times in fresh processes. Each prints what it saw as JSON."""

import json
import os
import re
import sys
import time
from pathlib import Path

PROMPT_TOKENS = 128


def importing() -> dict[str, float]:
    import torch

    threads, start = len(os.listdir("/proc/self/task")), time.perf_counter()
    import torch_ferrum  # noqa: F401

    return {
        "seconds": time.perf_counter() - start,
        "threads": len(os.listdir("/proc/self/task")) - threads,
        "contexts": torch.cuda.is_initialized(),
    }


def generating(checkpoint: str, device_name: str) -> dict[str, object]:
    """Times are read from the system's clock, so that the parent can count from before this process began."""
    import torch

    from torch_ferrum.runner import LLM

    device, imported = torch.device(device_name), time.time()
    if device.type == "cpu":  # the modules that this loads are no part of the model's memory
        from transformers import AutoConfig

        AutoConfig.from_pretrained(checkpoint)
        resident = _memory("VmRSS")
    llm = LLM(checkpoint, device)
    loaded, prompt = time.time(), list(range(PROMPT_TOKENS))
    (first,) = llm.generate([prompt], 1, ignore_eos=True)
    times = {"imported": imported, "loaded": loaded, "first token": time.time()}
    if device.type == "cpu":
        peak = _memory("VmHWM") - resident
    else:  # on MPS torch keeps no peak, but the driver still holds what was cached
        peak = torch.mps.driver_allocated_memory() if device.type == "mps" else torch.cuda.max_memory_allocated(device)

    kernels = _compiled_kernels()
    shapes = [(1, 3), (1, 301), (3, 77), (21, 5)] + [(1, 2500), (70, 40)] * (device.type == "cuda")
    for batch, length in shapes:
        llm.generate([[7] * min(length, llm.context_length - 8)] * batch, 6, ignore_eos=True)
    compiled_later = sorted(path.stem for path in _compiled_kernels() - kernels)

    from benchmarks.peers import transformers as peer
    from benchmarks.shapes import Shape

    peer.check_greedy(peer.twin(llm), [prompt], [first.token_ids], 1)
    shape = Shape.of(llm.config)
    per_token = shape.cached_per_token + sum(map(sum, shape.projections))  # each projection's input and output
    allowance = 1.1 * llm._model.weight_bytes + PROMPT_TOKENS * per_token * llm.dtype.itemsize
    return {"times": times, "peak": peak, "allowance": allowance, "kernels": len(kernels), "later": compiled_later}


def _memory(field: str) -> int:
    """Not `getrusage`, whose peak is inherited from the parent."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _compiled_kernels() -> set[Path]:
    return set(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin"))


if __name__ == "__main__":
    print(json.dumps(generating(*sys.argv[1:]) if sys.argv[1:] else importing()))
