"""The benchmark programs of llama.cpp and ik_llama.cpp. They do not show their outputs, so those go unchecked."""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from benchmarks.isolation import attempt
from benchmarks.report import Row

NAME = "llama.cpp"


class LlamaBench(NamedTuple):
    program: Path
    gguf: Path

    def measure(self, row: Row, device: torch.device, batch: int, prompt: int, new: int) -> None:
        """The decode speed after `prompt` tokens, or the prefill speed if there is only one `new` token."""
        common = ["-m", self.gguf, "-t", torch.get_num_threads(), "-ngl", 0 if device.type == "cpu" else 999]
        with attempt(row, NAME):
            if "--run-time-repack" not in _output(self.program, "--help"):
                row.figures[NAME] = self._upstream(common, batch, prompt, new)
            elif batch == 1:
                row.figures[NAME] = self._fork(common, prompt, new)
                row.notes.append(f"{NAME} is ik_llama.cpp, with the better of -rtr 0 and 1")

    def _fork(self, common: list[object], prompt: int, new: int) -> float:
        sizes = ["-p", 0, "-gp", f"{prompt},{new}"] if new > 1 else ["-p", prompt]
        outputs = (_output(self.program, *common, *sizes, "-n", 0, "-r", 3, "-rtr", on, "-o", "json") for on in (0, 1))
        return max(float(re.findall(r'"avg_ts": ([\d.]+)', output)[0]) for output in outputs)

    def _upstream(self, common: list[object], batch: int, prompt: int, new: int) -> float:
        if batch > 1:
            sizes = ["-c", 2 * batch * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", batch]
            program = self.program.with_name("llama-batched-bench")
            return _result(program, *common, *sizes, "--output-format", "jsonl")["speed_tg"]
        sizes = ["-p", 0, "-n", new, "-d", prompt] if new > 1 else ["-p", prompt, "-n", 0]
        return _result(self.program, *common, *sizes, "-r", 3, "-o", "jsonl")["avg_ts"]


class Perplexity(NamedTuple):
    programs: Path
    """The folder that holds llama-quantize and llama-perplexity."""
    text: Path
    scratch: Path

    def divergence(self, gguf: Path) -> tuple[float, list[list[int]]]:
        """The mean KL divergence from the file dequantized to float32, and the chunks of token ids that it is over."""
        exact, logits = self.scratch / "exact.gguf", self.scratch / "exact.logits"
        _output(self.programs / "llama-quantize", "--allow-requantize", gguf, exact, "F32")
        program = [self.programs / "llama-perplexity", "-t", torch.get_num_threads(), "--kl-divergence-base", logits]
        sizes, in_float32 = ["-c", 512, "-b", 512, "--chunks", 4], ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        _output(*program, *sizes, *in_float32, "-m", exact, "-f", self.text)
        mean = re.findall(r"Mean\s+KLD:\s+(\S+)", _output(*program, *sizes, "-m", gguf, "--kl-divergence"))
        length, _, count = numpy.fromfile(logits, numpy.int32, 3, offset=8)
        return float(mean[0]), numpy.fromfile(logits, numpy.int32, count * length, offset=20).reshape(
            count, -1
        ).tolist()


def _output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-300:]}")
    return done.stdout + done.stderr


def _result(*command: object) -> dict[str, float]:
    output = _output(*command)
    lines = [line for line in output.splitlines() if line.startswith("{")]
    if not lines:
        raise RuntimeError(f"{command[0]} gave no result: {output[-300:]}")
    return json.loads(lines[-1])
