"""The harness runs, refuses wrong outputs, and survives failures. Nothing here judges a time."""

import dataclasses
import importlib.machinery
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import torch_ferrum
from benchmarks import hybrids, kernels, models
from benchmarks.cases import all_cases, attention, gemm, paged, rowwise, sampling
from benchmarks.cases.case import WrongOutput, calling
from benchmarks.options import Options
from benchmarks.peers import flash_attention, lean, transformers
from benchmarks.report import OURS, Ratio, Report, Row
from benchmarks.shapes import SHAPES
from torch_ferrum.runner import LLM
from torch_ferrum.runner.engine.draft_layout import Drafts
from torch_ferrum.runner.engine.speculation import DraftModel


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=Path(__file__).parent.parent, capture_output=True, text=True)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("benchmarks.timing.cold_bytes", lambda device: 1024)
    monkeypatch.setattr("benchmarks.timing._ballast", lambda device: torch.ones(1, device=device))
    monkeypatch.setattr("benchmarks.ceilings.read_rate", lambda device: 1e9)
    monkeypatch.setattr("benchmarks.ceilings.matrix_rate", lambda device, dtype: 1e10)


def measured(case, device, **options):
    row = Row(case.name)
    kernels.measure(case, Options(device, rounds=1), row, **options)
    return row


def test_every_kind_of_case_runs(device, quick):
    cases = [
        *(gemm.product(gemm.FEW, device, torch.bfloat16, 3, 64, 128, 1, form) for form in ("", *gemm._FORMS)),
        attention.prefill("prefill", device, 40, (4, 2, 64)),
        attention.decode("decode", device, 2, 40, (4, 2, 64)),
        paged.batch("paged", device, [paged.Span(1, 40), paged.Span(20, 33)], (4, 2, 64), window=9),
        *rowwise.streaming(device, 3, 4096),
        *sampling.selection(device, 2),
    ]
    for case in cases:
        peers = {who: peer for who, peer in case.peers.items() if not who.startswith("flashinfer")}  # minutes of nvcc
        row = measured(dataclasses.replace(case, peers=peers), device)
        assert (row.errors, set(row.figures)) == ({}, {OURS, *peers, *case.variants}), case.name


def stand_in_for_flash_attention(q, k, v, table, lengths, cu_seqlens_q, max_seqlen_q, causal, window_size):
    """Its window counts the keys to the left and right of the query's own."""
    assert (max_seqlen_q, causal, table.dtype, lengths.dtype) == (20, True, torch.int32, torch.int32)
    window = None if window_size == (-1, -1) else window_size[0] + window_size[1] + 1
    return torch_ferrum.paged_attention(q, k, v, table, cu_seqlens_q, lengths, window=window)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("package", ["flash_attn_interface", "vllm"])
def test_flash_attention_is_given_the_same_work(package, window, quick, monkeypatch):
    def with_kvcache(*qkv, page_table, cache_seqlens, **rest):
        return stand_in_for_flash_attention(*qkv, page_table, cache_seqlens, **rest)

    def varlen(*qkv, block_table, seqused_k, max_seqlen_k, fa_version, **rest):
        assert (max_seqlen_k, fa_version) == (40, 3)
        return stand_in_for_flash_attention(*qkv, block_table, seqused_k, **rest)

    spec = importlib.machinery.ModuleSpec(package, None)
    module = types.SimpleNamespace(__spec__=spec, flash_attn_with_kvcache=with_kvcache, flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    for name in (package, "vllm.vllm_flash_attn"):
        monkeypatch.setitem(sys.modules, name, module)
    cpu, spans = torch.device("cpu"), [paged.Span(1, 40), paged.Span(20, 33)]
    peers = paged.batch("paged", torch.device("cuda"), spans, window=window).peers
    row = measured(dataclasses.replace(paged.batch("paged", cpu, spans, (4, 2, 64), window=window), peers=peers), cpu)
    assert (row.errors, set(row.figures)) == ({}, {OURS, flash_attention.NAME})


def test_a_wrong_output_is_never_timed(device, quick):
    case = gemm.product(gemm.FEW, device, torch.bfloat16, 3, 64, 128, 1)
    row = measured(dataclasses.replace(case, ours=calling(lambda x, weight: x @ weight.T * 1.05)), device)
    assert "NMSE" in row.errors[OURS]
    assert OURS not in row.figures
    assert row.ratios[0].verdict == "not measured"


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_rows_have_distinct_names(kind):
    names = [case.name for case in all_cases(torch.device(kind))]
    assert len(set(names)) == len(names)


def test_verdicts_and_means(tmp_path):
    report = Report(tmp_path / "rows.jsonl")
    report.add(Row("gemm/a", speedup=1, ratios=[Ratio("time", 2, 1.7, at_most=True)]))
    report.add(Row("gemm/b", speedup=4))
    report.add(Row("gemm/c", speedup=2))
    for name in "def":
        report.add(Row(f"untuned/gemm/{name}", speedup=1.7))
    assert report.finish({"gemm": 1.3}) == 0
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    ratios = [(round(ratio["value"], 3), ratio["verdict"]) for row in rows for ratio in row["ratios"]]
    assert ratios == [(2, "MISSED"), (2, "met"), (1.7, None), (0.85, "MISSED")]


def test_the_ceilings_are_those_of_the_published_shapes(monkeypatch):
    monkeypatch.setattr("benchmarks.ceilings.read_rate", lambda device: 4.65e12)
    monkeypatch.setattr("benchmarks.ceilings.matrix_rate", lambda device, dtype: 809e12)
    works = [
        ("qwen3-0.6b", 1, 128, 128),
        ("llama-1b", 1, 128, 128),
        ("llama-8b", 1, 128, 128),
        ("llama-8b", 1, 2048, 1),
    ]
    found = [models._ceiling(models.Work(*work), SHAPES[work[0]], None) for work in works]
    assert found == pytest.approx([3900, 1880, 310, 55000], rel=0.02)


def test_generated_tokens_are_judged(monkeypatch):
    monkeypatch.setattr(lean, "_compiled", lambda function: function)
    llm, prompts = LLM.from_config(SHAPES["tiny"].config(), "cpu", torch.float32), [[5, 9, 2]]
    judge, tokens = transformers.twin(llm), llm.generate(prompts, 8, ignore_eos=True)[0].token_ids
    assert lean.Lean(llm, judge.model.rotary_emb, 11).generate(prompts, 8) == [tokens]
    assert transformers.generate(judge, prompts, 8) == [tokens]
    transformers.check_greedy(judge, prompts, [tokens], 8)
    with pytest.raises(WrongOutput, match="below the best"):
        transformers.check_greedy(judge, prompts, [[token ^ 1 for token in tokens]], 8)


def test_a_failure_costs_one_row():
    script = """
import os, time, torch
from benchmarks.isolation import Job, run
works = [lambda row: 1 / 0, lambda row: os.abort(), lambda row: time.sleep(60), lambda row: None]
for row in run([Job("job", work) for work in works], torch.device("cpu"), timeout=2):
    print(row.errors.get("row", "fine")[:16])
"""
    assert python("-c", script).stdout.splitlines() == [
        "ZeroDivisionErro",
        "the process died",
        "no result within",
        "fine",
    ]


@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        ("models --model tiny --tokens 8 32 --only decode-1$", "tiny/decode-1"),
        ("quantized --model tiny:Q4_0 --tokens 8 32 --only decode-1$", "tiny:Q4_0/decode-1"),
        ("shortcuts --shape tiny --only forced/rewrite/edit", "forced/rewrite/edit"),
        ("startup --model tiny", "startup/warm-cache"),
        ("scaling --only 1x960x960", "gemm/bf16-1x960x960"),
    ],
)
def test_the_command_line(tmp_path, arguments, row):
    done = python("-m", "benchmarks", *arguments.split(), "--device=cpu", "--rounds=1", f"--json={tmp_path}/rows")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {entry["name"]: entry for entry in map(json.loads, (tmp_path / "rows").read_text().splitlines())}
    assert rows[row]["figures"]
    assert rows[row]["ratios"]


def test_the_counting_model_has_seven_drafts_in_ten_right(monkeypatch):
    llm, outcomes = hybrids.counting_model("tiny-hybrid", None, torch.device("cpu")), []
    monkeypatch.setattr(DraftModel, "_choose", lambda self, requests, pending, rooms: Drafts([min(1, *rooms)], []))
    monkeypatch.setattr(DraftModel, "note", lambda self, drafted, accepted: outcomes.append(accepted))
    assert llm.generate([[5]], 200, ignore_eos=True)[0].token_ids == list(range(6, 206))
    assert sum(outcomes) / len(outcomes) == pytest.approx(0.7, abs=0.06)
