"""`ferrum generate` and `ferrum info`."""

import io
import re
import subprocess
import sys

import pytest
import torch

from torch_ferrum import LLM
from torch_ferrum.cli import main


@pytest.fixture
def generate(llama, capsys):
    def run(*arguments):
        status = main(["generate", "--model", str(llama), "--device", "cpu", "--max-new-tokens", "9", *arguments])
        return status, *capsys.readouterr()

    return run


def test_generate_answers_a_chat_and_reports_its_speed(generate, llama):
    status, out, err = generate("hi", "--temperature", "0.8", "--top-k", "20", "--seed", "4")
    (expected,) = LLM(llama, "cpu").generate(
        [[{"role": "user", "content": "hi"}]], 9, temperature=0.8, top_k=20, seed=4
    )
    assert (status, out) == (0, expected.text + "\n")
    assert re.search(r"13 prompt tokens in .* 9 new tokens at [\d.]+ tokens/s", err)


def test_a_raw_prompt_from_a_windows_file(generate, llama, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffa\r\nb", newline=""))
    assert generate("-", "--raw")[:2] == (0, LLM(llama, "cpu").generate("a\nb", 9)[0].text + "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "empty"), (["hi", "--top-p", "2"], "top_p"), (["x" * 700], "context"), (["hi", "--device", "gpu"], "gpu")],
    ids=["empty", "option", "long", "device"],
)
def test_bad_input_gets_one_line(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"ferrum: .*{message}.*\n", err)


def test_info_as_a_module():
    out = subprocess.check_output([sys.executable, "-m", "torch_ferrum", "info"], text=True)
    assert torch.__version__ in out
    assert re.search(r"^cpu .*\n(.*\n)*.*free memory: \d", out, re.MULTILINE)


def test_importing_is_light_and_llm_says_what_to_install():
    script = """
import sys, threading, torch, torch_ferrum, torch_ferrum.cli
assert not {"transformers", "safetensors"} & set(sys.modules)
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
sys.modules["transformers"] = None
from torch_ferrum import LLM
"""
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LLM needs transformers: pip install 'torch_ferrum[models]'" in failed.stderr
