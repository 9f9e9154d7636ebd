"""The examples and links in the README and the manual."""

import doctest
import importlib
import io
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from test_quantized_checkpoints import convert

import torch_ferrum
from benchmarks import __main__ as benchmarks
from benchmarks import chart, random_gguf
from benchmarks.shapes import SHAPES
from torch_ferrum import cli
from torch_ferrum.tuning import store

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXCERPTS = {"metal.md"}
"""Its code is from inside a planner."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, program):
    """The arguments of each use of a program in the page's blocks."""
    lines = "".join(re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(rf"(?:^|&& |-m torch_){program} (.*)", lines, re.M)]


@pytest.fixture
def own_tuning_file(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("FERRUM_CACHE_DIR", str(tmp_path))
        yield
    store.reload()
    torch_ferrum.tuning.forget_choices()


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page.name not in EXCERPTS], ids=lambda page: page.name
)
def test_python_examples(page, folder, tmp_path, own_tuning_file, fresh_compiler):
    """A page's examples run in order and share their names. Small models stand in for large ones and for paths."""
    random_gguf.write(SHAPES["tiny"], "Q4_0", gguf := tmp_path / "tiny.gguf")
    convert(folder, "gptq-v1")
    stand_ins = {r'"[^"]*\.gguf"': f'"{gguf}"', "path/to/gptq-checkpoint": str(folder), "SmolLM2-360M": "SmolLM2-135M"}
    names = {"torch_ferrum": torch_ferrum}
    for code in blocks(page, "python"):
        for pattern, stand_in in stand_ins.items():
            code = re.sub(pattern, stand_in, code)
        if code.startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
        else:
            exec(compile(code, str(page), "exec"), names)


def test_the_small_llama_gives_the_tokens_of_transformers():
    torch.manual_seed(0)
    names = {}
    exec("".join(blocks(ROOT / "docs/nn.md", "python")), names)
    for prompt, answer in zip(names["prompts"], names["answers"], strict=True):
        assert len(answer) == 20 and len(set(answer)) > 5
        logits = names["original"](torch.tensor([prompt + answer[:-1]])).logits[0]
        assert logits[len(prompt) - 1 :].argmax(-1).tolist() == answer


def test_the_command_line_examples(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("questions.txt").write_text("Why?\nHow?\n")
    printed = []
    for arguments in commands(ROOT / "docs/cli.md", "ferrum"):
        arguments = arguments[:-2] if {"<", ">"} & set(arguments) else arguments
        monkeypatch.setattr(sys, "stdin", io.StringIO("Once upon a time\n"))
        assert cli.main(arguments + [f"--model={llama}", "--max-new-tokens=4"] * (arguments != ["info"])) == 0
        printed += capsys.readouterr().out.split("\n")
    (documented,) = map(json.loads, blocks(ROOT / "docs/cli.md", "json"))
    assert [json.loads(line).keys() for line in printed if line.startswith('{"line"')] == [documented.keys()] * 2


def test_every_command_has_valid_arguments(monkeypatch):
    for name in cli.COMMANDS:
        monkeypatch.setattr(importlib.import_module(f"torch_ferrum.cli.{name}"), "run", lambda args: 0)
    for page in PAGES:
        for arguments in commands(page, "ferrum"):
            assert cli.main(arguments[:-2] if {"<", ">"} & set(arguments) else arguments) == 0
        for arguments in commands(page, "python -m benchmarks"):
            assert benchmarks._parser().parse_args(arguments).command == arguments[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)], path


def test_the_chart_shows_the_figures_of_the_readme():
    """If not, run `python -m benchmarks chart`."""
    drawn = re.findall(r">([\d,.]+)</text>", chart.PICTURE.read_text())
    assert drawn == [figure for figures in chart.headlines().values() for figure in figures.values()] != []
