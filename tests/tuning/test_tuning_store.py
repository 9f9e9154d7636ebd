"""The file of saved results, shared between real processes."""

import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import pytest
import torch
from tuning_support import gelu, rig, tune  # noqa: F401

import torch_ferrum as ferrum
from torch_ferrum import tuning
from torch_ferrum.tuning import store

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRUM_CACHE_DIR", str(tmp_path))
    return tuning.results_file()


def key(problem):
    return store.Key("a machine", "gemm", str(problem))


def save(problems):
    for problem in problems:
        store.save(key(problem), f"best for {problem}")


def entries(problems):
    return {key(problem): f"best for {problem}" for problem in problems}


def as_a_new_process_sees_it():
    store._loaded.cache_clear()
    tuning.forget_choices()
    return store._loaded(tuning.results_file())


def exit_codes(*programs):
    """Runs each in a new process, all at once. Forking fails once other tests' KV caches reserve more than the RAM."""
    prelude = "import io, json, logging, os, pathlib, signal\nfrom torch_ferrum.tuning import results_file, store\n"
    prelude += "".join(map(inspect.getsource, (key, save, entries)))
    processes = [subprocess.Popen([sys.executable, "-c", prelude + textwrap.dedent(program)]) for program in programs]
    return [process.wait() for process in processes]


def test_four_writers_lose_nothing(tmp_path):
    writer = f"""
        folder = pathlib.Path({str(tmp_path)!r})
        (folder / "{{0}}.ready").touch()
        while len(list(folder.glob("*.ready"))) < 4:  # so that they write at the same time
            os.sched_yield()
        save(range({{0}}, 80, 4))
    """
    assert exit_codes(*(writer.format(first) for first in range(4))) == [0] * 4
    assert as_a_new_process_sees_it() == entries(range(80))


@pytest.mark.parametrize("step", ["json.dumps", "os.fsync", "os.replace"])
def test_a_writer_killed_while_saving_harms_no_one(step):
    doomed = f"""
        {step} = lambda *args, **options: os.kill(os.getpid(), signal.SIGKILL)
        pathlib.Path.replace = lambda *paths: os.replace(*paths)
        save(["lost"])
    """
    save([0, 1])
    assert exit_codes(doomed) == [-signal.SIGKILL]
    assert as_a_new_process_sees_it() == entries([0, 1])
    save([2])
    assert as_a_new_process_sees_it() == entries([0, 1, 2])


def test_a_truncated_file_keeps_its_whole_lines(path):
    save([0, 1])
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert as_a_new_process_sees_it() == entries(range(whole[:size].count(b"}")))
    path.write_bytes(whole[:-9])
    save([2])
    assert as_a_new_process_sees_it() == entries([0, 2])


@pytest.mark.parametrize(
    "junk",
    [
        b"\xff\xfe\0\x01",
        b"[1, 2]",
        b"null",
        b'"text"',
        b"{}",
        b"[" * 100_000,
        json.dumps({**key(5)._asdict(), "choice": [1]}).encode(),
    ],
    ids=lambda junk: repr(junk[:8]),
)
def test_a_bad_line_is_only_a_miss(path, caplog, junk):
    save([0])
    path.write_bytes(junk + b"\n" + path.read_bytes())
    assert as_a_new_process_sees_it() == entries([0])
    assert f"ignored 1 line(s) of {path}, first line 1" in caplog.text


def test_a_file_saved_by_a_windows_editor_reads_the_same(path, caplog):
    save([0, 1])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert as_a_new_process_sees_it() == entries([0, 1])
    assert not caplog.text


def test_a_read_only_folder_is_read_and_new_results_stay_in_memory(monkeypatch):
    unprivileged = """
        logging.basicConfig(stream=(log := io.StringIO()))
        save([0])
        os.chmod(results_file().parent, 0o555)
        if os.getuid() == 0:  # permissions do not bind root
            os.setuid(65534)
        save([1])
        assert store._loaded(results_file()) == entries([0, 1])
        assert "could not save" in log.getvalue()
    """
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("FERRUM_CACHE_DIR", folder)
        assert exit_codes(unprivileged) == [0]
        assert as_a_new_process_sees_it() == entries([0])


def test_an_unusable_path_stops_neither_ops_nor_tuning(rig, path, caplog):
    path.mkdir()
    rig.plant("gelu", {"trusted": gelu, "fast": gelu})
    tune(lambda: ferrum.gelu(rig.random(4, 8)))
    ferrum.gelu(rig.random(4, 8))
    assert rig.ran[-1] == "fast"
    assert "could not read" in caplog.text
    assert "could not save" in caplog.text


@pytest.mark.parametrize("change", [None, "device", "torch", "kernels", "format"])
def test_a_result_holds_only_where_it_was_measured(rig, monkeypatch, change):
    rig.plant("gelu", {"trusted": gelu, "fast": gelu})
    tune(lambda: ferrum.gelu(rig.random(4, 8)))
    changes = {
        "device": (rig.backend, "describe", lambda device: {"name": "another"}),
        "torch": (torch, "__version__", "9.0"),
        "kernels": (store, "_source_digest", lambda backend: "edited"),
        "format": (store, "FORMAT_VERSION", store.FORMAT_VERSION + 1),
    }
    if change:
        monkeypatch.setattr(*changes[change])
    as_a_new_process_sees_it()
    ferrum.gelu(rig.random(4, 8))
    assert rig.ran[-1] == ("trusted" if change else "fast")


def test_the_digest_follows_the_kernel_source(tmp_path):
    def digest(source):
        (tmp_path / "gemm.cpp").write_text(source)
        backend = type(os)("device")
        backend.__file__ = str(tmp_path / "runtime" / "device.py")
        return store._source_digest(backend)

    assert digest("a") == digest("a") != digest("b")


def test_a_file_of_the_first_release_opens_whole_and_is_kept(path):
    environment = (
        "name AMD EPYC, instruction set avx512, threads 1, compiler gcc 12.2.0, torch 2.13.0+cpu, kernels 4cd368a8"
    )
    line = json.dumps({"environment": environment, "op": "gemm", "problem": "4x16x32", "choice": "few rows"})
    (path.parent / "tuning-v1.jsonl").write_text(line)
    save([1])
    released = {store.Key(environment, "gemm", "4x16x32"): "few rows"}
    assert as_a_new_process_sees_it() == released | entries([1])
