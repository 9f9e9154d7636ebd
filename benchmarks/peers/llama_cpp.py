"""llama.cpp's own benchmark programs, or an estimate where they are not at hand. They do not show their outputs."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

NAME = "llama.cpp"
ESTIMATE = "llama.cpp (estimate)"

# 16-bit weights; tokens per second over the ceiling that binds them: bytes per second for decode, FLOP/s for prefill.
# Measured on an H200 and on two cores of an AMD EPYC, with the llama.cpp in llama-cpp-python 0.3.36.
_PER_CEILING = {
    ("cuda", "llama-1b/decode-1"): 784 / 4.65e12,
    ("cuda", "llama-8b/decode-1"): 207 / 4.65e12,
    ("cuda", "llama-8b/decode-16"): 1938 / 4.65e12,
    ("cuda", "llama-8b/decode-64"): 6171 / 4.65e12,
    ("cuda", "llama-8b/prefill-2048"): 23206 / 809e12,
    ("cpu", "smollm2-360m/decode-1"): 35 / 29e9,
    ("cpu", "smollm2-360m/prefill-512"): 356 / 713e9,
}


def estimate(device: torch.device, row: str, ceiling: float) -> float | None:
    """The speed at which llama.cpp would reach the same share of this machine's ceiling as it did elsewhere."""
    share = _PER_CEILING.get((device.type, row))
    return share and share * ceiling


class LlamaBench(NamedTuple):
    program: Path
    gguf: Path

    def tokens_per_second(self, device: torch.device, batch: int, prompt: int, new: int) -> float:
        """The decode speed after `prompt` tokens, or the prefill speed if there is only one `new` token."""
        common = ["-m", self.gguf, "-t", torch.get_num_threads(), "-ngl", 999 if device.type == "cuda" else 0]
        if batch > 1:
            sizes = ["-c", 2 * batch * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", batch]
            program = self.program.with_name("llama-batched-bench")
            return _result(program, *common, *sizes, "--output-format", "jsonl")["speed_tg"]
        sizes = ["-p", 0, "-n", new, "-d", prompt] if new > 1 else ["-p", prompt, "-n", 0]
        return _result(self.program, *common, *sizes, "-r", 3, "-o", "jsonl")["avg_ts"]


def _result(*command: object) -> dict[str, float]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    lines = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
    if done.returncode or not lines:
        raise RuntimeError(f"{command[0]} gave no result: {done.stderr[-300:]}")
    return json.loads(lines[-1])
